"""A numerically stable softmax over each row."""

import torch
from torch import nn

rows = 1823
cols = 781


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=1)


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
