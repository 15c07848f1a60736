"""A program a block of queries, with a running softmax over blocks of keys.

The tensor cores bound it, with the exponentials close behind. Scores never leave the registers. Blocks
above the diagonal are skipped, and only those on it are masked. The longest rows of blocks start first,
so that short ones fill the gaps at the end. The tensor memory accelerator loads the blocks, and gives
zeros past the end of a sequence. A head's size must be a power of two, from 16 on.
"""

import math

import triton
import triton.language as tl
from torch import nn
from triton.tools.tensor_descriptor import TensorDescriptor

# Queries and keys in a block, then warps and stages.
WIDE_HEADS = (128, 64, 8, 2)  # two programs fit a multiprocessor, and hide each other's softmax
NARROW_HEADS = (64, 64, 4, 3)
HEADS_AT_ONCE = 8  # their keys and values stay in L2


@triton.jit
def attend(state, queries, k, v, head, row, start, end, scale, BN: tl.constexpr, ON_DIAGONAL: tl.constexpr):
    mixed, total, largest = state
    for first in range(start, end, BN):
        keys = k.load([head, first, 0]).reshape(BN, queries.shape[1])
        scores = tl.dot(queries, keys.T)
        if ON_DIAGONAL:
            scores = tl.where(row[:, None] >= first + tl.arange(0, BN)[None, :], scores, -float("inf"))
        grown = tl.maximum(largest, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - grown[:, None])
        shrink = tl.exp2(largest - grown)
        total, largest = total * shrink + tl.sum(weights, axis=1), grown
        values = v.load([head, first, 0]).reshape(BN, queries.shape[1])
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
    return mixed, total, largest


@triton.jit
def attention(q, k, v, out, scale, DIM: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    top = (tl.num_programs(1) - 1 - tl.program_id(1)) * BM
    row = top + tl.arange(0, BM)
    queries = q.load([head, top, 0]).reshape(BM, DIM)
    largest = tl.full((BM,), -float("inf"), tl.float32)
    state = tl.zeros((BM, DIM), tl.float32), tl.zeros((BM,), tl.float32), largest
    state = attend(state, queries, k, v, head, row, 0, top, scale, BN, False)
    mixed, total, _ = attend(state, queries, k, v, head, row, top, top + BM, scale, BN, True)
    out.store([head, top, 0], (mixed * (1.0 / total)[:, None]).to(out.dtype).reshape(1, BM, DIM))


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        batch, heads, length, dim = q.shape
        out = q.new_empty(q.shape)
        bm, bn, warps, stages = WIDE_HEADS if dim > 64 else NARROW_HEADS
        blocks = [
            TensorDescriptor.from_tensor(each.contiguous().view(-1, length, dim), [1, rows, dim])
            for each, rows in ((q, bm), (k, bn), (v, bn), (out, bm))
        ]
        together = (
            batch * heads if length * batch * heads <= 2**16 else math.gcd(batch * heads, HEADS_AT_ONCE)
        )
        grid = together, triton.cdiv(length, bm), batch * heads // together
        scale = math.log2(math.e) / math.sqrt(dim)
        attention[grid](*blocks, scale, dim, bm, bn, num_warps=warps, num_stages=stages)
        return out
