"""A few lanes a token, with sorting networks in registers.

Reading the logits should bound it, but k searches across a warp cost several times that. So each lane
sorts its logits eight at a time and keeps its best eight, with min and max alone, and the lanes merge
their lists. The networks carry no indices, which would triple their cost: once the k-th value is known,
each logit that reaches it counts the values above it, and writes itself at that rank.

It takes up to 256 experts and a k of up to 8, and no NaN.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <math.h>

constexpr int LANES = 4;  // for each token
constexpr int THREADS = 64;
constexpr int BEST = 8;
constexpr int MAX_EXPERTS = 256;
static_assert(LANES == 4 || LANES == 8, "a lane holds from 8 to 64 experts");

__device__ void order(float& high, float& low) {
    const float larger = fmaxf(high, low);
    low = fminf(high, low);
    high = larger;
}

// Largest first, in the fewest comparisons: 19.
__device__ void sort_eight(float (&v)[BEST]) {
    order(v[0], v[2]), order(v[1], v[3]), order(v[4], v[6]), order(v[5], v[7]);
    order(v[0], v[4]), order(v[1], v[5]), order(v[2], v[6]), order(v[3], v[7]);
    order(v[0], v[1]), order(v[2], v[3]), order(v[4], v[5]), order(v[6], v[7]);
    order(v[2], v[4]), order(v[3], v[5]), order(v[1], v[4]), order(v[3], v[6]);
    order(v[1], v[2]), order(v[3], v[4]), order(v[5], v[6]);
}

// Of two sorted lists, one reversed, the larger of each pair are the best eight, and are bitonic.
__device__ void merge(float (&best)[BEST], const float (&other)[BEST]) {
#pragma unroll
    for (int i = 0; i < BEST; ++i) best[i] = fmaxf(best[i], other[BEST - 1 - i]);
#pragma unroll
    for (int gap = BEST / 2; gap > 0; gap /= 2) {
#pragma unroll
        for (int i = 0; i < BEST; ++i) {
            if (!(i & gap)) order(best[i], best[i + gap]);
        }
    }
}

// A lane holds HELD logits: four in a row, then four more after those of the other lanes.
template <int HELD, bool ALIGNED>
__global__ void __launch_bounds__(THREADS) route_tokens(
    const float* __restrict__ logits, float* __restrict__ weights, int64_t* __restrict__ chosen,
    int64_t tokens, int experts, int k) {
    __shared__ int taken[THREADS / LANES][BEST];  // equal logits share a rank, and take its places in turn
    const int lane = threadIdx.x % LANES, slot = threadIdx.x / LANES;
    const int64_t token = int64_t(blockIdx.x) * (THREADS / LANES) + slot;
    logits += token * experts;
    if (token >= tokens) experts = 0;
    auto expert_of = [&](int i) { return (i / 4 * LANES + lane) * 4 + i % 4; };

    alignas(16) float held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) held[i] = -INFINITY;
#pragma unroll
    for (int i = 0; i < HELD; i += ALIGNED ? 4 : 1) {
        if (expert_of(i) >= experts) continue;
        if (ALIGNED) {
            *reinterpret_cast<float4*>(held + i) = *reinterpret_cast<const float4*>(logits + expert_of(i));
        } else {
            held[i] = logits[expert_of(i)];
        }
    }
    for (int i = lane; i < BEST; i += LANES) taken[slot][i] = 0;

    float best[BEST], other[BEST];
#pragma unroll
    for (int first = 0; first < HELD; first += BEST) {
        float(&next)[BEST] = first ? other : best;
#pragma unroll
        for (int i = 0; i < BEST; ++i) next[i] = held[first + i];
        sort_eight(next);
        if (first) merge(best, other);
    }
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) {
#pragma unroll
        for (int i = 0; i < BEST; ++i) other[i] = __shfl_xor_sync(0xffffffff, best[i], step);
        merge(best, other);
    }

    float least = best[0], total = 0.0f;
#pragma unroll
    for (int i = 0; i < BEST; ++i) {
        if (i < k) least = best[i], total += __expf(best[i] - best[0]);
    }
    unsigned long long winners = 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
        if (held[i] >= least) winners |= 1ull << i;
    }
    __syncwarp();
    for (; winners; winners &= winners - 1) {
        const int expert = expert_of(__ffsll(winners) - 1);
        if (expert >= experts) break;
        const float value = logits[expert];  // registers cannot be indexed, and this is still in the cache
        int rank = 0;
        for (float each : best) rank += each > value;
        rank += atomicAdd(&taken[slot][rank], 1);
        if (rank >= k) continue;
        weights[token * k + rank] = __fdividef(__expf(value - best[0]), total);
        chosen[token * k + rank] = expert;
    }
}

template <int MOST_EXPERTS>
auto kernel_for(bool aligned) {
    return aligned ? route_tokens<MOST_EXPERTS / LANES, true> : route_tokens<MOST_EXPERTS / LANES, false>;
}

std::vector<torch::Tensor> route(torch::Tensor logits, int64_t k) {
    TORCH_CHECK(logits.is_cuda() && logits.dim() == 2, "logits must be a matrix on the GPU");
    const int64_t tokens = logits.size(0), experts = logits.size(1);
    TORCH_CHECK(0 < k && k <= BEST && k <= experts && experts <= MAX_EXPERTS, "k or experts is too large");
    auto weights = torch::empty({tokens, k}, logits.options());
    auto chosen = torch::empty({tokens, k}, logits.options().dtype(torch::kInt64));
    if (tokens == 0) return {weights, chosen};
    const bool aligned = experts % 4 == 0 && reinterpret_cast<size_t>(logits.data_ptr()) % 16 == 0;
    const auto kernel = experts <= 64 ? kernel_for<64>(aligned) : kernel_for<MAX_EXPERTS>(aligned);
    kernel<<<(tokens * LANES + THREADS - 1) / THREADS, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        logits.data_ptr<float>(), weights.data_ptr<float>(), chosen.data_ptr<int64_t>(), tokens, experts, k);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return {weights, chosen};
}
"""

extension = load_inline(
    name="top_k_routing_cuda_networks",
    cpp_sources="std::vector<torch::Tensor> route(torch::Tensor logits, int64_t k);",
    cuda_sources=CUDA_SOURCE,
    functions=["route"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, logits):
        return extension.route(logits.contiguous(), self.k)
