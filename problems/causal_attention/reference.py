"""Attention in which each position sees itself and those before it."""

import torch
from torch import nn
from torch.nn import functional

batch = 1
heads = 2
length = 37
dim = 64


class Model(nn.Module):
    def forward(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def get_inputs():
    return [torch.randn(batch, heads, length, dim) for _ in range(3)]


def get_init_inputs():
    return []
