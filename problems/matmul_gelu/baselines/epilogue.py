"""One cuBLASLt kernel, with the bias and GELU in its epilogue."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.linear = nn.Linear(k, n)

    def forward(self, x):
        return torch._addmm_activation(self.linear.bias, x, self.linear.weight.t(), use_gelu=True)
