"""Each thread turns over an 8 by 8 square in its registers.

Memory bounds it, but only if both the reads and the writes run along rows. Eight 16-byte loads, 32 byte
permutations and eight 16-byte stores do that with no shared memory and no barrier. Sides that are no
multiple of 8 go through a padded tile in shared memory.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int ACROSS = 8;  // a block's squares; a warp lies ACROSS wide and 32 / ACROSS tall
constexpr int DOWN = 32;
constexpr int TILE = 64;
constexpr int TILE_THREADS = 8;  // along y

// `rows` and `cols` count squares, which is also how many uint4 a line has.
__global__ void turn_squares(
    const uint4* __restrict__ x, uint4* __restrict__ out, int64_t rows, int64_t cols) {
    const int64_t col = blockIdx.y * ACROSS + threadIdx.x, row = blockIdx.x * DOWN + threadIdx.y;
    if (row >= rows || col >= cols) return;
    uint4 lines[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) lines[i] = x[(8 * row + i) * cols + col];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        auto pair = [&](int i) {  // element j of lines i and i + 1
            auto word = [&](int line) { return reinterpret_cast<const unsigned*>(&lines[line])[j / 2]; };
            return __byte_perm(word(i), word(i + 1), j % 2 ? 0x7632 : 0x5410);
        };
        out[(8 * col + j) * rows + row] = {pair(0), pair(2), pair(4), pair(6)};
    }
}

__global__ void turn_tiles(const short* __restrict__ x, short* __restrict__ out, int64_t rows, int64_t cols) {
    __shared__ short tile[TILE][TILE + 2];  // a word more a line puts a column in 32 different banks
    const int64_t top = blockIdx.x * TILE, left = blockIdx.y * TILE;
    const int lane = threadIdx.x;
#pragma unroll
    for (int k = 0; k < TILE; k += TILE_THREADS) {
        const int i = k + threadIdx.y;
        tile[i][lane] = top + i < rows && left + lane < cols ? x[(top + i) * cols + left + lane] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < TILE; k += TILE_THREADS) {
        const int i = k + threadIdx.y;
        if (left + i < cols && top + lane < rows) out[(left + i) * rows + top + lane] = tile[lane][i];
    }
}

unsigned blocks(int64_t size, int each) { return (size + each - 1) / each; }

bool aligned(const torch::Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0; }

torch::Tensor turn_over(torch::Tensor x) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 2 && x.element_size() == 2, "x must be a 16-bit matrix on the GPU");
    const int64_t rows = x.size(0), cols = x.size(1);
    auto out = torch::empty({cols, rows}, x.options());
    if (x.numel() == 0) return out;
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    if (rows % 8 == 0 && cols % 8 == 0 && aligned(x)) {
        const dim3 grid(blocks(rows / 8, DOWN), blocks(cols / 8, ACROSS));
        turn_squares<<<grid, dim3(ACROSS, DOWN), 0, stream>>>(
            static_cast<const uint4*>(x.data_ptr()), static_cast<uint4*>(out.data_ptr()), rows / 8, cols / 8);
    } else {
        turn_tiles<<<dim3(blocks(rows, TILE), blocks(cols, TILE)), dim3(TILE, TILE_THREADS), 0, stream>>>(
            static_cast<const short*>(x.data_ptr()), static_cast<short*>(out.data_ptr()), rows, cols);
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="transpose_cuda_registers",
    cpp_sources="torch::Tensor turn_over(torch::Tensor x);",
    cuda_sources=CUDA_SOURCE,
    functions=["turn_over"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.turn_over(x.contiguous())
