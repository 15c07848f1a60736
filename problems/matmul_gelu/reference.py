"""A linear layer with a bias, then GELU in its tanh form."""

import torch
from torch import nn
from torch.nn import functional

m = 7
n = 100
k = 75


class Model(nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.linear = nn.Linear(k, n)

    def forward(self, x):
        return functional.gelu(self.linear(x), approximate="tanh")


def get_inputs():
    return [torch.randn(m, k)]


def get_init_inputs():
    return [k, n]
