"""A program a row, with a masked load.

Reading x once bounds the sum. A program asks for its whole row in one load, which keeps many bytes in
flight, and the mask fills the lanes past the row's end with zeros. A longer row is split among programs,
since a few rows would leave most of the GPU idle, and the sums of its parts are summed in turn.
"""

import torch
import triton
import triton.language as tl
from torch import nn

MAX_BLOCK = 8192


@triton.jit
def sum_parts(x, out, COLS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    col = program % PARTS * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + program // PARTS * COLS + col, mask=col < COLS, other=0.0)
    tl.store(out + program, tl.sum(values.to(tl.float32), axis=0))


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        block = min(triton.next_power_of_2(max(cols, 1)), MAX_BLOCK)
        parts = max(triton.cdiv(cols, block), 1)
        out = x.new_empty(rows, parts, dtype=x.dtype if parts == 1 else torch.float32)
        sum_parts[(rows * parts,)](x, out, cols, parts, block, num_warps=min(max(block // 256, 1), 16))
        return out.view(rows) if parts == 1 else self.forward(out).to(x.dtype)
