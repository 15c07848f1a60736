"""A program a row, with the sum kept in registers.

Memory bounds it: two rows in and two out. PyTorch writes the sum and reads it back to normalise it,
which is a fifth pass. Here it stays in registers from the addition to both stores.
"""

import torch
import triton
import triton.language as tl
from torch import nn

PER_WARP = 512


@triton.jit
def add_and_normalise(x, residual, weight, normed, hidden, eps, COLS: tl.constexpr, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    inside = col < COLS
    at = tl.program_id(0).to(tl.int64) * COLS + col
    gain = tl.load(weight + col, mask=inside).to(tl.float32)
    total = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    total += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(hidden + at, total, mask=inside)
    scale = tl.rsqrt(tl.sum(total * total, axis=0) / COLS + eps)
    tl.store(normed + at, total * scale * gain, mask=inside)


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.norm = nn.RMSNorm(cols, eps=1e-6)

    def forward(self, x, residual):
        x, residual = x.contiguous(), residual.contiguous()
        rows, cols = x.shape
        normed, hidden = torch.empty_like(x), torch.empty_like(x)
        block = triton.next_power_of_2(cols)
        warps = min(max(block // PER_WARP, 4), 32)
        add_and_normalise[(rows,)](
            x, residual, self.norm.weight, normed, hidden, self.norm.eps, cols, block, num_warps=warps
        )
        return normed, hidden
