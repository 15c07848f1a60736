"""A warp a token, taking the largest logit k times.

The logits are read once, but the instructions bound it: each round is two reductions across the warp,
for the value and for its place. That is quick for a few tokens; cuda_networks.py does far less for many.
"""

import torch
import triton
import triton.language as tl
from torch import nn

TOKENS = 4


@triton.jit
def route(
    logits, weights, chosen, tokens,
    EXPERTS: tl.constexpr, K: tl.constexpr, LANES: tl.constexpr, RANKS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert, rank = tl.arange(0, LANES)[None, :], tl.arange(0, RANKS)[None, :]
    left = (token < tokens) & (expert < EXPERTS)
    values = tl.load(logits + token * EXPERTS + expert, mask=left, other=-float("inf"))
    best = tl.full((TOKENS, RANKS), -float("inf"), tl.float32)
    places = tl.zeros((TOKENS, RANKS), tl.int32)
    for turn in tl.static_range(K):
        largest = tl.max(tl.where(left, values, -float("inf")), axis=1, keep_dims=True)
        place = tl.min(tl.where(left & (values == largest), expert, LANES), axis=1, keep_dims=True)
        left &= expert != place
        best, places = tl.where(rank == turn, largest, best), tl.where(rank == turn, place, places)
    shares = tl.exp(best - tl.max(best, axis=1, keep_dims=True))
    inside = (token < tokens) & (rank < K)
    tl.store(weights + token * K + rank, shares / tl.sum(shares, axis=1, keep_dims=True), mask=inside)
    tl.store(chosen + token * K + rank, places, mask=inside)


class ModelNew(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, logits):
        logits = logits.contiguous()
        tokens, experts = logits.shape
        weights = logits.new_empty(tokens, self.k)
        chosen = torch.empty_like(weights, dtype=torch.int64)
        blocks = triton.next_power_of_2(experts), triton.next_power_of_2(self.k), TOKENS
        route[(triton.cdiv(tokens, TOKENS),)](logits, weights, chosen, tokens, experts, self.k, *blocks)
        return weights, chosen
