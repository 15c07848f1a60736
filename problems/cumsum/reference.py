"""The running sum along each row."""

import torch
from torch import nn

rows = 3
cols = 203


class Model(nn.Module):
    def forward(self, x):
        return x.cumsum(dim=1)


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
