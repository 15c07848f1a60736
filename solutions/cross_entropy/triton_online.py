"""A program a row, with a running maximum and sum.

Reading the logits once bounds it. PyTorch writes them out in float32, and then their log-softmax. Here
each lane keeps a running maximum and a sum that is rescaled when the maximum grows, so one pass is
enough. A lane takes several values a step, which spreads the cost of rescaling.
"""

import torch
import triton
import triton.language as tl
from torch import nn

LANES = 4096
DEPTH = 4
WARPS = 16
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # a finite floor, since -inf less -inf is NaN


@triton.jit
def cross_entropy(logits, targets, losses, COLS: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * COLS
    target = tl.load(targets + row)
    hit = tl.load(logits + target, mask=target != -100, other=0.0).to(tl.float32)
    tile = tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    maxima = tl.full((LANES,), LOWEST, tl.float32)
    sums = tl.zeros((LANES,), tl.float32)
    for first in range(0, COLS, DEPTH * LANES):
        values = tl.load(logits + first + tile, mask=first + tile < COLS, other=-float("inf")).to(tl.float32)
        grown = tl.maximum(maxima, tl.max(values, axis=0))
        sums = sums * tl.exp(maxima - grown) + tl.sum(tl.exp(values - grown[None, :]), axis=0)
        maxima = grown
    largest = tl.max(maxima, axis=0)
    loss = largest - hit + tl.log(tl.sum(sums * tl.exp(maxima - largest), axis=0))
    tl.store(losses + row, tl.where(target == -100, 0.0, loss))


class ModelNew(nn.Module):
    def forward(self, logits, targets):
        logits = logits.contiguous()
        rows, cols = logits.shape
        losses = logits.new_empty(rows, dtype=torch.float32)
        lanes = min(LANES, triton.next_power_of_2(triton.cdiv(cols, DEPTH)))
        warps = min(WARPS, max(lanes // 32, 1))
        cross_entropy[(rows,)](logits, targets.contiguous(), losses, cols, lanes, DEPTH, num_warps=warps)
        return losses
