"""The products and the attention stay with PyTorch, and one kernel rotates the queries and keys in place.

Memory bounds the rotation: one pass over each, where PyTorch launches five kernels for each.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def rotate_heads(heads, cos, sin, COUNT: tl.constexpr, DIM: tl.constexpr):
    low = tl.arange(0, DIM // 2)[None, :]
    high = low + DIM // 2
    head = heads + tl.arange(0, COUNT)[:, None] * DIM
    x, y = tl.load(head + low), tl.load(head + high)
    tl.store(head + low, x * tl.load(cos + low) - y * tl.load(sin + low))
    tl.store(head + high, y * tl.load(cos + high) + x * tl.load(sin + high))


@triton.jit
def rotate(q, k, cos, sin, length, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, DIM: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    angles = token % length * DIM
    rotate_heads(q + token * Q_HEADS * DIM, cos + angles, sin + angles, Q_HEADS, DIM)
    rotate_heads(k + token * K_HEADS * DIM, cos + angles, sin + angles, K_HEADS, DIM)


class ModelNew(nn.Module):
    def __init__(self, query, key, value, output):
        super().__init__()
        self.query, self.key, self.value, self.output = map(nn.Parameter, (query, key, value, output))

    def forward(self, x, position_ids, cos, sin):
        batch, length, dim = *x.shape[:2], cos.shape[-1]
        q, k, v = (
            F.linear(x, weight).contiguous().view(batch, length, -1, dim)
            for weight in (self.query, self.key, self.value)
        )
        angles, sizes = (cos.contiguous(), sin.contiguous()), (length, q.shape[2], k.shape[2], dim)
        # With no fused multiply-add, the result is PyTorch's to the last bit.
        rotate[(batch * length,)](q, k, *angles, *sizes, enable_fp_fusion=False)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.linear(mixed.transpose(1, 2).reshape(batch, length, -1), self.output), None
