"""The search of triton_kept_groups.py in Gluon, with a thread for each group of experts.

The instructions bound it. Triton spreads a group over many threads, so every comparison within it ends in
shuffles. Gluon lets the kernel state its layouts. Here one thread holds a whole group and finds its merit
alone, and then one thread holds each kept group, so a round shuffles only among those few. A group
has to fit a thread's registers, so this suits groups of up to some 64 experts.
"""

import torch
import triton
from torch import nn
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARPS = 4


@gluon.jit
def along(AXIS: gl.constexpr, COUNT: gl.constexpr, layout: gl.constexpr):
    """The numbers below COUNT, along one axis of three."""
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    SECOND: gl.constexpr = 1 if AXIS == 2 else 2
    numbers = gl.arange(0, COUNT, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, layout)))
    return gl.expand_dims(gl.expand_dims(numbers, FIRST), SECOND)


@gluon.jit
def scores_of(row, expert, inside):
    logit = gl.load(row + expert, mask=inside, other=-float("inf")).to(gl.float32)
    return 1.0 / (1.0 + gl.exp(-logit))


@gluon.jit
def biased_scores(row, bias, expert, inside):
    return scores_of(row, expert, inside) + gl.load(bias + expert, mask=inside, other=-float("inf"))


@gluon.jit
def take_best(values, numbers, rank, COUNT: gl.constexpr, NONE: gl.constexpr):
    """For each token and `rank`, the number of the value that has it, or NONE from COUNT on."""
    taken = gl.full_like(rank, NONE)
    for turn in gl.static_range(COUNT):
        largest = gl.max(gl.max(values, axis=2, keep_dims=True), axis=1, keep_dims=True)
        best = gl.min(gl.where(values == largest, numbers, NONE), axis=2, keep_dims=True)
        best = gl.min(best, axis=1, keep_dims=True)
        values = gl.where(numbers == best, -float("inf"), values)
        taken = gl.where(rank == turn, best, taken)
    return taken


@gluon.jit
def two_best(best, second, other_best, other_second):
    runner_up = gl.maximum(gl.minimum(best, other_best), gl.maximum(second, other_second))
    return gl.maximum(best, other_best), runner_up


@gluon.jit
def route(
    logits, bias, weights, chosen, tokens, total_weight,
    GROUPS: gl.constexpr, SIZE: gl.constexpr, KEPT: gl.constexpr, K: gl.constexpr,
    GROUP_LANES: gl.constexpr, LANES: gl.constexpr, KEPT_LANES: gl.constexpr, RANKS: gl.constexpr,
    TOKENS: gl.constexpr, ALL_GROUPS: gl.constexpr, KEPT_GROUPS: gl.constexpr,
):  # fmt: skip
    EXPERTS: gl.constexpr = GROUPS * SIZE
    first = gl.program_id(0).to(gl.int64) * TOKENS

    token = first + along(0, TOKENS, ALL_GROUPS)
    group, lane = along(1, GROUP_LANES, ALL_GROUPS), along(2, LANES, ALL_GROUPS)
    row = logits + gl.minimum(token, tokens - 1) * EXPERTS
    biased = biased_scores(row, bias, group * SIZE + lane, (group < GROUPS) & (lane < SIZE))
    best, second = gl.reduce((biased, gl.full_like(biased, -float("inf"))), 2, two_best, keep_dims=True)
    kept = take_best(best + second, group, along(1, KEPT_LANES, ALL_GROUPS), KEPT, GROUPS)

    token, lane = first + along(0, TOKENS, KEPT_GROUPS), along(2, LANES, KEPT_GROUPS)
    row = logits + gl.minimum(token, tokens - 1) * EXPERTS
    kept = gl.convert_layout(kept, KEPT_GROUPS)
    expert = kept * SIZE + lane
    biased = biased_scores(row, bias, expert, (kept < GROUPS) & (lane < SIZE))
    # The threads of a token share its ranks, a few each.
    EACH: gl.constexpr = (RANKS + KEPT_LANES - 1) // KEPT_LANES
    rank = along(1, KEPT_LANES, KEPT_GROUPS) * EACH + along(2, EACH, KEPT_GROUPS)
    winners = take_best(biased, gl.where(lane < SIZE, expert, EXPERTS), rank, K, EXPERTS)

    shares = scores_of(row, winners, winners < EXPERTS)
    total = gl.sum(gl.sum(shares, axis=2, keep_dims=True), axis=1, keep_dims=True)
    inside = (token < tokens) & (rank < K)
    gl.store(weights + token * K + rank, shares * (total_weight / (total + 1e-20)), mask=inside)
    gl.store(chosen + token * K + rank, winners.to(gl.int64), mask=inside)


def a_thread_each(groups):
    """A layout of [token, group, expert]. No threads lie along the last axis, so each holds all of it."""
    return gl.BlockedLayout([1, 1, 1], [32 // groups, groups, 1], [WARPS, 1, 1], [2, 1, 0])


class ModelNew(nn.Module):
    def __init__(self, groups, kept_groups, k, total_weight):
        super().__init__()
        self.groups, self.kept_groups, self.k, self.total_weight = groups, kept_groups, k, total_weight

    def forward(self, logits, bias):
        assert self.groups <= 32, "a token's groups must fit one warp"
        tokens, experts = logits.shape
        weights = logits.new_empty(tokens, self.k, dtype=torch.float32)
        chosen = torch.empty_like(weights, dtype=torch.int64)
        sizes = self.groups, experts // self.groups, self.kept_groups, self.k
        group_lanes, lanes, kept_lanes, ranks = map(triton.next_power_of_2, sizes)
        together = WARPS * 32 // kept_lanes  # so that the rounds use every thread
        route[(triton.cdiv(tokens, together),)](
            logits.contiguous(), bias.contiguous(), weights, chosen, tokens, self.total_weight,
            *sizes, group_lanes, lanes, kept_lanes, ranks, together,
            a_thread_each(group_lanes), a_thread_each(kept_lanes), num_warps=WARPS,
        )  # fmt: skip
        return weights, chosen
