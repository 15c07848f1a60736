"""Softmax as five PyTorch operations: what a fused kernel saves.

Each operation is a kernel of its own, so the matrix is read five times and written three times,
where a fused kernel reads and writes it once.
"""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        largest = x.amax(dim=1, keepdim=True)
        shifted = x - largest
        weights = shifted.exp()
        total = weights.sum(dim=1, keepdim=True)
        return weights / total
