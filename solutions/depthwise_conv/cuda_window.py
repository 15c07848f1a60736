"""Eight outputs a thread, from a window in registers.

Memory bounds it. A thread loads its eight inputs in 16 bytes, and the three before them from the line
that its neighbour has just fetched. The signal is taken as one flat run, so that any length gets wide
accesses; the few threads that a row ends in go value by value.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int THREADS = 256;
constexpr int TAPS = 4;
constexpr int RUN = 8;

template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    at::BFloat16 at[WIDTH];
};

__device__ float silu(float value) { return __fdividef(value, 1.0f + __expf(-value)); }

__global__ void __launch_bounds__(THREADS) convolve(
    const at::BFloat16* __restrict__ x, const Pack<TAPS>* __restrict__ weight,
    const at::BFloat16* __restrict__ bias, at::BFloat16* __restrict__ out, unsigned count, unsigned channels,
    unsigned length) {
    const unsigned first = (blockIdx.x * THREADS + threadIdx.x) * RUN;
    if (first >= count) return;
    const unsigned row = first / length, time = first - row * length;
    if (time + RUN > length) {
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
            const unsigned at = min(first + j, count - 1), channel = at / length % channels;
            const Pack<TAPS> taps = weight[channel];
            float sum = bias[channel];
#pragma unroll
            for (int back = 0; back < TAPS; ++back) {
                if (at % length >= back) sum += float(taps.at[TAPS - 1 - back]) * float(x[at - back]);
            }
            out[at] = silu(sum);
        }
        return;
    }

    Pack<RUN> own = *reinterpret_cast<const Pack<RUN>*>(x + first);
    Pack<TAPS> before = {};
    if (time) before = *reinterpret_cast<const Pack<TAPS>*>(x + first - TAPS);
    const Pack<TAPS> taps = weight[row % channels];
    const float shift = bias[row % channels];
    float window[TAPS + RUN];
#pragma unroll
    for (int j = 0; j < TAPS; ++j) window[j] = time + j >= TAPS ? float(before.at[j]) : 0.0f;
#pragma unroll
    for (int j = 0; j < RUN; ++j) window[TAPS + j] = own.at[j];
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
        float sum = shift;
        for (int tap = 0; tap < TAPS; ++tap) sum += float(taps.at[tap]) * window[j + 1 + tap];
        own.at[j] = silu(sum);
    }
    *reinterpret_cast<Pack<RUN>*>(out + first) = own;
}

bool aligned(const torch::Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0; }

torch::Tensor causal_conv(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 3, "x must be (batch, channels, length) on the GPU");
    TORCH_CHECK(weight.numel() == TAPS * x.size(1) && aligned(weight), "each channel needs four taps");
    TORCH_CHECK(x.numel() <= 0x7fffffff, "x is too large for 32-bit indices");
    if (!aligned(x)) x = x.clone();
    auto out = torch::empty_like(x);
    if (x.numel() == 0) return out;
    const int blocks = (x.numel() + THREADS * RUN - 1) / (THREADS * RUN);
    convolve<<<blocks, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<at::BFloat16>(), reinterpret_cast<const Pack<TAPS>*>(weight.data_ptr<at::BFloat16>()),
        bias.data_ptr<at::BFloat16>(), out.data_ptr<at::BFloat16>(), x.numel(), x.size(1), x.size(2));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="depthwise_conv_cuda_window",
    cpp_sources="torch::Tensor causal_conv(torch::Tensor x, torch::Tensor weight, torch::Tensor bias);",
    cuda_sources=CUDA_SOURCE,
    functions=["causal_conv"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, kernel_size=4, padding=3, groups=channels)

    def forward(self, x):
        return extension.causal_conv(x.contiguous(), self.conv.weight, self.conv.bias)
