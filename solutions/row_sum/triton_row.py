"""A program a row, with a masked load.

Reading x once bounds the sum. A program asks for its whole row in one load, which keeps many bytes in
flight, and the mask fills the lanes past the row's end with zeros. Only rows longer than the largest
block go round the loop more than once.
"""

import torch
import triton
import triton.language as tl
from torch import nn

MAX_BLOCK = 8192


@triton.jit
def row_sum(x, out, COLS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, COLS, BLOCK):
        col = first + tl.arange(0, BLOCK)
        sums += tl.load(x + row * COLS + col, mask=col < COLS, other=0.0)
    tl.store(out + row, tl.sum(sums, axis=0))


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        out = torch.empty(rows, dtype=x.dtype, device=x.device)
        block = min(triton.next_power_of_2(max(cols, 1)), MAX_BLOCK)
        warps = min(max(block // 256, 1), 16)
        row_sum[(rows,)](x, out, COLS=cols, BLOCK=block, num_warps=warps)
        return out
