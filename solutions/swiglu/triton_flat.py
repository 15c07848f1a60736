"""Blocks over the output that ignore where rows end.

Memory bounds it: two values in and one out, where PyTorch also writes the SiLU and reads it back. The
width is a compile-time constant, so finding an element's row is a multiplication, and every block is
full whatever the width.
"""

import triton
import triton.language as tl
from torch import nn

BLOCK = 1024
WARPS = 4


@triton.jit
def swiglu(x, out, count, COLS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gates = x + at + at // COLS * COLS
    gate = tl.load(gates, mask=inside).to(tl.float32)
    up = tl.load(gates + COLS, mask=inside).to(tl.float32)
    tl.store(out + at, gate * tl.sigmoid(gate) * up, mask=inside)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape[0], x.shape[1] // 2
        out = x.new_empty(rows, cols)
        block = BLOCK if cols % 8 == 0 else 32 * WARPS  # with no wide loads, one value a thread
        swiglu[(triton.cdiv(rows * cols, block),)](x, out, rows * cols, cols, block, num_warps=WARPS)
        return out
