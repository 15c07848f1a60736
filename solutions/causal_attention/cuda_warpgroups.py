"""Two warpgroups take turns at the tensor cores, while a third loads. It needs a Hopper GPU.

The tensor cores bound it, but a block's exponentials take half as long as its products, and must be
hidden behind them. So in its turn a warpgroup only issues two products: the scores of the next block of
keys, and the weighted values of the last. It does its softmax during the other's turn. This is the
schedule of FlashAttention-3 (Shah et al., 2024).

Each multiprocessor works through many tiles of queries, and the pipeline does not drain between them.
Blocks above the diagonal are skipped, and only those on it are masked. The tensor memory accelerator
gives zeros past the end of a sequence or a head, so a head's size may be any multiple of 8 up to 128.
"""

from unittest import SkipTest

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

STAGES = 2  # blocks of keys in shared memory, and of values; wide heads leave room for no more
BATCH_MIB = 16  # the keys and values of the heads that run together, which should stay in L2
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232  # the three warpgroups have 504 between them

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda.h>
#include <float.h>
#include <math.h>

constexpr int BLOCK = 128;      // queries in a tile, and keys in a block
constexpr int WARPGROUP = 128;  // threads; a consumer has 64 queries, and each of its warps 16
// A block lies in shared memory as panels of 64 columns. A row of a panel is eight chunks of 16 bytes,
// swizzled against bank conflicts: chunk c of row r is at place c ^ r % 8.
constexpr int ROW_BYTES = 128, PANEL_BYTES = BLOCK * ROW_BYTES;

struct Maps { CUtensorMap q, k, v, out; };

// Heads run in batches, each sorted by the tiles' lengths. The last batch runs its longest tiles first,
// the one before it its shortest, and so on. Dealt back and forth, such a zigzag gives nearly equal shares.
struct Schedule {
    int heads, heads_in_batch, tiles_in_head;
    struct Tile { int head, diagonal; };  // it needs the blocks of keys from `diagonal` down to 0

    __device__ bool deal(int round, Tile& tile) const {
        const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (index >= heads * tiles_in_head) return false;
        const int batch = index / (heads_in_batch * tiles_in_head), first = batch * heads_in_batch;
        const int place = index - first * tiles_in_head, size = min(heads_in_batch, heads - first);
        const bool rising = ((heads - 1) / heads_in_batch - batch) % 2;
        tile = {first + place % size, rising ? place / size : tiles_in_head - 1 - place / size};
        return true;
    }
};

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

// Block n of a stream goes to slot n % SLOTS. A slot's `full` barrier flips when its bytes have come, and
// its `empty` barrier when all eight consumer warps are done with them. Members are shared addresses.
template <int DIM, int SLOTS>
struct Ring {
    static constexpr int SLOT_BYTES = DIM / 64 * PANEL_BYTES;
    uint32_t slots, barriers;

    __device__ uint32_t slot(uint32_t n) const { return slots + n % SLOTS * SLOT_BYTES; }
    __device__ uint32_t full(uint32_t n) const { return barriers + n % SLOTS * 16; }
    __device__ uint32_t empty(uint32_t n) const { return full(n) + 8; }

    __device__ void init() const {
        for (int n = 0; n < SLOTS; ++n) {
            PTX("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full(n)));
            PTX("mbarrier.init.shared::cta.b64 [%0], 8;" :: "r"(empty(n)));
        }
    }
    __device__ static void wait_for_flip(uint32_t barrier, uint32_t n) {
        PTX("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
            "@!done bra again; }" :: "r"(barrier), "r"(n / SLOTS % 2));
    }
    __device__ void load(uint32_t n, const CUtensorMap& map, int head, int block) const {
        if (n >= SLOTS) wait_for_flip(empty(n), n - SLOTS);
        PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(full(n)), "n"(SLOT_BYTES));
        for (int panel = 0; panel < DIM / 64; ++panel) {
            PTX("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3, %4}], [%5];" :: "r"(slot(n) + panel * PANEL_BYTES), "l"(&map),
                "r"(panel * 64), "r"(block * BLOCK), "r"(head), "r"(full(n)));
        }
    }
    __device__ void wait(uint32_t n) const { wait_for_flip(full(n), n); }
    __device__ void release(uint32_t n) const {
        if (threadIdx.x % 32 == 0) PTX("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(empty(n)));
    }
};

// How wgmma finds an operand, in units of 16 bytes: its start, the steps to the next panel and to the
// next eight rows, and the kind of swizzle.
__device__ uint64_t describe(uint32_t start, int offset) {
    constexpr uint64_t HIGH = 8 * ROW_BYTES / 16 | 1 << 30;
    return HIGH << 32 | (start / 16 % 0x4000 + (PANEL_BYTES / 16 << 16) + offset / 16);
}

// Products run in the background. This keeps the compiler from moving uses of their registers past here.
template <int N>
__device__ void pin(float (&sums)[N]) { for (float& each : sums) PTX("" : "+f"(each) :); }
template <int N>
__device__ void pin(uint32_t (&pairs)[N]) { for (uint32_t& each : pairs) PTX("" : "+r"(each) :); }

#define SUMS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(d, i) SUMS_4(d, i), SUMS_4(d, i + 4), SUMS_4(d, i + 8), SUMS_4(d, i + 12)
#define SUMS_32(d, i) SUMS_16(d, i), SUMS_16(d, i + 16)
#define FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
                 "%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50," \
                 "%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 "

// Of its warp's 16 rows, a thread holds two. Its element i of a product is in row lane / 4 + i / 2 % 2 * 8
// and column i / 4 * 8 + lane % 4 * 2 + i % 2. Rounded in pairs, that is also a left operand's layout.
template <int DIM>
struct Rows {
    float scores[BLOCK / 2], mixed[DIM / 2] = {};
    uint32_t weights[BLOCK / 4];
    float largest[2], total[2], shrink[2];  // `total` is over this thread's columns only

    __device__ static uint32_t round_pair(float low, float high) {
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
    __device__ static float power_of_two(float x) {
        asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
        return x;
    }

    __device__ void issue_scores(uint32_t queries, uint32_t keys) {
        PTX("wgmma.fence.sync.aligned;" ::);
#pragma unroll
        for (int k = 0; k < DIM / 16; ++k) {
            const int offset = k / 4 * PANEL_BYTES + k % 4 * 32;
            PTX("{ .reg .pred add; setp.ne.b32 add, %66, 0;"
                WGMMA("m64n128k16") "{" FIRST_64 "}, %64, %65, add, 1, 1, 0, 0; }"
                : SUMS_32(scores, 0), SUMS_32(scores, 32)
                : "l"(describe(queries, offset)), "l"(describe(keys, offset)), "r"(k));
        }
        PTX("wgmma.commit_group.sync.aligned;" ::);
    }

    // The instruction's last 1 transposes the values, since this sum runs down their rows.
    __device__ void issue_mix(uint32_t values) {
        PTX("wgmma.fence.sync.aligned;" ::);
#pragma unroll
        for (int k = 0; k < BLOCK / 16; ++k) {
            const uint32_t* w = weights + 4 * k;
            const uint64_t rows = describe(values, k * 16 * ROW_BYTES);
            if constexpr (DIM == 128) {
                PTX(WGMMA("m64n128k16") "{" FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                    : SUMS_32(mixed, 0), SUMS_32(mixed, 32)
                    : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(rows));
            } else {
                PTX(WGMMA("m64n64k16") "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                    : SUMS_32(mixed, 0) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(rows));
            }
        }
        PTX("wgmma.commit_group.sync.aligned;" ::);
    }

    template <int STILL_RUNNING, int N>
    __device__ static void await(float (&sums)[N]) {
        PTX("wgmma.wait_group.sync.aligned %0;" :: "n"(STILL_RUNNING));
        pin(sums);
    }

    // A tile starts on the diagonal. `largest` starts finite, since -inf less -inf is NaN.
    __device__ void start_tile(int warp) {
        const int lane = threadIdx.x % 32, reach = warp * 16 + lane / 4 - lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < BLOCK / 2; ++i) {
            if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > reach) scores[i] = -INFINITY;
        }
        largest[0] = largest[1] = -FLT_MAX, total[0] = total[1] = 0.0f;
    }

    // It subtracts before it scales. A fused multiply-add would leave a huge score far from its own maximum.
    __device__ void softmax(float scale) {
        float top[2] = {largest[0], largest[1]};
#pragma unroll
        for (int i = 0; i < BLOCK / 2; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
        for (int r : {0, 1}) {
            for (int step : {1, 2}) top[r] = fmaxf(top[r], __shfl_xor_sync(0xffffffff, top[r], step));
            shrink[r] = power_of_two((largest[r] - top[r]) * scale);
            largest[r] = top[r], total[r] *= shrink[r];
        }
#pragma unroll
        for (int i = 0; i < BLOCK / 2; ++i) {
            scores[i] = power_of_two((scores[i] - top[i / 2 % 2]) * scale);
            total[i / 2 % 2] += scores[i];
        }
        pin(scores);
    }

    // Only once the last mix is done, since it reads `weights` and writes `mixed`.
    __device__ void prepare_mix(bool is_first) {
#pragma unroll
        for (int i = 0; i < BLOCK / 4; ++i) weights[i] = round_pair(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
        for (int i = 0; i < DIM / 2; ++i) mixed[i] = is_first ? 0.0f : mixed[i] * shrink[i / 2 % 2];
        pin(weights), pin(mixed);
    }

    // Each warp sends its own rows through shared memory, and waits for no other.
    __device__ void store(float2 totals, uint32_t staging, const CUtensorMap& map, int head, int row) const {
        const int lane = threadIdx.x % 32;
        float inverse[2] = {totals.x, totals.y};
        for (float& each : inverse) {
            for (int step : {1, 2}) each += __shfl_xor_sync(0xffffffff, each, step);
            each = each > 0.0f ? __fdividef(1.0f, each) : 0.0f;
        }
        auto pair = [&](int i) {
            return round_pair(mixed[2 * i] * inverse[i % 2], mixed[2 * i + 1] * inverse[i % 2]);
        };
        PTX("cp.async.bulk.wait_group.read 0;" ::);  // the last tile has left
        __syncwarp();
#pragma unroll
        for (int k = 0; k < DIM / 16; ++k) {
            const int chunk = (k % 4 * 2 + lane / 16) ^ lane % 8;
            PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                :: "r"(staging + k / 4 * PANEL_BYTES + lane % 16 * ROW_BYTES + chunk * 16),
                "r"(pair(4 * k)), "r"(pair(4 * k + 1)), "r"(pair(4 * k + 2)), "r"(pair(4 * k + 3)));
        }
        PTX("fence.proxy.async.shared::cta;" ::);
        __syncwarp();
        if (lane == 0) {
            for (int panel = 0; panel < DIM / 64; ++panel) {
                PTX("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                    :: "l"(&map), "r"(panel * 64), "r"(row), "r"(head), "r"(staging + panel * PANEL_BYTES));
            }
            PTX("cp.async.bulk.commit_group;" ::);
        }
        __syncwarp();
    }
};

template <int DIM>
__global__ void __launch_bounds__(3 * WARPGROUP, 1)
attention(const __grid_constant__ Maps maps, const Schedule schedule, const float scale) {
    extern __shared__ __align__(1024) char blocks[];  // the swizzle repeats every 1024 bytes
    __shared__ uint64_t barriers[2 * (2 + 2 * STAGES)];
    constexpr int BYTES = Ring<DIM, 1>::SLOT_BYTES;
    const uint32_t output = __cvta_generic_to_shared(blocks);
    const Ring<DIM, 2> q{output + BYTES, uint32_t(__cvta_generic_to_shared(barriers))};
    const Ring<DIM, STAGES> k{q.slots + 2 * BYTES, q.barriers + 2 * 16};
    const Ring<DIM, STAGES> v{k.slots + STAGES * BYTES, k.barriers + STAGES * 16};
    if (threadIdx.x == 0) {
        q.init(), k.init(), v.init();
        PTX("fence.proxy.async.shared::cta;" ::);
    }
    __syncthreads();

    // The shuffle tells the compiler that a warp's threads agree, so addresses stay in uniform registers.
    const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
    Schedule::Tile tile, next;
    uint32_t round = 0, n = 0;  // tiles and blocks so far
    if (warp >= 8) {
        // A thread for each ring, so that a full ring does not hold up the others.
        PTX("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER_REGISTERS));
        if (threadIdx.x % 32 != 0 || warp == 11) return;
        for (; schedule.deal(round, tile); ++round) {
            if (warp == 8) q.load(round, maps.q, tile.head, tile.diagonal);
#pragma unroll 1
            for (int block = tile.diagonal; block >= 0; --block, ++n) {
                if (warp == 9) k.load(n, maps.k, tile.head, block);
                if (warp == 10) v.load(n, maps.v, tile.head, block);
            }
        }
    } else {
        PTX("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(CONSUMER_REGISTERS));
        const int group = warp / 4;
        Rows<DIM> rows;
        auto take_turn = [&] { PTX("bar.sync %0, 256;" :: "r"(1 + group)); };
        auto pass_turn = [&] { PTX("bar.arrive %0, 256;" :: "r"(2 - group)); };
        auto issue_scores = [&] { rows.issue_scores(q.slot(round) + group * 64 * ROW_BYTES, k.slot(n)); };
        auto store = [&](float2 totals) {
            const int row = tile.diagonal * BLOCK + warp * 16;
            rows.store(totals, output + warp * 16 * ROW_BYTES, maps.out, tile.head, row);
        };
        // Scores the next block and mixes the last, which may belong to the tile before.
        auto step = [&](bool starts_tile) {
            k.wait(++n);
            take_turn();
            issue_scores();
            v.wait(n - 1);
            rows.issue_mix(v.slot(n - 1));
            pass_turn();
            rows.template await<1>(rows.scores);
            k.release(n);
            const float2 totals = {rows.total[0], rows.total[1]};
            if (starts_tile) rows.start_tile(warp);
            rows.softmax(scale);
            v.wait(n - 1);  // long over, but its branch stops ptxas from moving the softmax below the await
            rows.template await<0>(rows.mixed);
            v.release(n - 1);
            if (starts_tile) store(totals);
            rows.prepare_mix(starts_tile);
        };

        schedule.deal(0, tile);
        if (group == 1) pass_turn();
        q.wait(0), k.wait(0);
        take_turn();
        issue_scores();
        pass_turn();
        rows.template await<0>(rows.scores);
        k.release(0);
        rows.start_tile(warp);
        rows.softmax(scale);
        rows.prepare_mix(true);
        while (true) {
            for (int left = tile.diagonal; left > 0; --left) step(false);
            q.release(round);
            if (!schedule.deal(++round, next)) break;
            q.wait(round);
            step(true);
            tile = next;
        }
        v.wait(n);
        take_turn();
        rows.issue_mix(v.slot(n));
        if (group == 0) pass_turn();
        rows.template await<0>(rows.mixed);
        store({rows.total[0], rows.total[1]});
        PTX("cp.async.bulk.wait_group.read 0;" ::);  // shared memory must outlive the copy
    }
}

// The runtime finds the driver's function, so nothing links against the driver.
CUtensorMap tensor_map(void* data, uint64_t heads, uint64_t length, uint64_t dim, uint32_t rows) {
    static void* encode = nullptr;
    if (!encode) {
        C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, 0));
    }
    const cuuint64_t sizes[] = {dim, length, heads}, strides[] = {2 * dim, 2 * dim * length};
    const cuuint32_t box[] = {64, rows, 1}, steps[] = {1, 1, 1};
    CUtensorMap map;
    const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
        &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, data, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    TORCH_CHECK(result == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with error ", int(result));
    return map;
}

template <int DIM>
void launch(void* q, void* k, void* v, void* out, int heads, int length, int dim) {
    constexpr int BYTES = Ring<DIM, 1>::SLOT_BYTES, SHARED_BYTES = (3 + 2 * STAGES) * BYTES;
    int device, processors;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(attention<DIM>, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
    auto map = [&](void* data, int rows) { return tensor_map(data, heads, length, dim, rows); };
    const int tiles = (length + BLOCK - 1) / BLOCK, tiles_in_batch = (BATCH_MIB << 20) / (2 * BYTES);
    const int grid = heads * tiles < processors ? heads * tiles : processors;
    attention<DIM><<<grid, 3 * WARPGROUP, SHARED_BYTES, c10::cuda::getCurrentCUDAStream()>>>(
        {map(q, BLOCK), map(k, BLOCK), map(v, BLOCK), map(out, 16)},
        {heads, (tiles_in_batch + tiles - 1) / tiles, tiles}, M_LOG2E / sqrt(double(dim)));
}

torch::Tensor causal_attention(torch::Tensor q, torch::Tensor k, torch::Tensor v) {
    for (const torch::Tensor& each : {q, k, v}) {
        TORCH_CHECK(each.is_cuda() && each.device() == q.device(), "q, k and v must be on one GPU");
        TORCH_CHECK(each.scalar_type() == torch::kBFloat16, "q, k and v must be bfloat16");
        TORCH_CHECK(each.dim() == 4 && each.sizes() == q.sizes(), "q, k and v must have the same four axes");
    }
    const int dim = q.size(3);
    TORCH_CHECK(dim % 8 == 0 && dim <= 128, "a head's size must be a multiple of 8, up to 128");
    const c10::cuda::CUDAGuard guard(q.device());
    auto out = torch::empty_like(q);
    if (q.numel() == 0) return out;
    (dim > 64 ? launch<128> : launch<64>)(
        q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), q.size(0) * q.size(1), q.size(2), dim);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="causal_attention_cuda_warpgroups",
    cpp_sources="torch::Tensor causal_attention(torch::Tensor q, torch::Tensor k, torch::Tensor v);",
    cuda_sources=CUDA_SOURCE,
    functions=["causal_attention"],
    extra_cuda_cflags=[
        "-O3",
        "-gencode=arch=compute_90a,code=sm_90a",
        f"-DSTAGES={STAGES}",
        f"-DBATCH_MIB={BATCH_MIB}",
        f"-DPRODUCER_REGISTERS={PRODUCER_REGISTERS}",
        f"-DCONSUMER_REGISTERS={CONSUMER_REGISTERS}",
    ],
)


def dense(x):
    """The tensor memory accelerator also needs a start that is a multiple of 16 bytes."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9:
            raise SkipTest("it needs a Hopper GPU")

    def forward(self, q, k, v):
        return extension.causal_attention(dense(q), dense(k), dense(v))
