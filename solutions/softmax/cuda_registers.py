"""A block a row, with the row in registers.

Memory bounds softmax: at best it reads and writes each element once, as a copy does. Each thread
issues all its 16-byte loads at once and keeps the values in registers through both reductions, so
nothing is read twice. Unaligned rows use 4-byte accesses.

A row too long for one block is held by many, which tell each other their maxima and sums through global
memory. So it too is read once. Only a row too long for the whole GPU's registers takes three passes.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <float.h>
#include <math.h>

constexpr int MAX_THREADS = 1024;
constexpr int PART_THREADS = 256;
constexpr int PART_HELD = 8;

template <int WIDTH>
struct alignas(4 * WIDTH) Pack {
    float at[WIDTH];
};

struct Max {
    static constexpr float identity = -INFINITY;
    __device__ static float of(float a, float b) { return fmaxf(a, b); }
};

struct Sum {
    static constexpr float identity = 0.0f;
    __device__ static float of(float a, float b) { return a + b; }
};

template <typename Op>
__device__ float warp_reduce(float value) {
    for (int step = 16; step > 0; step /= 2) value = Op::of(value, __shfl_xor_sync(0xffffffff, value, step));
    return value;
}

// Every thread gets the result. Each Op has its own shared array, so a kernel that uses them by turns
// needs no second barrier.
template <typename Op>
__device__ float block_reduce(float value) {
    __shared__ float of_warp[MAX_THREADS / 32];
    const int lane = threadIdx.x % 32;
    value = warp_reduce<Op>(value);
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce<Op>(lane < blockDim.x / 32 ? of_warp[lane] : Op::identity);
}

// A thread holds up to HELD of the row's `packs`. The loops are unrolled so that `held` is registers.
template <int WIDTH, int HELD>
__global__ void __launch_bounds__(MAX_THREADS)
softmax_in_registers(const Pack<WIDTH>* __restrict__ x, Pack<WIDTH>* __restrict__ out, int packs) {
    x += int64_t(blockIdx.x) * packs;
    out += int64_t(blockIdx.x) * packs;

    Pack<WIDTH> held[HELD];
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        const int i = threadIdx.x + k * blockDim.x;
        for (float& value : held[k].at) value = -INFINITY;  // past the row's end: no weight
        if (i < packs) held[k] = x[i];
    }

    float largest = -INFINITY;
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        for (float value : held[k].at) largest = fmaxf(largest, value);
    }
    largest = block_reduce<Max>(largest);

    float total = 0.0f;
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        for (float& value : held[k].at) {
            value = __expf(value - largest);
            total += value;
        }
    }
    const float scale = 1.0f / block_reduce<Sum>(total);

#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        const int i = threadIdx.x + k * blockDim.x;
        for (float& value : held[k].at) value *= scale;
        if (i < packs) out[i] = held[k];
    }
}

// A block holds one part of a row. It posts its maximum and sum in one word of `posts`, which start as
// zeros, and waits for the row's other parts. Blocks start in order, so these are running or next.
template <int WIDTH>
__global__ void __launch_bounds__(PART_THREADS) softmax_in_parts(
    const Pack<WIDTH>* __restrict__ x, Pack<WIDTH>* __restrict__ out, volatile uint64_t* posts, int packs,
    int parts) {
    constexpr int HELD = PART_HELD * 4 / WIDTH;
    const int64_t row = blockIdx.x / parts;
    const int first = blockIdx.x % parts * HELD * PART_THREADS + threadIdx.x;
    x += row * packs + first;
    out += row * packs + first;

    Pack<WIDTH> held[HELD];
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        for (float& value : held[k].at) value = -INFINITY;
        if (first + k * PART_THREADS < packs) held[k] = x[k * PART_THREADS];
    }
    float own = -FLT_MAX, total = 0.0f;  // finite, since -inf less -inf is NaN
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        for (float value : held[k].at) own = fmaxf(own, value);
    }
    own = block_reduce<Max>(own);
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        for (float& value : held[k].at) total += value = __expf(value - own);
    }
    total = block_reduce<Sum>(total);
    if (threadIdx.x == 0) posts[blockIdx.x] = uint64_t(__float_as_uint(own)) << 32 | __float_as_uint(total);

    float largest = -FLT_MAX, sum = 0.0f;
    if (threadIdx.x < parts) {
        uint64_t post;
        while (!(post = posts[row * parts + threadIdx.x])) __nanosleep(100);
        largest = __uint_as_float(post >> 32), sum = __uint_as_float(post);
    }
    const float top = block_reduce<Max>(largest);
    const float scale = __expf(own - top) / block_reduce<Sum>(sum * __expf(largest - top));
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
        for (float& value : held[k].at) value *= scale;
        if (first + k * PART_THREADS < packs) out[k * PART_THREADS] = held[k];
    }
}

__global__ void __launch_bounds__(MAX_THREADS)
softmax_in_passes(const float* __restrict__ x, float* __restrict__ out, int64_t cols) {
    x += blockIdx.x * cols;
    out += blockIdx.x * cols;
    float largest = -INFINITY, total = 0.0f;
    for (int64_t i = threadIdx.x; i < cols; i += MAX_THREADS) largest = fmaxf(largest, x[i]);
    largest = block_reduce<Max>(largest);
    for (int64_t i = threadIdx.x; i < cols; i += MAX_THREADS) total += __expf(x[i] - largest);
    const float scale = 1.0f / block_reduce<Sum>(total);
    for (int64_t i = threadIdx.x; i < cols; i += MAX_THREADS) out[i] = __expf(x[i] - largest) * scale;
}

template <int WIDTH, int HELD>
void launch_in_registers(const float* x, float* out, int rows, int packs) {
    const int warps = (packs + 32 * HELD - 1) / (32 * HELD);
    softmax_in_registers<WIDTH, HELD><<<rows, 32 * warps, 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const Pack<WIDTH>*>(x), reinterpret_cast<Pack<WIDTH>*>(out), packs);
}

// A row's parts wait for each other, so they must all fit the GPU at once.
template <int WIDTH>
void launch_long(const float* x, float* out, int rows, int64_t cols) {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    constexpr int PART = 4 * PART_HELD * PART_THREADS;
    const int64_t parts = (cols + PART - 1) / PART;
    int device, processors, resident;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, softmax_in_parts<WIDTH>, PART_THREADS, 0);
    if (parts > PART_THREADS || parts > processors * resident) {
        softmax_in_passes<<<rows, MAX_THREADS, 0, stream>>>(x, out, cols);
        return;
    }
    auto posts = torch::zeros({rows, parts}, torch::dtype(torch::kInt64).device(torch::kCUDA));
    softmax_in_parts<<<rows * parts, PART_THREADS, 0, stream>>>(
        reinterpret_cast<const Pack<WIDTH>*>(x), reinterpret_cast<Pack<WIDTH>*>(out),
        static_cast<uint64_t*>(posts.data_ptr()), cols / WIDTH, parts);
}

// Longer rows put more in each thread, so that blocks stay small and several share a multiprocessor:
// one loads while another reduces.
template <int WIDTH>
void launch(const float* x, float* out, int rows, int64_t cols) {
    const int64_t packs = cols / WIDTH;
    if (packs <= 2 * 128) {
        launch_in_registers<WIDTH, 2>(x, out, rows, packs);
    } else if (packs <= 4 * 256) {
        launch_in_registers<WIDTH, 4>(x, out, rows, packs);
    } else if (packs <= 8 * MAX_THREADS) {
        launch_in_registers<WIDTH, 8>(x, out, rows, packs);
    } else {
        launch_long<WIDTH>(x, out, rows, cols);
    }
}

bool aligned(const float* address) { return reinterpret_cast<size_t>(address) % 16 == 0; }

torch::Tensor softmax_rows(torch::Tensor x) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 2, "x must be a matrix on the GPU");
    TORCH_CHECK(x.size(0) <= 0x7fffffff, "x has more rows than a grid has blocks");
    auto out = torch::empty_like(x);
    if (x.numel() == 0) return out;

    const float* from = x.data_ptr<float>();
    float* to = out.data_ptr<float>();
    if (x.size(1) % 4 == 0 && aligned(from) && aligned(to)) {
        launch<4>(from, to, x.size(0), x.size(1));
    } else {
        launch<1>(from, to, x.size(0), x.size(1));
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="softmax_cuda_registers",
    cpp_sources="torch::Tensor softmax_rows(torch::Tensor x);",
    cuda_sources=CUDA_SOURCE,
    functions=["softmax_rows"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.softmax_rows(x.contiguous())
