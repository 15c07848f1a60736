"""A block a row, reduced with warp shuffles.

Reading x once bounds the sum. Each thread issues several 16-byte loads before it adds any, which keeps
the memory bus full. Shuffles add a warp's sums in registers, and only one value a warp goes through
shared memory. Rows that are not 16-byte aligned use 4-byte loads. A very long row is split among blocks,
since a few rows would leave most of the GPU idle, and the sums of its parts are summed in turn.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int MAX_WARPS = 16;
constexpr int IN_FLIGHT = 4;  // loads that a thread issues together
constexpr int PART = 16384;

__device__ float sum_of(float value) { return value; }
__device__ float sum_of(float4 value) { return (value.x + value.y) + (value.z + value.w); }

// Lane 0 gets the result.
__device__ float warp_sum(float value) {
    for (int step = 16; step > 0; step /= 2) value += __shfl_down_sync(0xffffffff, value, step);
    return value;
}

// A Pack is a float4 or a float, and a row is `packs` of them. The grid's y counts a row's parts.
template <typename Pack>
__global__ void sum_rows(const Pack* __restrict__ x, float* __restrict__ out, int64_t packs) {
    x += blockIdx.x * packs;
    float total = 0.0f;
    const int64_t step = IN_FLIGHT * blockDim.x;
    for (int64_t first = blockIdx.y * step + threadIdx.x; first < packs; first += gridDim.y * step) {
        Pack loaded[IN_FLIGHT] = {};
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            const int64_t i = first + k * blockDim.x;
            if (i < packs) loaded[k] = x[i];
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) total += sum_of(loaded[k]);
    }

    __shared__ float of_warp[MAX_WARPS];
    total = warp_sum(total);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    total = warp_sum(threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : 0.0f);
    if (threadIdx.x == 0) out[int64_t(blockIdx.x) * gridDim.y + blockIdx.y] = total;
}

template <typename Pack>
void launch(const float* x, float* out, dim3 grid, int64_t packs) {
    int warps = 1;
    while (warps < MAX_WARPS && warps * 32 * IN_FLIGHT < packs) warps *= 2;
    sum_rows<<<grid, 32 * warps, 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const Pack*>(x), out, packs);
}

torch::Tensor row_sum(torch::Tensor x) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 2, "x must be a matrix on the GPU");
    TORCH_CHECK(x.size(0) <= 0x7fffffff, "x has more rows than a grid has blocks");
    const int64_t rows = x.size(0), cols = x.size(1);
    const int64_t parts = cols < 2 * PART ? 1 : cols / PART < 1024 ? cols / PART : 1024;
    auto out = torch::empty({rows * parts}, x.options());
    if (rows == 0) return out;

    const float* from = x.data_ptr<float>();
    if (cols % 4 == 0 && reinterpret_cast<size_t>(from) % 16 == 0) {
        launch<float4>(from, out.data_ptr<float>(), dim3(rows, parts), cols / 4);
    } else {
        launch<float>(from, out.data_ptr<float>(), dim3(rows, parts), cols);
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return parts == 1 ? out : row_sum(out.view({rows, parts}));
}
"""

extension = load_inline(
    name="row_sum_cuda_shuffle",
    cpp_sources="torch::Tensor row_sum(torch::Tensor x);",
    cuda_sources=CUDA_SOURCE,
    functions=["row_sum"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.row_sum(x.contiguous())
