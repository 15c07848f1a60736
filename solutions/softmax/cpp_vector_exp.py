"""A row at a time on each CPU core, with an exponential that vectorises.

On a CPU the exponential bounds softmax: std::exp is a call an element. A polynomial with no branches
lets the compiler work on whole vectors, and so does keeping several maxima and sums side by side.
A row stays in cache between its passes.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

// One copy for each vector width, of which the loader picks the widest that the CPU has.
#if defined(__x86_64__) && __GNUC__ >= 12  // unlike "avx2", these levels include fused multiply-adds
#define WIDEST_VECTORS __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

constexpr int LANES = 32;
constexpr int64_t THREADED = 1 << 16;  // fewer elements are not worth waking the threads for

// For x <= 0. With x = n ln 2 + r, exp(x) is 2^n times a Taylor series in the small remainder r.
static inline float exp_nonpositive(float x) {
    constexpr float ROUNDER = 12582912.0f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    const float rounded = x * 1.44269504f + ROUNDER;
    const float n = rounded - ROUNDER;
    const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
    const float tail = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
    const float series = 1.0f + r * (1.0f + r * (0.5f + r * tail));
    uint32_t bits;
    std::memcpy(&bits, &rounded, sizeof bits);
    bits = (bits + 127) << 23;
    float power;
    std::memcpy(&power, &bits, sizeof power);
    return x < -87.0f ? 0.0f : series * power;  // below that, 2^n leaves the normal floats
}

template <typename Op>
__attribute__((always_inline))  // or it would not get its caller's vectors
static inline float reduce(const float* values, int64_t count, float identity, Op op) {
    float lanes[LANES];
    std::fill(lanes, lanes + LANES, identity);
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        for (int lane = 0; lane < LANES; ++lane) lanes[lane] = op(lanes[lane], values[i + lane]);
    }
    float result = identity;
    for (; i < count; ++i) result = op(result, values[i]);
    for (float lane : lanes) result = op(result, lane);
    return result;
}

WIDEST_VECTORS static void softmax_row(const float* from, float* to, int64_t cols) {
    const float largest = reduce(from, cols, -INFINITY, [](float a, float b) { return a > b ? a : b; });
    for (int64_t col = 0; col < cols; ++col) to[col] = exp_nonpositive(from[col] - largest);
    const float scale = 1.0f / reduce(to, cols, 0.0f, [](float a, float b) { return a + b; });
    for (int64_t col = 0; col < cols; ++col) to[col] *= scale;
}

torch::Tensor softmax_rows(torch::Tensor x) {
    TORCH_CHECK(x.device().is_cpu() && x.dim() == 2, "x must be a matrix on the CPU");
    auto out = torch::empty_like(x);
    const int64_t rows = x.size(0), cols = x.size(1);
    const float* from = x.data_ptr<float>();
    float* to = out.data_ptr<float>();
#pragma omp parallel for if (rows * cols >= THREADED)
    for (int64_t row = 0; row < rows; ++row) softmax_row(from + row * cols, to + row * cols, cols);
    return out;
}
"""

extension = load_inline(
    name="softmax_cpp_vector_exp",
    cpp_sources=CPP_SOURCE,
    functions=["softmax_rows"],
    extra_cflags=["-O3", "-fno-trapping-math", "-fopenmp"],
    extra_ldflags=["-fopenmp"],
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.softmax_rows(x.contiguous())
