"""The sum of each row."""

import torch
from torch import nn

rows = 64
cols = 300


class Model(nn.Module):
    def forward(self, x):
        return x.sum(dim=1)


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
