"""A warp a bag, with 16 bytes of each row a lane.

Reading the rows bounds it, and each read must first wait for its index. So a warp fetches 32 indices in
one load and hands them round by shuffles, and then keeps several rows in flight.
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

constexpr int WARPS = 2;
constexpr int IN_FLIGHT = 8;

template <int WIDTH>
struct alignas(4 * WIDTH) Pack {
    float at[WIDTH];
};

// A row is `packs` long. Wider ones than a warp are split along the grid's y.
template <int WIDTH>
__global__ void sum_bags(
    const Pack<WIDTH>* __restrict__ table, const int64_t* __restrict__ indices,
    const int64_t* __restrict__ offsets, Pack<WIDTH>* __restrict__ out, int bags, int64_t count, int packs) {
    const int bag = blockIdx.x * WARPS + threadIdx.y, col = blockIdx.y * 32 + threadIdx.x;
    if (bag >= bags) return;
    const int64_t end = bag + 1 < bags ? offsets[bag + 1] : count;
    Pack<WIDTH> total = {};
    for (int64_t first = offsets[bag]; first < end; first += 32) {
        const int mine = first + threadIdx.x < end ? indices[first + threadIdx.x] : -1;
        for (int i = 0; i < 32 && first + i < end; i += IN_FLIGHT) {
            Pack<WIDTH> rows[IN_FLIGHT] = {};
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; ++k) {
                const int row = __shfl_sync(0xffffffff, mine, i + k);
                if (row >= 0 && col < packs) rows[k] = table[int64_t(row) * packs + col];
            }
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; ++k) {
                for (int j = 0; j < WIDTH; ++j) total.at[j] += rows[k].at[j];
            }
        }
    }
    if (col < packs) out[int64_t(bag) * packs + col] = total;
}

template <int WIDTH>
void launch(torch::Tensor table, torch::Tensor indices, torch::Tensor offsets, torch::Tensor out) {
    const int bags = out.size(0), packs = out.size(1) / WIDTH;
    const dim3 grid((bags + WARPS - 1) / WARPS, (packs + 31) / 32);
    sum_bags<<<grid, dim3(32, WARPS), 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const Pack<WIDTH>*>(table.data_ptr<float>()), indices.data_ptr<int64_t>(),
        offsets.data_ptr<int64_t>(), reinterpret_cast<Pack<WIDTH>*>(out.data_ptr()), bags, indices.numel(),
        packs);
}

bool aligned(const torch::Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0; }

torch::Tensor bag_sums(torch::Tensor table, torch::Tensor indices, torch::Tensor offsets) {
    TORCH_CHECK(table.is_cuda() && table.dim() == 2, "the table must be a matrix on the GPU");
    TORCH_CHECK(table.size(0) <= 0x7fffffff, "the table has too many rows for 32-bit indices");
    auto out = torch::empty({offsets.numel(), table.size(1)}, table.options());
    if (out.numel() == 0) return out;
    if (table.size(1) % 4 == 0 && aligned(table)) {
        launch<4>(table, indices, offsets, out);
    } else {
        launch<1>(table, indices, offsets, out);
    }
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""

extension = load_inline(
    name="embedding_bag_cuda_warp",
    cpp_sources="torch::Tensor bag_sums(torch::Tensor, torch::Tensor, torch::Tensor);",
    cuda_sources=CUDA_SOURCE,
    functions=["bag_sums"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def __init__(self, entries, dim):
        super().__init__()
        self.table = nn.EmbeddingBag(entries, dim, mode="sum")

    def forward(self, indices, offsets):
        return extension.bag_sums(self.table.weight, indices.contiguous(), offsets.contiguous())
