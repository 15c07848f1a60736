"""A block a row, with a running maximum and sum.

Reading the logits once bounds it. A thread issues several 16-byte loads, takes their maximum, and
rescales its sum once for all of them. In an odd vocabulary most rows start off a 16-byte boundary, so
the few logits before the first boundary and after the last are read one by one.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <float.h>
#include <math.h>

constexpr int THREADS = 1024;
constexpr int IN_FLIGHT = 2;
constexpr int PADDING = -100;

// Stands for largest + log(sum). It starts finite, since -inf less -inf is NaN.
struct LogSum {
    float largest = -FLT_MAX, sum = 0.0f;

    __device__ void raise_to(float value) {
        value = fmaxf(largest, value);
        sum *= __expf(largest - value);
        largest = value;
    }
    __device__ void add(float value) { sum += __expf(value - largest); }
    __device__ void gather_warp() {
        float top = largest;
        for (int step = 16; step > 0; step /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, step));
        raise_to(top);
        for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
    }
};

__global__ void __launch_bounds__(THREADS) row_losses(
    const at::BFloat16* __restrict__ logits, const int64_t* __restrict__ targets, float* __restrict__ losses,
    int cols) {
    logits += int64_t(blockIdx.x) * cols;
    const int head = min(cols, int(-reinterpret_cast<size_t>(logits) % 16 / 2));
    const int packs = (cols - head) / 8, loose = cols - 8 * packs;
    const uint4* body = reinterpret_cast<const uint4*>(logits + head);
    const int64_t target = targets[blockIdx.x];
    const float edge =
        threadIdx.x < loose ? float(logits[threadIdx.x + (threadIdx.x < head ? 0 : 8 * packs)]) : -INFINITY;

    LogSum total;
    for (int first = threadIdx.x; first < packs; first += IN_FLIGHT * blockDim.x) {
        constexpr unsigned NONE = 0xff80ff80;  // -inf, twice
        uint4 loaded[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            const int i = first + k * blockDim.x;
            loaded[k] = i < packs ? body[i] : uint4{NONE, NONE, NONE, NONE};
        }
        float values[8 * IN_FLIGHT], top = -INFINITY;
#pragma unroll
        for (int j = 0; j < 4 * IN_FLIGHT; ++j) {  // a bfloat16 is the upper half of a float
            const unsigned pair = reinterpret_cast<const unsigned*>(loaded)[j];
            values[2 * j] = __uint_as_float(pair << 16);
            values[2 * j + 1] = __uint_as_float(pair & 0xffff0000);
        }
        for (float value : values) top = fmaxf(top, value);
        total.raise_to(top);
        for (float value : values) total.add(value);
    }
    const float hit = target >= 0 && target < cols ? float(logits[target]) : NAN;
    total.raise_to(edge);
    total.add(edge);

    __shared__ float2 of_warp[THREADS / 32];
    total.gather_warp();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = {total.largest, total.sum};
    __syncthreads();
    if (threadIdx.x >= 32) return;
    total = threadIdx.x < blockDim.x / 32 ? LogSum{of_warp[threadIdx.x].x, of_warp[threadIdx.x].y} : LogSum{};
    total.gather_warp();
    const float loss = total.largest - hit + logf(total.sum);
    if (threadIdx.x == 0) losses[blockIdx.x] = target == PADDING ? 0.0f : loss;
}

torch::Tensor cross_entropy(torch::Tensor logits, torch::Tensor targets) {
    TORCH_CHECK(logits.is_cuda() && logits.dim() == 2, "logits must be a matrix on the GPU");
    TORCH_CHECK(targets.numel() == logits.size(0), "each row needs one target");
    TORCH_CHECK(logits.size(1) <= 0x7fffffff, "the vocabulary is too large for 32-bit indices");
    auto losses = torch::empty({logits.size(0)}, logits.options().dtype(torch::kFloat32));
    if (losses.numel() == 0) return losses;
    int threads = 32;
    while (threads < THREADS && 8 * threads < logits.size(1)) threads *= 2;
    row_losses<<<logits.size(0), threads, 0, c10::cuda::getCurrentCUDAStream()>>>(
        logits.data_ptr<at::BFloat16>(), targets.data_ptr<int64_t>(), losses.data_ptr<float>(),
        logits.size(1));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return losses;
}
"""

extension = load_inline(
    name="cross_entropy_cuda_online",
    cpp_sources="torch::Tensor cross_entropy(torch::Tensor logits, torch::Tensor targets);",
    cuda_sources=CUDA_SOURCE,
    functions=["cross_entropy"],
    extra_cuda_cflags=["-O3", "-ftz=true"],  # an exponential is then one instruction, not four
)


class ModelNew(nn.Module):
    def forward(self, logits, targets):
        return extension.cross_entropy(logits.contiguous(), targets.contiguous())
