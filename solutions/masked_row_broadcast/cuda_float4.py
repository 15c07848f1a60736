"""Four columns a thread, with 16-byte read-only loads.

Memory bounds the problem, and to fill the memory bus a kernel needs many bytes in flight. A thread
loads a float4 without waiting for the mask, and one division serves four elements. The mask and the
first row stay in the read-only cache. Rows that are not 16-byte aligned go an element at a time.
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

# fmt: off
MASK = [1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1, 0,
        1, 0, 1, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 0, 1]
# fmt: on

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int THREADS = 256;

__device__ float choose(unsigned char masked, float first, float own) { return masked ? first : own; }

__device__ float4 choose(uchar4 masked, float4 first, float4 own) {
    return make_float4(choose(masked.x, first.x, own.x), choose(masked.y, first.y, own.y),
                       choose(masked.z, first.z, own.z), choose(masked.w, first.w, own.w));
}

// A Pack is a float4 or a float. `count` and `cols` are in packs.
template <typename Pack, typename Flags>
__global__ void broadcast(const Pack* __restrict__ x, const Flags* __restrict__ mask,
                          Pack* __restrict__ out, int64_t count, int cols) {
    const int64_t i = int64_t(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= count) return;
    const Pack own = __ldg(x + i);
    const int col = i % cols;
    out[i] = choose(__ldg(mask + col), __ldg(x + col), own);
}

template <typename Pack, typename Flags>
void launch(const float* x, const bool* mask, float* out, int64_t count, int cols) {
    const int blocks = (count + THREADS - 1) / THREADS;
    broadcast<<<blocks, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const Pack*>(x), reinterpret_cast<const Flags*>(mask),
        reinterpret_cast<Pack*>(out), count, cols);
}

bool aligned(const void* address, size_t bytes) { return reinterpret_cast<size_t>(address) % bytes == 0; }

torch::Tensor masked_row_broadcast(torch::Tensor x, torch::Tensor mask) {
    TORCH_CHECK(x.is_cuda() && mask.is_cuda(), "x and mask must be on the GPU");
    TORCH_CHECK(x.dim() == 2 && x.size(1) == mask.numel(), "x must have a column for each mask entry");
    auto out = torch::empty_like(x);
    const int64_t count = x.numel();
    const int cols = x.size(1);
    if (count == 0) return out;

    const float* from = x.data_ptr<float>();
    const bool* flags = mask.data_ptr<bool>();
    float* to = out.data_ptr<float>();
    if (cols % 4 == 0 && aligned(from, 16) && aligned(to, 16) && aligned(flags, 4)) {
        launch<float4, uchar4>(from, flags, to, count / 4, cols / 4);
    } else {
        launch<float, unsigned char>(from, flags, to, count, cols);
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="masked_row_broadcast_cuda_float4",
    cpp_sources="torch::Tensor masked_row_broadcast(torch::Tensor x, torch::Tensor mask);",
    cuda_sources=CUDA_SOURCE,
    functions=["masked_row_broadcast"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor(MASK, dtype=torch.bool), persistent=False)

    def forward(self, x):
        return extension.masked_row_broadcast(x.contiguous(), self.mask)
