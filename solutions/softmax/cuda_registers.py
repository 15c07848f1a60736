"""A block a row, with the row in registers.

Memory bounds softmax: at best it reads and writes each element once, as a copy does. Each thread
issues all its 16-byte loads at once and keeps the values in registers through both reductions, so
nothing is read twice. Unaligned rows use 4-byte accesses.

A row too long for one block is also read once, into the shared memory of a team of blocks. That takes
160 KiB a block. With less, or on a row too long for the whole GPU (on an H100, over
1,081,344 columns), one block makes three passes.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_pipeline_primitives.h>
#include <float.h>
#include <math.h>

constexpr int MAX_THREADS = 1024;
constexpr int TEAM_THREADS = 512;
constexpr int PART = 8192;  // of a long row, for one block
constexpr int AHEAD = 1;    // rows that are loading
constexpr int BEHIND = 3;   // rows that wait for the team
constexpr int SLOTS = AHEAD + 1 + BEHIND;
static_assert(BEHIND > 0, "a block would wait for its own post");
static_assert(PART % (4 * TEAM_THREADS) == 0, "each thread takes whole packs");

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

// Every thread gets the result. Each Op has its own shared array, so a kernel that uses each Op once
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

// `sum` is that of exp(value - largest). It starts finite, since -inf less -inf is NaN.
struct Summary {
    float largest = -FLT_MAX, sum = 0.0f;

    __device__ Summary of_warp() const {
        float top = largest;
        for (int step = 16; step > 0; step /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, step));
        float total = sum * __expf(largest - top);
        for (int step = 16; step > 0; step /= 2) total += __shfl_xor_sync(0xffffffff, total, step);
        return {top, total};
    }
};

// Keeps the memory bus busy between a block's own loads. Both arguments are multiples of 16.
__device__ void fetch_into_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"
                 "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, once; }"
                 :: "l"(start), "r"(bytes));
#endif
}

// Each block posts the summary of its part of a row, and needs those of the other parts. Waiting for them
// would leave the memory bus idle, so it keeps a ring of rows: it loads those ahead, measures one, and
// scales one that was posted a while ago.
//
// The grid's x counts a row's parts and its y the teams. All blocks run at once. `posts` start as zeros.
// A thread reads only what it has copied itself, so the ring needs no barrier.
template <int WIDTH>
__global__ void __launch_bounds__(TEAM_THREADS) softmax_in_teams(
    const Pack<WIDTH>* __restrict__ x, Pack<WIDTH>* __restrict__ out, volatile uint64_t* posts, int rows,
    int packs) {
    constexpr int HELD = PART / WIDTH / TEAM_THREADS;
    extern __shared__ float4 ring[];
    __shared__ float2 of_warp[2][2][TEAM_THREADS / 32];  // by turns, which saves a second barrier
    const int first = blockIdx.x * HELD * TEAM_THREADS + threadIdx.x, lane = threadIdx.x % 32;
    const int turns = (rows - blockIdx.y + gridDim.y - 1) / gridDim.y;
    auto row_of = [&](int turn) { return int64_t(turn) * gridDim.y + blockIdx.y; };
    auto slot_of = [&](int turn) {
        return reinterpret_cast<Pack<WIDTH>*>(ring) + turn % SLOTS * HELD * TEAM_THREADS + threadIdx.x;
    };
    auto inside = [&](int k) { return first + k * TEAM_THREADS < packs; };

    uint64_t next_post = 0;  // asked for a turn early, since the answer queues behind the block's own traffic
    for (int turn = -AHEAD; turn < turns + BEHIND; ++turn) {
        for (int k = 0; k < HELD; ++k) {
            if (turn + AHEAD >= turns || !inside(k)) continue;
            const Pack<WIDTH>* from = x + row_of(turn + AHEAD) * packs + first + k * TEAM_THREADS;
            __pipeline_memcpy_async(slot_of(turn + AHEAD) + k * TEAM_THREADS, from, sizeof(*from));
        }
        __pipeline_commit();
        if (WIDTH == 4 && threadIdx.x == 0 && turn + AHEAD + 1 < turns) {
            const int bytes = min(PART, (packs - first) * WIDTH) * sizeof(float);
            fetch_into_l2(x + row_of(turn + AHEAD + 1) * packs + first, bytes);
        }
        if (turn < 0) continue;
        __pipeline_wait_prior(AHEAD);

        const int due = turn - BEHIND;
        const bool listens = due >= 0 && threadIdx.x < gridDim.x;
        uint64_t post = next_post;
        if (due >= -1 && due + 1 < turns && threadIdx.x < gridDim.x) {
            next_post = posts[row_of(due + 1) * gridDim.x + threadIdx.x];
        }
        Summary part, whole;
        if (turn < turns) {
            Pack<WIDTH> held[HELD];
#pragma unroll
            for (int k = 0; k < HELD; ++k) {
                for (float& value : held[k].at) value = -INFINITY;
                if (inside(k)) held[k] = slot_of(turn)[k * TEAM_THREADS];
                for (float value : held[k].at) part.largest = fmaxf(part.largest, value);
            }
#pragma unroll
            for (int k = 0; k < HELD; ++k) {
                for (float value : held[k].at) part.sum += __expf(value - part.largest);
            }
        }
        if (listens) {
            while (!post) post = posts[row_of(due) * gridDim.x + threadIdx.x];
            whole = {__uint_as_float(post >> 32), __uint_as_float(post)};
        }

        part = part.of_warp(), whole = whole.of_warp();
        auto& [parts, wholes] = of_warp[turn % 2];
        if (lane == 0) {
            parts[threadIdx.x / 32] = {part.largest, part.sum};
            wholes[threadIdx.x / 32] = {whole.largest, whole.sum};
        }
        __syncthreads();
        auto of_block = [&](const float2* found) {
            return (lane < TEAM_THREADS / 32 ? Summary{found[lane].x, found[lane].y} : Summary{}).of_warp();
        };
        if (turn < turns && threadIdx.x < 32) {
            part = of_block(parts);
            post = uint64_t(__float_as_uint(part.largest)) << 32 | __float_as_uint(part.sum);
            if (lane == 0) posts[row_of(turn) * gridDim.x + blockIdx.x] = post;
        }
        if (due < 0) continue;
        whole = of_block(wholes);
        const float scale = 1.0f / whole.sum;
#pragma unroll
        for (int k = 0; k < HELD; ++k) {
            if (!inside(k)) continue;
            Pack<WIDTH> pack = slot_of(due)[k * TEAM_THREADS];
            for (float& value : pack.at) value = __expf(value - whole.largest) * scale;
            out[row_of(due) * packs + first + k * TEAM_THREADS] = pack;
        }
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

template <int WIDTH>
void launch_long(const float* x, float* out, int rows, int64_t cols) {
    constexpr int RING_BYTES = SLOTS * PART * sizeof(float);
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    int device, processors, shared_bytes;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    const int64_t parts = (cols + PART - 1) / PART;
    if (parts > processors || parts > TEAM_THREADS || RING_BYTES >= shared_bytes) {
        softmax_in_passes<<<rows, MAX_THREADS, 0, stream>>>(x, out, cols);
        return;
    }
    cudaFuncSetAttribute(softmax_in_teams<WIDTH>, cudaFuncAttributeMaxDynamicSharedMemorySize, RING_BYTES);
    auto posts = torch::zeros({rows, parts}, torch::dtype(torch::kInt64).device(torch::kCUDA));
    const dim3 grid(parts, rows < processors / parts ? rows : processors / parts);
    softmax_in_teams<<<grid, TEAM_THREADS, RING_BYTES, stream>>>(
        reinterpret_cast<const Pack<WIDTH>*>(x), reinterpret_cast<Pack<WIDTH>*>(out),
        static_cast<uint64_t*>(posts.data_ptr()), rows, cols / WIDTH);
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
    extra_cuda_cflags=["-O3", "-ftz=true"],  # an exponential is then one instruction, not four
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.softmax_rows(x.contiguous())
