"""A block a row, in which each warp scans a run of its own.

Memory bounds it: each element is read and written once. A warp issues all the loads of its run at once,
and scans them with shuffles. Only one total a warp goes through shared memory, so a block passes one
barrier for thousands of elements. Rows that are not 16-byte aligned use 4-byte accesses.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int MAX_WARPS = 32;
constexpr int USUAL_HELD = 4;

template <int WIDTH>
struct alignas(4 * WIDTH) Pack {
    float at[WIDTH];
};

// The sum of this lane's value and those of the lanes before it.
__device__ float warp_scan(float value, int lane) {
    for (int step = 1; step < 32; step *= 2) {
        const float before = __shfl_up_sync(0xffffffff, value, step);
        if (lane >= step) value += before;
    }
    return value;
}

// A warp's run is HELD groups of 32 packs.
template <int WIDTH, int HELD>
__global__ void __launch_bounds__(32 * MAX_WARPS)
scan_rows(const Pack<WIDTH>* __restrict__ x, Pack<WIDTH>* __restrict__ out, int packs) {
    x += int64_t(blockIdx.x) * packs;
    out += int64_t(blockIdx.x) * packs;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    __shared__ float totals[2][MAX_WARPS];  // used by turns, which saves a second barrier
    float carry = 0.0f;
    for (int start = 0, turn = 0; start < packs; start += HELD * blockDim.x, turn ^= 1) {
        const int first = start + warp * 32 * HELD + lane;
        Pack<WIDTH> held[HELD] = {};
#pragma unroll
        for (int k = 0; k < HELD; ++k) {
            if (first + 32 * k < packs) held[k] = x[first + 32 * k];
        }
        float run = 0.0f;
#pragma unroll
        for (int k = 0; k < HELD; ++k) {
            for (int j = 1; j < WIDTH; ++j) held[k].at[j] += held[k].at[j - 1];
            const float own = held[k].at[WIDTH - 1], through = warp_scan(own, lane);
            for (float& value : held[k].at) value += run + (through - own);
            run += __shfl_sync(0xffffffff, through, 31);
        }
        if (lane == 0) totals[turn][warp] = run;
        __syncthreads();
        const float through = warp_scan(lane < blockDim.x / 32 ? totals[turn][lane] : 0.0f, lane);
        const float before = carry + (__shfl_sync(0xffffffff, through, warp) - run);
        carry += __shfl_sync(0xffffffff, through, 31);
#pragma unroll
        for (int k = 0; k < HELD; ++k) {
            for (float& value : held[k].at) value += before;
            if (first + 32 * k < packs) out[first + 32 * k] = held[k];
        }
    }
}

template <int WIDTH, int HELD>
void launch(torch::Tensor x, torch::Tensor out) {
    const int packs = x.size(1) / WIDTH, warps = min(MAX_WARPS, (packs + 32 * HELD - 1) / (32 * HELD));
    scan_rows<WIDTH, HELD><<<x.size(0), 32 * warps, 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const Pack<WIDTH>*>(x.data_ptr<float>()),
        reinterpret_cast<Pack<WIDTH>*>(out.data_ptr()), packs);
}

bool aligned(const torch::Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0; }

torch::Tensor running_sum(torch::Tensor x) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 2, "x must be a matrix on the GPU");
    TORCH_CHECK(x.size(1) <= 1 << 30, "a row is too long for 32-bit indices");
    auto out = torch::empty_like(x);
    if (x.numel() == 0) return out;
    if (x.size(1) % 4 == 0 && aligned(x)) {
        launch<4, USUAL_HELD>(x, out);
    } else if (x.size(1) <= 32 * MAX_WARPS) {
        launch<1, 1>(x, out);
    } else {
        launch<1, 16>(x, out);
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="cumsum_cuda_warp_runs",
    cpp_sources="torch::Tensor running_sum(torch::Tensor x);",
    cuda_sources=CUDA_SOURCE,
    functions=["running_sum"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.running_sum(x.contiguous())
