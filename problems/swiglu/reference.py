"""The gate of a feed-forward block, SiLU of each row's first half times its second."""

import torch
from torch import nn
from torch.nn import functional

rows = 3
cols = 171


class Model(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, dim=1)
        return functional.silu(gate) * up


def get_inputs():
    return [torch.randn(rows, 2 * cols)]


def get_init_inputs():
    return []
