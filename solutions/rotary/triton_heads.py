"""A program a token, for its queries and its keys.

Memory bounds it: each head is read and written once, where PyTorch makes seven passes over halves of
each tensor. A token's cosines and sines are loaded once for all its heads, and every load is issued
before the first store.
"""

import torch
import triton
import triton.language as tl
from torch import nn

WARPS = 4


@triton.jit
def first_halves(token, lane, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.arange(0, BLOCK)[:, None]
    return (token * HEADS + head) * (2 * HALF) + lane, (head < HEADS) & (lane < HALF)


@triton.jit
def store_rotated(out, inside, first, second, cos, sin, HALF: tl.constexpr):
    first, second = first.to(tl.float32), second.to(tl.float32)
    tl.store(out, first * cos - second * sin, mask=inside)
    tl.store(out + HALF, second * cos + first * sin, mask=inside)


@triton.jit
def rotate(
    q, k, cosines, sines, q_out, k_out,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr,
    Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, LANES)[None, :]
    q_at, q_inside = first_halves(token, lane, Q_HEADS, HALF, Q_BLOCK)
    k_at, k_inside = first_halves(token, lane, K_HEADS, HALF, K_BLOCK)
    q_first, q_second = tl.load(q + q_at, mask=q_inside), tl.load(q + q_at + HALF, mask=q_inside)
    k_first, k_second = tl.load(k + k_at, mask=k_inside), tl.load(k + k_at + HALF, mask=k_inside)
    cos = tl.load(cosines + token * HALF + lane, mask=lane < HALF).to(tl.float32)
    sin = tl.load(sines + token * HALF + lane, mask=lane < HALF).to(tl.float32)
    store_rotated(q_out + q_at, q_inside, q_first, q_second, cos, sin, HALF)
    store_rotated(k_out + k_at, k_inside, k_first, k_second, cos, sin, HALF)


class ModelNew(nn.Module):
    def forward(self, q, k, cos, sin):
        q, k, cos, sin = (each.contiguous() for each in (q, k, cos, sin))
        q_out, k_out = torch.empty_like(q), torch.empty_like(k)
        sizes = q.shape[1], k.shape[1], q.shape[2] // 2
        blocks = map(triton.next_power_of_2, sizes)
        rotate[(q.shape[0],)](q, k, cos, sin, q_out, k_out, *sizes, *blocks, num_warps=WARPS)
        return q_out, k_out
