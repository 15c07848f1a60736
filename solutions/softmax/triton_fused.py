"""A program a row, with the whole row in one block.

Memory bounds softmax: at best it reads and writes each element once, as a copy does. The block is the
next power of two, so the row stays in registers from the load to the store, and the warps grow with
the block so that no thread holds too much. Rows too long for registers take three passes.
"""

import torch
import triton
import triton.language as tl
from torch import nn

MAX_BLOCK = 32768
PASS_BLOCK = 4096


@triton.jit
def softmax_in_registers(x, out, cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * cols
    lanes = tl.arange(0, BLOCK)
    inside = lanes < cols
    row = tl.load(x + start + lanes, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + start + lanes, weights * (1.0 / tl.sum(weights, axis=0)), mask=inside)


@triton.jit
def softmax_in_passes(x, out, COLS: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * COLS
    lanes = tl.arange(0, BLOCK)

    maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, COLS, BLOCK):
        col = first + lanes
        maxima = tl.maximum(maxima, tl.load(x + start + col, mask=col < COLS, other=-float("inf")))
    largest = tl.max(maxima, axis=0)

    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, COLS, BLOCK):
        col = first + lanes
        sums += tl.exp(tl.load(x + start + col, mask=col < COLS, other=-float("inf")) - largest)
    scale = 1.0 / tl.sum(sums, axis=0)

    for first in range(0, COLS, BLOCK):
        col = first + lanes
        part = tl.load(x + start + col, mask=col < COLS, other=-float("inf"))
        tl.store(out + start + col, tl.exp(part - largest) * scale, mask=col < COLS)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        out = torch.empty_like(x)
        block = triton.next_power_of_2(max(cols, 1))
        if block <= MAX_BLOCK:
            warps = min(max(block // 256, 1), 16)
            softmax_in_registers[(rows,)](x, out, cols, BLOCK=block, num_warps=warps)
        else:
            softmax_in_passes[(rows,)](x, out, COLS=cols, BLOCK=PASS_BLOCK, num_warps=16)
        return out
