"""The matrix as one flat array, a block of elements a program.

Memory bounds the problem. A row of 44 would fill a block of 64 badly, so blocks ignore where rows end
and every lane works out its own column. The width is a compile-time constant, which turns that
division into a multiplication.
"""

import torch
import triton
import triton.language as tl
from torch import nn

# fmt: off
MASK = [1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1, 0,
        1, 0, 1, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 0, 1]
# fmt: on

BLOCK = 1024


@triton.jit
def broadcast(x, mask, out, count, COLS: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    inside = start + lanes < count
    own = tl.load(x + start + lanes, mask=inside)
    col = ((start % COLS).to(tl.int32) + lanes) % COLS
    chosen = tl.where(tl.load(mask + col), tl.load(x + col), own)
    tl.store(out + start + lanes, chosen, mask=inside)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor(MASK, dtype=torch.bool), persistent=False)

    def forward(self, x):
        x = x.contiguous()
        _, cols = x.shape
        if cols != self.mask.numel():
            raise ValueError("x must have a column for each mask entry")
        out = torch.empty_like(x)
        count = x.numel()
        broadcast[(triton.cdiv(count, BLOCK),)](x, self.mask, out, count, COLS=cols, BLOCK=BLOCK)
        return out
