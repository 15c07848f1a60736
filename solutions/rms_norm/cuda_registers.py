"""A block a row, with the sum kept in registers.

Memory bounds it: two rows in and two out. Each thread issues all its 16-byte loads first, and writes the
plain sum before the reduction, so that the stores are under way while the block waits at its barrier.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int MAX_THREADS = 1024;
constexpr int USUAL_HELD = 2;

template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    at::BFloat16 at[WIDTH];
};

__device__ float warp_sum(float value) {
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
    return value;
}

// A thread holds up to HELD of the row's `packs`.
template <int WIDTH, int HELD>
__global__ void __launch_bounds__(MAX_THREADS) add_and_normalise(
    const Pack<WIDTH>* __restrict__ x, const Pack<WIDTH>* __restrict__ residual,
    const Pack<WIDTH>* __restrict__ weight, Pack<WIDTH>* __restrict__ normed,
    Pack<WIDTH>* __restrict__ hidden, int packs, float eps) {
    const int64_t row = int64_t(blockIdx.x) * packs;
    Pack<WIDTH> held[HELD] = {}, other[HELD] = {}, gain[HELD] = {};
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        const int i = threadIdx.x + k * blockDim.x;
        if (i < packs) held[k] = x[row + i], other[k] = residual[row + i], gain[k] = weight[i];
    }
    float squares = 0.0f;
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        const int i = threadIdx.x + k * blockDim.x;
        for (int j = 0; j < WIDTH; ++j) {
            const float sum = float(held[k].at[j]) + float(other[k].at[j]);
            held[k].at[j] = sum;
            squares += sum * sum;
        }
        if (i < packs) hidden[row + i] = held[k];
    }

    __shared__ float of_warp[MAX_THREADS / 32];
    const int lane = threadIdx.x % 32;
    squares = warp_sum(squares);
    if (lane == 0) of_warp[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0.0f);
    const float scale = rsqrtf(squares / (packs * WIDTH) + eps);

#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        const int i = threadIdx.x + k * blockDim.x;
        for (int j = 0; j < WIDTH; ++j) held[k].at[j] = float(held[k].at[j]) * scale * float(gain[k].at[j]);
        if (i < packs) normed[row + i] = held[k];
    }
}

using Tensor = torch::Tensor;

template <int WIDTH, int HELD>
void launch(Tensor x, Tensor residual, Tensor weight, Tensor normed, Tensor hidden, float eps) {
    const int64_t packs = x.size(1) / WIDTH, warps = (packs + 32 * HELD - 1) / (32 * HELD);
    TORCH_CHECK(32 * warps <= MAX_THREADS, "a row is too long for one block's registers");
    auto packed = [](Tensor& each) { return reinterpret_cast<Pack<WIDTH>*>(each.data_ptr<at::BFloat16>()); };
    add_and_normalise<WIDTH, HELD><<<x.size(0), 32 * warps, 0, c10::cuda::getCurrentCUDAStream()>>>(
        packed(x), packed(residual), packed(weight), packed(normed), packed(hidden), packs, eps);
}

bool aligned(const torch::Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0; }

std::vector<Tensor> add_rms_norm(Tensor x, Tensor residual, Tensor weight, double eps) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 2, "x must be a matrix on the GPU");
    TORCH_CHECK(residual.sizes() == x.sizes() && weight.numel() == x.size(1), "the shapes do not match");
    auto normed = torch::empty_like(x), hidden = torch::empty_like(x);
    if (x.numel() == 0) return {normed, hidden};
    if (x.size(1) % 8 == 0 && aligned(x) && aligned(residual) && aligned(weight)) {
        launch<8, USUAL_HELD>(x, residual, weight, normed, hidden, eps);
    } else if (x.size(1) <= MAX_THREADS) {
        launch<1, 1>(x, residual, weight, normed, hidden, eps);
    } else {
        launch<1, 16>(x, residual, weight, normed, hidden, eps);
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return {normed, hidden};
}
"""

extension = load_inline(
    name="rms_norm_cuda_registers",
    cpp_sources="std::vector<at::Tensor> add_rms_norm(at::Tensor, at::Tensor, at::Tensor, double);",
    cuda_sources=CUDA_SOURCE,
    functions=["add_rms_norm"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.norm = nn.RMSNorm(cols, eps=1e-6)

    def forward(self, x, residual):
        return extension.add_rms_norm(x.contiguous(), residual.contiguous(), self.norm.weight, self.norm.eps)
