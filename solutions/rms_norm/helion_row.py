"""The kernel of triton_row.py in Helion, which works out the offsets and masks.

Memory bounds it: two rows in and two out. The body of the loop over tiles becomes one Triton kernel, so
the sum stays in registers from the addition to both stores. The config is fixed, since Helion would
otherwise search for one in the first call; `kernelgauge tune` can vary it.
"""

import helion
import helion.language as hl
import torch
from torch import nn

ROWS = 1
WARPS = 8


# With no loop for the reduction, a program holds its rows whole.
@helion.kernel(config=helion.Config(block_sizes=[ROWS], reduction_loops=[None], num_warps=WARPS))
def add_and_normalise(x, residual, weight, eps):
    normed, hidden = torch.empty_like(x), torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        gain = weight[:].float()
        total = x[rows, :].float() + residual[rows, :].float()
        hidden[rows, :] = total.to(x.dtype)
        scale = torch.rsqrt((total * total).mean(dim=1, keepdim=True) + eps)
        normed[rows, :] = (total * scale * gain[None, :]).to(x.dtype)
    return normed, hidden


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.norm = nn.RMSNorm(cols, eps=1e-6)

    def forward(self, x, residual):
        return add_and_normalise(x, residual, self.norm.weight, self.norm.eps)
