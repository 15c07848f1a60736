"""Adds a residual, and returns the sum both RMS-normalised and as it is."""

import torch
from torch import nn

rows = 3
cols = 203


class Model(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.norm = nn.RMSNorm(cols, eps=1e-6)

    def forward(self, x, residual):
        hidden = x + residual
        return self.norm(hidden), hidden


def get_inputs():
    return [torch.randn(rows, cols), torch.randn(rows, cols)]


def get_init_inputs():
    return [cols]
