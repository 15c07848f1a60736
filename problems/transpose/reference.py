"""A matrix, transposed in memory."""

import torch
from torch import nn

rows = 37
cols = 203


class Model(nn.Module):
    def forward(self, x):
        return x.t().contiguous()


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
