"""A warp a few tokens, which ranks the groups and then searches only those that it keeps.

The logits come from memory once, where PyTorch writes out each step, so the instructions bound it. Most
go to the k rounds that each take the best expert left. So the kept groups are read again from the cache,
side by side, and the rounds never see the others. Ties go to the lower number.
"""

import torch
import triton
import triton.language as tl
from torch import nn

TOKENS = 2
WARPS = 1  # with more, a token is spread over the warps, and Triton 3.6 may not compile the gather


@triton.jit
def biased_scores(row, bias, expert, inside):
    scores = tl.sigmoid(tl.load(row + expert, mask=inside, other=0.0).to(tl.float32))
    return scores + tl.load(bias + expert, mask=inside, other=-float("inf"))


@triton.jit
def take_best(values, numbers, COUNT: tl.constexpr, RANKS: tl.constexpr, NONE: tl.constexpr):
    """The numbers of each row's COUNT largest values, then NONE up to a width of RANKS."""
    rank = tl.arange(0, RANKS)[None, :]
    taken = tl.full((values.shape[0], RANKS), NONE, tl.int32)
    for turn in tl.static_range(COUNT):
        largest = tl.max(values, axis=1, keep_dims=True)
        best = tl.min(tl.where(values == largest, numbers, NONE), axis=1, keep_dims=True)
        values = tl.where(numbers == best, -float("inf"), values)
        taken = tl.where(rank == turn, best, taken)
    return taken


@triton.jit
def route(
    logits, bias, weights, chosen, tokens, total_weight,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, KEPT: tl.constexpr, K: tl.constexpr,
    GROUP_LANES: tl.constexpr, LANES: tl.constexpr, KEPT_LANES: tl.constexpr, RANKS: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    EXPERTS: tl.constexpr = GROUPS * SIZE
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = logits + tl.minimum(token, tokens - 1) * EXPERTS
    lane = tl.arange(0, LANES)[None, None, :]

    group = tl.arange(0, GROUP_LANES)[None, :]
    inside = (group[:, :, None] < GROUPS) & (lane < SIZE)
    biased = biased_scores(row[:, :, None], bias, group[:, :, None] * SIZE + lane, inside)
    best = tl.max(biased, axis=2)
    is_best = biased == best[:, :, None]
    runner_up = tl.max(tl.where(is_best, -float("inf"), biased), axis=2)
    merits = best + tl.where(tl.sum(is_best.to(tl.int32), axis=2) > 1, best, runner_up)
    kept = take_best(merits, group, KEPT, KEPT_LANES, GROUPS)

    # Flat from the start: after a reshape, Triton 3.6 mixes a warp's tokens in the rounds.
    place = tl.arange(0, KEPT_LANES * LANES)[None, :]
    kept = tl.gather(kept, (place // LANES).broadcast_to(TOKENS, KEPT_LANES * LANES), axis=1)
    inside = (kept < GROUPS) & (place % LANES < SIZE)
    expert = tl.where(inside, kept * SIZE + place % LANES, EXPERTS)
    winners = take_best(biased_scores(row, bias, expert, inside), expert, K, RANKS, EXPERTS)

    shares = tl.sigmoid(tl.load(row + winners, mask=winners < EXPERTS, other=-float("inf")).to(tl.float32))
    shares *= total_weight / (tl.sum(shares, axis=1, keep_dims=True) + 1e-20)
    rank = tl.arange(0, RANKS)[None, :]
    tl.store(weights + token * K + rank, shares, mask=(token < tokens) & (rank < K))
    tl.store(chosen + token * K + rank, winners, mask=(token < tokens) & (rank < K))


class ModelNew(nn.Module):
    def __init__(self, groups, kept_groups, k, total_weight):
        super().__init__()
        self.groups, self.kept_groups, self.k, self.total_weight = groups, kept_groups, k, total_weight

    def forward(self, logits, bias):
        tokens, experts = logits.shape
        weights = logits.new_empty(tokens, self.k, dtype=torch.float32)
        chosen = torch.empty_like(weights, dtype=torch.int64)
        sizes = self.groups, experts // self.groups, self.kept_groups, self.k
        route[(triton.cdiv(tokens, TOKENS),)](
            logits.contiguous(), bias.contiguous(), weights, chosen, tokens, self.total_weight,
            *sizes, *map(triton.next_power_of_2, sizes), TOKENS, num_warps=WARPS,
        )  # fmt: skip
        return weights, chosen
