"""A matrix product in FP8, with a scale for each 1x128 block of x and each 128x128 block of the weight."""

import math

import torch
from torch import nn
from torch.nn import functional

m = 37
n = 200
k = 256  # a whole number of blocks

BLOCK = 128


class Model(nn.Module):
    def forward(self, x, x_scales, weight, weight_scales):
        row_scales = weight_scales.repeat_interleave(BLOCK, dim=0)[: len(weight)]
        # Unlike a cast, autocast leaves float64 alone, so the judge can still work out the exact product.
        with torch.autocast(x.device.type, torch.bfloat16):
            return functional.linear(dequantise(x, x_scales), dequantise(weight, row_scales))


def dequantise(codes, scales):
    blocks = codes.to(torch.bfloat16).unflatten(1, (-1, BLOCK))
    return (blocks * scales[:, :, None]).flatten(1)


def draw_codes(rows):
    return (torch.randn(rows, k) * 128).clamp(-448, 448).to(torch.float8_e4m3fn)


def draw_scales(rows):
    """They differ widely, so that a neighbour's scale gives a wrong answer."""
    return (torch.rand(rows, k // BLOCK) + 0.5) / 128


def get_inputs():
    return [draw_codes(m), draw_scales(m), draw_codes(n), draw_scales(math.ceil(n / BLOCK))]


def get_init_inputs():
    return []
