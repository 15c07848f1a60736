"""Each token's best experts, in order, with a softmax over their logits."""

import torch
from torch import nn

tokens = 5
experts = 61
k = 4


class Model(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, logits):
        best, chosen = logits.topk(self.k, dim=1)
        return best.softmax(dim=1), chosen


def get_inputs():
    return [torch.randn(tokens, experts)]


def get_init_inputs():
    return [k]
