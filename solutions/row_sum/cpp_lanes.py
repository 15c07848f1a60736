"""Several running sums a row, with the rows shared among the CPU's cores.

With one running sum, each addition waits for the last, and the compiler may not reorder floats to
help. Independent sums fit vector registers, which leaves reading x as the bound. They also round less.
A core reads faster from several places at once, since it prefetches for each, so it sums four rows together.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <algorithm>

#ifdef __x86_64__  // one copy for each vector width, of which the loader picks the widest that the CPU has
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

constexpr int LANES = 16;
constexpr int ROWS = 4;
constexpr int64_t THREADED = 1 << 16;  // fewer elements are not worth waking the threads for

WIDEST_VECTORS static void sum_rows(const float* const* from, int64_t cols, double* totals) {
    float lanes[ROWS][LANES] = {};
    int64_t col = 0;
    for (; col + LANES <= cols; col += LANES) {
        for (int i = 0; i < ROWS; ++i) {
#pragma omp simd
            for (int lane = 0; lane < LANES; ++lane) lanes[i][lane] += from[i][col + lane];
        }
    }
    for (int i = 0; i < ROWS; ++i) {
        for (int64_t rest = col; rest < cols; ++rest) totals[i] += from[i][rest];
        for (float lane : lanes[i]) totals[i] += lane;
    }
}

torch::Tensor row_sum(torch::Tensor x) {
    TORCH_CHECK(x.device().is_cpu() && x.dim() == 2, "x must be a matrix on the CPU");
    const int64_t rows = x.size(0), cols = x.size(1);
    auto out = torch::empty({rows}, x.options());
    const float* values = x.data_ptr<float>();
    float* to = out.data_ptr<float>();
    const int64_t apart = (rows + ROWS - 1) / ROWS;  // so that each place goes on into the next row
#pragma omp parallel for if (rows * cols >= THREADED)
    for (int64_t first = 0; first < apart; ++first) {
        const float* from[ROWS];
        double totals[ROWS] = {};
        for (int i = 0; i < ROWS; ++i) from[i] = values + std::min(first + i * apart, rows - 1) * cols;
        sum_rows(from, cols, totals);
        for (int i = 0; i < ROWS && first + i * apart < rows; ++i) to[first + i * apart] = totals[i];
    }
    return out;
}
"""

extension = load_inline(
    name="row_sum_cpp_lanes",
    cpp_sources=CPP_SOURCE,
    functions=["row_sum"],
    extra_cflags=["-O3", "-fopenmp"],
    extra_ldflags=["-fopenmp"],
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.row_sum(x.contiguous())
