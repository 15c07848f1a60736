"""Eight lanes a token, with sorting networks in registers.

Reading the logits should bound it, but k searches across a warp cost several times that, and even sorting
costs more. So the logits are dealt into 64 groups, and the networks sort only the groups' maxima, with min
and max alone. The best eight logits all reach the eighth of those, and few others do. Each logit that does
then counts those above it, which gives its rank. A row with many ties is slow.

It takes up to 256 experts and a k of up to 8, and no NaN.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <math.h>

#include <type_traits>

constexpr int THREADS = 64;
constexpr int SHARED_PERCENT = 70;  // loads in flight need room in L1, which gets what shared memory leaves
constexpr int BEST = 8;
constexpr int LANES = BEST;  // of a token; each writes one rank
constexpr int MAX_EXPERTS = 256;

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
    // With a copy of the logits, since registers cannot be indexed.
    __shared__ struct alignas(16) Token {
        float logits[HELD * LANES];
        uint8_t candidates[HELD * LANES], ranked[BEST];
        int count;
    } of_block[THREADS / LANES];
    const int lane = threadIdx.x % LANES;
    const int64_t token = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / LANES;
    Token& own = of_block[threadIdx.x / LANES];
    logits += min(token, tokens - 1) * experts;
    auto expert_of = [&](int i) { return (i / 4 * LANES + lane) * 4 + i % 4; };

    using Pack = std::conditional_t<ALIGNED, float4, float>;
    auto pack = [](float* first) -> Pack& { return *reinterpret_cast<Pack*>(first); };
    alignas(16) float held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) held[i] = -INFINITY;
#pragma unroll
    for (int i = 0; i < HELD; i += ALIGNED ? 4 : 1) {
        if (expert_of(i) < experts) pack(held + i) = *reinterpret_cast<const Pack*>(logits + expert_of(i));
    }
#pragma unroll
    for (int i = 0; i < HELD; i += ALIGNED ? 4 : 1) pack(own.logits + expert_of(i)) = pack(held + i);
    if (lane == 0) own.count = 0;
    own.ranked[lane] = 0;  // so that a row of NaNs stays in bounds

    float best[BEST], other[BEST];
#pragma unroll
    for (int i = 0; i < HELD; ++i) best[i % BEST] = i < BEST ? held[i] : fmaxf(best[i % BEST], held[i]);
    sort_eight(best);
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) {
#pragma unroll
        for (int i = 0; i < BEST; ++i) other[i] = __shfl_xor_sync(0xffffffff, best[i], step);
        merge(best, other);
    }

    // The differences' signs, since subtractions run beside min and max, and comparisons do not.
    unsigned below = ~0u;
#pragma unroll
    for (int i = HELD; i--;) below = __funnelshift_l(__float_as_uint(held[i] - best[BEST - 1]), below, 1);
    __syncwarp();
    for (unsigned left = ~below; left; left &= left - 1) {
        const int expert = expert_of(__ffs(left) - 1);
        if (expert < experts) own.candidates[atomicAdd(&own.count, 1)] = expert;
    }
    __syncwarp();
    for (int i = lane, count = own.count; i < count; i += LANES) {
        const int expert = own.candidates[i];
        const float value = own.logits[expert];
        int rank = 0;
#pragma unroll 4
        for (int j = 0; j < count; ++j) {
            const int rival = own.candidates[j];
            rank += own.logits[rival] > value || (own.logits[rival] == value && rival < expert);
        }
        if (rank < k) own.ranked[rank] = expert;
    }
    __syncwarp();

    const float share = lane < k ? __expf(own.logits[own.ranked[lane]] - best[0]) : 0.0f;
    float total = share;
    for (int step = 1; step < LANES; step *= 2) total += __shfl_xor_sync(0xffffffff, total, step);
    if (token >= tokens || lane >= k) return;
    weights[token * k + lane] = __fdividef(share, total);
    chosen[token * k + lane] = own.ranked[lane];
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
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, SHARED_PERCENT);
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
