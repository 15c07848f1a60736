"""A program a tile.

Memory bounds it, but only if both the reads and the writes run along rows: element by element, one of
the two touches a new line each time. Triton turns the tile over in shared memory.
"""

import triton
import triton.language as tl
from torch import nn

TILE = (128, 128)
WARPS = 8


@triton.jit
def transpose(x, out, ROWS: tl.constexpr, COLS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    tile, down = tl.program_id(0).to(tl.int64), tl.cdiv(ROWS, HEIGHT)
    row = tile % down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    col = tile // down * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < ROWS) & (col < COLS)
    tl.store(out + col * ROWS + row, tl.load(x + row * COLS + col, mask=inside), mask=inside)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        out = x.new_empty(cols, rows)
        height, width = TILE if rows % 8 == cols % 8 == 0 else (64, 64) if x.numel() > 2**18 else (16, 16)
        tiles = triton.cdiv(rows, height) * triton.cdiv(cols, width)
        transpose[(tiles,)](x, out, rows, cols, height, width, num_warps=WARPS)
        return out
