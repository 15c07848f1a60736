"""A program a bag, gathering several rows at a time.

Reading the rows bounds it, and each read must first wait for its index. So a step asks for many rows at
once, and the sum across them is left to the end.
"""

import triton
import triton.language as tl
from torch import nn

ROWS = 16
WARPS = 2


@triton.jit
def sum_bags(table, indices, offsets, out, count, DIM: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    bag = tl.program_id(0).to(tl.int64)
    start = tl.load(offsets + bag)
    end = tl.load(offsets + bag + 1, mask=bag + 1 < tl.num_programs(0), other=count)
    col = tl.arange(0, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(start, end, ROWS):
        at = first + tl.arange(0, ROWS)[:, None]
        row = tl.load(indices + at, mask=at < end, other=0)
        sums += tl.load(table + row * DIM + col[None, :], mask=(at < end) & (col < DIM)[None, :], other=0.0)
    tl.store(out + bag * DIM + col, tl.sum(sums, axis=0), mask=col < DIM)


class ModelNew(nn.Module):
    def __init__(self, entries, dim):
        super().__init__()
        self.table = nn.EmbeddingBag(entries, dim, mode="sum")

    def forward(self, indices, offsets):
        table, bags, dim = self.table.weight, len(offsets), self.table.embedding_dim
        out = table.new_empty(bags, dim)
        sum_bags[(bags,)](
            table, indices.contiguous(), offsets.contiguous(), out, len(indices),
            dim, triton.next_power_of_2(dim), ROWS, num_warps=WARPS,
        )  # fmt: skip
        return out
