"""Eight values a thread, in 16-byte accesses.

Memory bounds it: two values in and one out. At two bytes a value the arithmetic is not free, so the
SiLU uses the hardware's exponential and reciprocal, whose errors are far below bfloat16's.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int THREADS = 256;

template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    at::BFloat16 at[WIDTH];
};

// A row of the output is `packs` long, and all of it `count`.
template <int WIDTH>
__global__ void gate_packs(
    const Pack<WIDTH>* __restrict__ x, Pack<WIDTH>* __restrict__ out, unsigned packs, unsigned count) {
    const unsigned i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= count) return;
    x += int64_t(i) + i / packs * packs;
    const Pack<WIDTH> gate = x[0], up = x[packs];
    Pack<WIDTH> result;
    for (int j = 0; j < WIDTH; ++j) {
        const float value = gate.at[j];
        result.at[j] = __fdividef(value, 1.0f + __expf(-value)) * float(up.at[j]);
    }
    out[i] = result;
}

template <int WIDTH>
void launch(torch::Tensor x, torch::Tensor out) {
    const int64_t count = out.numel() / WIDTH;
    TORCH_CHECK(count <= 0x7fffffff, "x is too large for 32-bit indices");
    gate_packs<<<(count + THREADS - 1) / THREADS, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const Pack<WIDTH>*>(x.data_ptr<at::BFloat16>()),
        reinterpret_cast<Pack<WIDTH>*>(out.data_ptr()), out.size(1) / WIDTH, count);
}

bool aligned(const torch::Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0; }

torch::Tensor swiglu(torch::Tensor x) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 2 && x.size(1) % 2 == 0, "x must be a GPU matrix of even width");
    auto out = torch::empty({x.size(0), x.size(1) / 2}, x.options());
    if (out.numel() == 0) return out;
    if (out.size(1) % 8 == 0 && aligned(x)) {
        launch<8>(x, out);
    } else {
        launch<1>(x, out);
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="swiglu_cuda_packed",
    cpp_sources="torch::Tensor swiglu(torch::Tensor x);",
    cuda_sources=CUDA_SOURCE,
    functions=["swiglu"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.swiglu(x.contiguous())
