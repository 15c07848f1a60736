"""Rotary position embedding of queries and keys, each head split into halves."""

import torch
from torch import nn

tokens = 3
query_heads = 6
key_heads = 3
dim = 40


class Model(nn.Module):
    def forward(self, q, k, cos, sin):
        cos, sin = cos[:, None], sin[:, None]
        return rotate(q, cos, sin), rotate(k, cos, sin)


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def get_inputs():
    positions = torch.randint(131072, (tokens, 1))
    angles = positions * 500000 ** -(torch.arange(0, dim, 2, device=positions.device) / dim)
    q, k = torch.randn(tokens, query_heads, dim), torch.randn(tokens, key_heads, dim)
    return [q, k, angles.cos(), angles.sin()]


def get_init_inputs():
    return []
