"""A thread an element: the plainest kernel.

Memory bounds the problem, one read and one write an element, but this kernel does not reach that
bound: a thread divides to find its column, waits for the mask, and then moves only four bytes.
Neighbouring threads do touch neighbouring addresses, so a warp's accesses coalesce.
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

__global__ void broadcast(const float* __restrict__ x, const bool* __restrict__ mask,
                          float* __restrict__ out, int64_t count, int cols) {
    const int64_t i = int64_t(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= count) return;
    const int col = i % cols;
    out[i] = x[mask[col] ? col : i];
}

torch::Tensor masked_row_broadcast(torch::Tensor x, torch::Tensor mask) {
    TORCH_CHECK(x.is_cuda() && mask.is_cuda(), "x and mask must be on the GPU");
    TORCH_CHECK(x.dim() == 2 && x.size(1) == mask.numel(), "x must have a column for each mask entry");
    auto out = torch::empty_like(x);
    const int64_t count = x.numel();
    const int cols = x.size(1);
    if (count == 0) return out;

    const int blocks = (count + THREADS - 1) / THREADS;
    broadcast<<<blocks, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), mask.data_ptr<bool>(), out.data_ptr<float>(), count, cols);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="masked_row_broadcast_cuda_elementwise",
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
