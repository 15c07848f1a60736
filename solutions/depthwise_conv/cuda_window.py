"""A warp a stretch of a row, with each thread's windows in registers.

Memory bounds it, once enough loads are in flight. A thread loads several runs of eight inputs, 16 bytes
each, before it uses any. The three inputs before a run come from the line that its neighbour has just
fetched. Runs lie on 16-byte boundaries wherever the row starts, so any length gets wide accesses, and only
a run that two rows share is stored value by value.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int WARPS = 8;
constexpr int RUNS = 4;  // for each thread
constexpr int RUN = 8;
constexpr int TAPS = 4;
constexpr int STRETCH = 32 * RUNS * RUN;

__device__ float widen(unsigned bfloat16) { return __uint_as_float(bfloat16 << 16); }

template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    unsigned pairs[WIDTH / 2];

    __device__ float at(int i) const { return widen(pairs[i / 2] >> i % 2 * 16); }
};

__device__ float silu(float value) { return __fdividef(value, 1.0f + __expf(-value)); }

// Both at once: rounding one alone would use the unit that the exponentials keep busy.
__device__ unsigned round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return at::BFloat16(low).x | unsigned(at::BFloat16(high).x) << 16;
#endif
}

__global__ void __launch_bounds__(32 * WARPS) convolve(
    const uint16_t* __restrict__ x, const Pack<TAPS>* __restrict__ weight, const uint16_t* __restrict__ bias,
    uint16_t* __restrict__ out, unsigned rows, unsigned channels, int length, unsigned stretches) {
    const unsigned warp = blockIdx.x * WARPS + threadIdx.y, row = warp / stretches;
    if (row >= rows) return;
    const int start = row * length, end = start + length, count = rows * length;
    const int first = start / RUN * RUN + warp % stretches * STRETCH + threadIdx.x * RUN;

    Pack<RUN> own[RUNS] = {};
    Pack<TAPS> before[RUNS] = {};
#pragma unroll
    for (int r = 0, at = first; r < RUNS; ++r, at += 32 * RUN) {
        if (at < end && at + RUN <= count) own[r] = *reinterpret_cast<const Pack<RUN>*>(x + at);
        if (at < end && at > start) before[r] = *reinterpret_cast<const Pack<TAPS>*>(x + at - TAPS);
    }
    const Pack<TAPS> taps = weight[row % channels];
    const float shift = widen(bias[row % channels]);

#pragma unroll
    for (int r = 0, at = first; r < RUNS; ++r, at += 32 * RUN) {
        if (at >= end) return;
        const bool is_whole = (at == start || at >= start + TAPS) && at + RUN <= end;
        float window[TAPS + RUN], sums[RUN];
#pragma unroll
        for (int j = 0; j < TAPS + RUN; ++j) window[j] = j < TAPS ? before[r].at(j) : own[r].at(j - TAPS);
        if (!is_whole) {  // drops the row before, and loads a run that sticks out of x
#pragma unroll
            for (int j = 1, from = at + j - TAPS; j < TAPS + RUN; ++j, ++from) {
                if (from < start) window[j] = 0.0f;
                if (from >= start && from < end && at + RUN > count) window[j] = widen(x[from]);
            }
        }
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
            sums[j] = shift;
            for (int tap = 0; tap < TAPS; ++tap) sums[j] += taps.at(tap) * window[j + 1 + tap];
        }
        Pack<RUN> result;
#pragma unroll
        for (int j = 0; j < RUN; j += 2) result.pairs[j / 2] = round_pair(silu(sums[j]), silu(sums[j + 1]));
        if (is_whole) {
            *reinterpret_cast<Pack<RUN>*>(out + at) = result;
            continue;
        }
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
            if (at + j >= start && at + j < end) out[at + j] = result.pairs[j / 2] >> j % 2 * 16;
        }
    }
}

bool aligned(const torch::Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0; }

uint16_t* bits(const torch::Tensor& tensor) {
    return reinterpret_cast<uint16_t*>(tensor.data_ptr<at::BFloat16>());
}

torch::Tensor causal_conv(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 3, "x must be (batch, channels, length) on the GPU");
    TORCH_CHECK(weight.numel() == TAPS * x.size(1) && aligned(weight), "each channel needs four taps");
    TORCH_CHECK(x.numel() <= 0x7fffffff - 2 * STRETCH, "x is too large for 32-bit indices");
    if (!aligned(x)) x = x.clone();
    auto out = torch::empty_like(x);
    if (x.numel() == 0) return out;
    const int length = x.size(2), rows = x.numel() / length;
    const int stretches = (length + (length % RUN ? RUN - 1 : 0) + STRETCH - 1) / STRETCH;
    const int blocks = (rows * stretches + WARPS - 1) / WARPS;
    convolve<<<blocks, dim3(32, WARPS), 0, c10::cuda::getCurrentCUDAStream()>>>(
        bits(x), reinterpret_cast<const Pack<TAPS>*>(bits(weight)), bits(bias), bits(out), rows, x.size(1),
        length, stretches);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="depthwise_conv_cuda_window",
    cpp_sources="torch::Tensor causal_conv(torch::Tensor x, torch::Tensor weight, torch::Tensor bias);",
    cuda_sources=CUDA_SOURCE,
    functions=["causal_conv"],
    extra_cuda_cflags=["-O3", "-ftz=true"],  # an exponential is then one instruction, not four
)


class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, kernel_size=4, padding=3, groups=channels)

    def forward(self, x):
        return extension.causal_conv(x.contiguous(), self.conv.weight, self.conv.bias)
