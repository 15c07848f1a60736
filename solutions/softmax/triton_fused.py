"""A program a row, with the whole row in one block.

Memory bounds softmax: at best it reads and writes each element once, as a copy does. The block is the
next power of two, so the row stays in registers from the load to the store, and the warps grow with
the block so that no thread holds too much. A row too long for registers is split among many programs,
and read twice: for the maxima and sums of its parts, and to scale them.
"""

import torch
import triton
import triton.language as tl
from torch import nn

MAX_BLOCK = 32768
PART = 8192
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # a finite floor, since -inf less -inf is NaN


@triton.jit
def softmax_in_registers(x, out, cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * cols
    lanes = tl.arange(0, BLOCK)
    inside = lanes < cols
    row = tl.load(x + start + lanes, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + start + lanes, weights * (1.0 / tl.sum(weights, axis=0)), mask=inside)


@triton.jit
def measure_parts(x, maxima, sums, cols, parts, BLOCK: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    col = program % parts * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + program // parts * cols + col, mask=col < cols, other=-float("inf")).to(tl.float32)
    largest = tl.maximum(tl.max(values, axis=0), LOWEST)
    tl.store(maxima + program, largest)
    tl.store(sums + program, tl.sum(tl.exp(values - largest), axis=0))


@triton.jit
def scale_parts(x, maxima, sums, out, cols, parts, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # the last ones read are still in L2
    row, part = program // parts, tl.arange(0, PARTS)
    col = program % parts * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * cols + col, mask=col < cols).to(tl.float32)
    tops = tl.load(maxima + row * parts + part, mask=part < parts, other=-float("inf"))
    largest = tl.max(tops, axis=0)
    shares = tl.load(sums + row * parts + part, mask=part < parts, other=0.0) * tl.exp(tops - largest)
    scale = 1.0 / tl.sum(shares, axis=0)
    tl.store(out + row * cols + col, tl.exp(values - largest) * scale, mask=col < cols)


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
            parts = triton.cdiv(cols, PART)
            grid, (maxima, sums) = (rows * parts,), x.new_empty(2, rows * parts, dtype=torch.float32)
            measure_parts[grid](x, maxima, sums, cols, parts, PART, num_warps=8)
            scale_parts[grid](
                x, maxima, sums, out, cols, parts, PART, triton.next_power_of_2(parts), num_warps=8
            )
        return out
