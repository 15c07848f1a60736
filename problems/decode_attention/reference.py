"""One step of decoding: each sequence appends its new key and value to a cache, and attends to all it has.

`lengths` counts the tokens that each sequence has in the cache before the step. Several query heads
share each head of keys and values.
"""

import torch
from torch import nn
from torch.nn import functional

batch = 3
heads = 4
kv_heads = 2
capacity = 139
dim = 64


class Model(nn.Module):
    def forward(self, q, k, v, k_cache, v_cache, lengths):
        _, kv_heads, capacity, _ = k_cache.shape
        sequence = torch.arange(len(q), device=q.device)
        k_cache[sequence, :, lengths] = k
        v_cache[sequence, :, lengths] = v
        visible = torch.arange(capacity, device=q.device) <= lengths[:, None, None, None]
        # With a group's heads as the rows of one query, a fused kernel reads the cache once for them all.
        grouped = q.unflatten(1, (kv_heads, -1))
        return functional.scaled_dot_product_attention(grouped, k_cache, v_cache, visible).flatten(1, 2)


def draw_lengths():
    """Spread evenly from an empty cache to a full one, so that every draw is about as much work."""
    lengths = torch.rand(batch)
    lengths = ((lengths + torch.arange(batch, device=lengths.device)) * (capacity / batch)).long()
    lengths[0], lengths[-1] = 0, capacity - 1
    return lengths[torch.randperm(batch)]


def get_inputs():
    new = [torch.randn(batch, count, dim) for count in (heads, kv_heads, kv_heads)]
    caches = [torch.randn(batch, kv_heads, capacity, dim) for _ in range(2)]
    return [*new, *caches, draw_lengths()]


def get_init_inputs():
    return []
