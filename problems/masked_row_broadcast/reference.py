"""Masked columns take row 0's value, and the rest keep their own."""

import torch
from torch import nn

rows = 18
cols = 44

# fmt: off
MASK = [1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1, 0,
        1, 0, 1, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 0, 1]
# fmt: on


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor(MASK, dtype=torch.bool), persistent=False)

    def forward(self, x):
        return torch.where(self.mask, x[:1], x)


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
