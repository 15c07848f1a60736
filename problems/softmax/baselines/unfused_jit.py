"""The five operations of unfused.py under torch.jit.script, which may fuse the elementwise ones."""

import torch
from torch import nn


@torch.jit.script
def softmax(x: torch.Tensor) -> torch.Tensor:
    largest = x.amax(dim=1, keepdim=True)
    weights = (x - largest).exp()
    return weights / weights.sum(dim=1, keepdim=True)


class ModelNew(nn.Module):
    def forward(self, x):
        return softmax(x)
