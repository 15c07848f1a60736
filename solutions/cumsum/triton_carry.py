"""A program a row, scanning a block at a time.

Memory bounds it: each element is read and written once. A block is scanned in registers, and its total
carries on to the next. With few rows, larger blocks keep more of the memory bus busy.
"""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 4096
LONE_BLOCK = 8192  # where a program has a multiprocessor to itself
PER_WARP = 512


@triton.jit
def scan_rows(x, out, COLS: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * COLS
    carry = 0.0
    for first in range(0, COLS, BLOCK):
        col = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + col, mask=col < COLS, other=0.0)
        tl.store(out + start + col, carry + tl.cumsum(values, axis=0), mask=col < COLS)
        carry += tl.sum(values, axis=0)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        out = torch.empty_like(x)
        block = min(triton.next_power_of_2(max(cols, 1)), LONE_BLOCK if rows < 128 else BLOCK)
        scan_rows[(rows,)](x, out, cols, block, num_warps=min(max(block // PER_WARP, 1), 32))
        return out
