"""Each token's cross entropy in float32. A target of -100 is padding, and has no loss."""

import torch
from torch import nn
from torch.nn import functional

rows = 9
vocabulary = 1003


class Model(nn.Module):
    def forward(self, logits, targets):
        return functional.cross_entropy(logits.float(), targets, reduction="none")


def get_inputs():
    targets = torch.randint(vocabulary, (rows,))
    targets[7::512] = -100
    return [3 * torch.randn(rows, vocabulary), targets]


def get_init_inputs():
    return []
