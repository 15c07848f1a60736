"""A causal depthwise convolution of width 4, then SiLU, as in a state-space block."""

import torch
from torch import nn
from torch.nn import functional

batch = 2
channels = 5
length = 37


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, kernel_size=4, padding=3, groups=channels)

    def forward(self, x):
        return functional.silu(self.conv(x)[..., : x.shape[-1]])


def get_inputs():
    return [torch.randn(batch, channels, length)]


def get_init_inputs():
    return [channels]
