"""Equal shares of the caches, and a second kernel that merges the parts of each head.

Reading the cache bounds it. The query heads that share it are the rows of one product, so it is read
once, and only as far as the sequence goes, where PyTorch reads it all and masks the rest. The filled
blocks of all heads are numbered in one line, and each program takes an equal stretch of that, whatever
the sequences' lengths. The merge adds the new token and appends it, so no program reads what another
writes. From Hopper on, it starts before the parts are done, and waits for them.

Every program reads all the lengths, which suits batches of up to a few thousand. A head's size must be a
power of two, from 16 on, and the caches must be contiguous.
"""

import math

import torch
import triton
import triton.language as tl
from torch import nn
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

KEYS = 64  # in a block
WARPS = 4
STAGES = 3
PROGRAMS_PER_SM = 3
PARTS_AT_ONCE = 8  # in the merge


@triton.jit
def count_blocks(lengths, programs, batch, LANES: tl.constexpr, KV_HEADS: tl.constexpr, KEYS: tl.constexpr):
    """For each sequence, its length and the blocks of all its heads, and then a program's share."""
    sequence = tl.arange(0, LANES)
    length = tl.load(lengths + sequence, mask=sequence < batch, other=0).to(tl.int32)
    blocks = tl.cdiv(length, KEYS) * KV_HEADS
    return length, blocks, tl.maximum(tl.cdiv(tl.sum(blocks, axis=0), programs), 1)


@triton.jit
def attend_to_share(
    q, k_cache, v_cache, lengths, means, log_totals, scale, capacity, batch,
    LANES: tl.constexpr, KV_HEADS: tl.constexpr, KEYS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_launch_dependents()
    each_length, blocks, share = count_blocks(lengths, tl.num_programs(0), batch, LANES, KV_HEADS, KEYS)
    ends = tl.cumsum(blocks, axis=0)
    block = tl.program_id(0) * share
    last = tl.minimum(block + share, tl.max(ends, axis=0))
    row, col = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    while block < last:
        sequence = tl.sum((ends <= block).to(tl.int32), axis=0)
        length = tl.sum(tl.where(tl.arange(0, LANES) == sequence, each_length, 0), axis=0)
        place, in_head = block - tl.sum(tl.where(ends <= block, blocks, 0), axis=0), tl.cdiv(length, KEYS)
        kv_head, start = (sequence * KV_HEADS + place // in_head).to(tl.int64), place % in_head * KEYS
        end = tl.minimum(start + (last - block) * KEYS, length)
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
        slot = (tl.program_id(0) + kv_head) * GROUP + row  # along the line both grow, so no two parts meet
        tl.store(means + slot[:, None] * DIM + col, mixed / total[:, None], mask=(row < GROUP)[:, None])
        tl.store(log_totals + slot, largest + tl.log2(total), mask=row < GROUP)
        block += tl.cdiv(end - start, KEYS)


@triton.jit
def merge_and_append(
    q, k, v, k_cache, v_cache, lengths, means, log_totals, out, scale, capacity, programs, batch,
    LANES: tl.constexpr, KV_HEADS: tl.constexpr, KEYS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    head, col = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    kv_head = head // GROUP
    _, blocks, share = count_blocks(lengths, programs, batch, LANES, KV_HEADS, KEYS)
    length = tl.load(lengths + kv_head // KV_HEADS).to(tl.int32)
    in_head = tl.cdiv(length, KEYS)
    before = tl.sum(tl.where(tl.arange(0, LANES) < kv_head // KV_HEADS, blocks, 0), axis=0)
    block = before + (kv_head % KV_HEADS).to(tl.int32) * in_head
    end = tl.where(length > 0, tl.cdiv(block + in_head, share), 0)
    key, value = tl.load(k + kv_head * DIM + col), tl.load(v + kv_head * DIM + col)
    largest = tl.sum(tl.load(q + head * DIM + col).to(tl.float32) * key.to(tl.float32), axis=0) * scale
    mixed, total = value.to(tl.float32), 1.0
    if EARLY:
        gdc_wait()
    for first in range(block // share, end, PARTS):
        program = first + tl.arange(0, PARTS)
        slot, filled = head + program * GROUP, program < end
        logs = tl.load(log_totals + slot, mask=filled, other=-float("inf"))
        part_means = tl.load(means + slot[:, None] * DIM + col[None, :], mask=filled[:, None], other=0.0)
        grown = tl.maximum(largest, tl.max(logs, axis=0))
        weights, shrink = tl.exp2(logs - grown), tl.exp2(largest - grown)
        total, largest = total * shrink + tl.sum(weights, axis=0), grown
        mixed = mixed * shrink + tl.sum(part_means * weights[:, None], axis=0)
    tl.store(out + head * DIM + col, mixed / total)
    if head % GROUP == 0:
        at = (kv_head * capacity + length) * DIM + col
        tl.store(k_cache + at, key)
        tl.store(v_cache + at, value)


class ModelNew(nn.Module):
    def forward(self, q, k, v, k_cache, v_cache, lengths):
        assert k_cache.is_contiguous() and v_cache.is_contiguous(), "a copy would not get the new token"
        q, k, v, lengths = (each.contiguous() for each in (q, k, v, lengths))
        (batch, kv_heads, capacity, dim), heads = k_cache.shape, q.shape[1]
        gpu, group = torch.cuda.get_device_properties(), heads // kv_heads
        most_blocks = batch * kv_heads * triton.cdiv(capacity, KEYS)
        programs, early = min(PROGRAMS_PER_SM * gpu.multi_processor_count, most_blocks), gpu.major >= 9
        means = q.new_empty(programs + batch * kv_heads, group, dim, dtype=torch.float32)
        log_totals, out = means.new_empty(means.shape[:2]), torch.empty_like(q)
        scale = math.log2(math.e) / math.sqrt(dim)
        sizes = batch, triton.next_power_of_2(batch), kv_heads, KEYS, group, dim
        rows = max(triton.next_power_of_2(group), 16)  # the fewest that a tensor core takes
        attend_to_share[(programs,)](
            q, k_cache, v_cache, lengths, means, log_totals, scale, capacity, *sizes, rows, early,
            num_warps=WARPS, num_stages=STAGES,
        )  # fmt: skip
        merge_and_append[(batch * heads,)](
            q, k, v, k_cache, v_cache, lengths, means, log_totals, out, scale, capacity, programs,
            *sizes, PARTS_AT_ONCE, early, num_warps=1, launch_pdl=early,
        )  # fmt: skip
        return out
