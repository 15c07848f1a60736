"""A grid-stride loop: a grid of bounded size walks the whole matrix.

Memory bounds the problem, but a thread an element spends much of its time starting up and dividing.
Here a thread starts once, divides before its loop, and follows its column by addition.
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
constexpr int MAX_BLOCKS = 8192;  // several times what a large GPU runs at once

__global__ void broadcast(const float* __restrict__ x, const bool* __restrict__ mask,
                          float* __restrict__ out, int64_t count, int cols) {
    const int stride = gridDim.x * THREADS;
    const int start = blockIdx.x * THREADS + threadIdx.x;
    const int col_step = stride % cols;
    int col = start % cols;
    for (int64_t i = start; i < count; i += stride) {
        out[i] = x[mask[col] ? col : i];
        col += col_step;
        if (col >= cols) col -= cols;
    }
}

torch::Tensor masked_row_broadcast(torch::Tensor x, torch::Tensor mask) {
    TORCH_CHECK(x.is_cuda() && mask.is_cuda(), "x and mask must be on the GPU");
    TORCH_CHECK(x.dim() == 2 && x.size(1) == mask.numel(), "x must have a column for each mask entry");
    auto out = torch::empty_like(x);
    const int64_t count = x.numel();
    const int cols = x.size(1);
    if (count == 0) return out;

    const int64_t needed = (count + THREADS - 1) / THREADS;
    const int blocks = needed < MAX_BLOCKS ? needed : MAX_BLOCKS;
    broadcast<<<blocks, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), mask.data_ptr<bool>(), out.data_ptr<float>(), count, cols);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="masked_row_broadcast_cuda_grid_stride",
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
