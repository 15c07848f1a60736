"""The sum of a table's rows for each bag of indices. Bags differ in size, and may be empty."""

import torch
from torch import nn

entries = 1000
dim = 37
bags = 19
mean_size = 3


class Model(nn.Module):
    def __init__(self, entries, dim):
        super().__init__()
        self.table = nn.EmbeddingBag(entries, dim, mode="sum")

    def forward(self, indices, offsets):
        return self.table(indices, offsets)


def get_inputs():
    offsets = torch.randint(mean_size + 1, (bags,))
    offsets += mean_size * torch.arange(bags, device=offsets.device)
    offsets[0] = 0
    return [torch.randint(entries, (bags * mean_size,)), offsets]


def get_init_inputs():
    return [entries, dim]
