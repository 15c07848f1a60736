"""A program a part of one head's cache, and a second kernel that merges the parts.

Reading the cache bounds it. The query heads that share it are the rows of one product, so it is read
once, and only as far as the sequence goes, where PyTorch reads it all and masks the rest. Sequences are
cut into parts of one length, so that a long one is spread over many multiprocessors. The merge adds the
new token and appends it, so no program reads what another writes. A head's size must be a power of two,
from 16 on, and the caches must be contiguous.
"""

import math

import torch
import triton
import triton.language as tl
from torch import nn

KEYS = 64  # in a block
WARPS = 4
STAGES = 3
PROGRAMS = 4096  # to aim for; those past the end of their sequence leave at once
SHORTEST_PART = 128
MOST_PARTS = 64  # the merge holds them all in registers


@triton.jit
def attend_to_part(
    q, k_cache, v_cache, lengths, means, log_totals, scale, capacity, part_length,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start = part * part_length
    end = tl.minimum(start + part_length, tl.load(lengths + kv_head // KV_HEADS).to(tl.int32))
    if start >= end:
        return
    row, col = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    head = kv_head * GROUP + row
    queries = tl.load(q + head[:, None] * DIM + col, mask=(row < GROUP)[:, None], other=0.0)
    mixed, total = tl.zeros((ROWS, DIM), tl.float32), tl.zeros((ROWS,), tl.float32)
    largest = tl.full((ROWS,), -float("inf"), tl.float32)
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        at, filled = (kv_head * capacity + position[:, None]) * DIM + col, position < end
        keys = tl.load(k_cache + at, mask=filled[:, None], other=0.0)
        values = tl.load(v_cache + at, mask=filled[:, None], other=0.0)
        scores = tl.where(filled[None, :], tl.dot(queries, keys.T) * scale, -float("inf"))
        grown = tl.maximum(largest, tl.max(scores, axis=1))
        weights, shrink = tl.exp2(scores - grown[:, None]), tl.exp2(largest - grown)
        total, largest = total * shrink + tl.sum(weights, axis=1), grown
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
    slot = head * tl.num_programs(1) + part
    tl.store(means + slot[:, None] * DIM + col, mixed / total[:, None], mask=(row < GROUP)[:, None])
    tl.store(log_totals + slot, largest + tl.log2(total), mask=row < GROUP)


@triton.jit
def merge_and_append(
    q, k, v, k_cache, v_cache, lengths, means, log_totals, out, scale, capacity, part_length, parts,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    kv_head, part, col = head // GROUP, tl.arange(0, PARTS), tl.arange(0, DIM)
    length = tl.load(lengths + kv_head // KV_HEADS)
    key, value = tl.load(k + kv_head * DIM + col), tl.load(v + kv_head * DIM + col)
    score = tl.sum(tl.load(q + head * DIM + col).to(tl.float32) * key.to(tl.float32), axis=0) * scale
    slot, filled = head * parts + part, part * part_length < length
    logs = tl.load(log_totals + slot, mask=filled, other=-float("inf"))
    part_means = tl.load(means + slot[:, None] * DIM + col[None, :], mask=filled[:, None], other=0.0)
    largest = tl.maximum(tl.max(logs, axis=0), score)
    weights, new_weight = tl.exp2(logs - largest), tl.exp2(score - largest)
    mixed = tl.sum(part_means * weights[:, None], axis=0) + new_weight * value.to(tl.float32)
    tl.store(out + head * DIM + col, mixed / (tl.sum(weights, axis=0) + new_weight))
    if head % GROUP == 0:
        at = (kv_head * capacity + length) * DIM + col
        tl.store(k_cache + at, key)
        tl.store(v_cache + at, value)


class ModelNew(nn.Module):
    def forward(self, q, k, v, k_cache, v_cache, lengths):
        assert k_cache.is_contiguous() and v_cache.is_contiguous(), "a copy would not get the new token"
        q, k, v, lengths = (each.contiguous() for each in (q, k, v, lengths))
        (batch, kv_heads, capacity, dim), heads = k_cache.shape, q.shape[1]
        wanted_parts = min(triton.cdiv(PROGRAMS, batch * kv_heads), MOST_PARTS)
        part_length = max(triton.cdiv(capacity, wanted_parts * KEYS) * KEYS, SHORTEST_PART)
        parts, group = triton.cdiv(capacity, part_length), heads // kv_heads
        means = q.new_empty(batch, heads, parts, dim, dtype=torch.float32)
        log_totals = q.new_empty(batch, heads, parts, dtype=torch.float32)
        out = torch.empty_like(q)
        scale = math.log2(math.e) / math.sqrt(dim)
        rows = max(triton.next_power_of_2(group), 16)  # the fewest that a tensor core takes
        attend_to_part[batch * kv_heads, parts](
            q, k_cache, v_cache, lengths, means, log_totals, scale, capacity, part_length,
            kv_heads, group, dim, rows, KEYS, num_warps=WARPS, num_stages=STAGES,
        )  # fmt: skip
        merge_and_append[(batch * heads,)](
            q, k, v, k_cache, v_cache, lengths, means, log_totals, out, scale, capacity, part_length, parts,
            kv_heads, group, dim, triton.next_power_of_2(parts),
        )  # fmt: skip
        return out
