"""A program a tile as wide as one of the weight's blocks.

The tensor cores bound it, and they multiply the FP8 codes as they are, where PyTorch first writes both
operands out in a wider type. The scales change every 128 terms of the sum, so each block's product is
scaled and added in float32. Large tiles read less from L2, and small ones spread a small product more
evenly. Tiles go down a band of rows before they go across, which keeps both operands in L2. The tensor
memory accelerator loads the blocks, and gives zeros past the edges.
"""

import torch
import triton
import triton.language as tl
from torch import nn
from triton.tools.tensor_descriptor import TensorDescriptor

# A tile's rows, the stages, and the tiles down a band. With a warp for every 16 rows, the product and the
# sums fit the registers.
LARGE_TILE = (128, 4, 8)
SMALL_TILE = (64, 3, 16)


@triton.jit
def corner(m, n, ROWS: tl.constexpr, COLS: tl.constexpr, BAND: tl.constexpr):
    tile, per_band = tl.program_id(0), BAND * tl.cdiv(n, COLS)
    top = tile // per_band * BAND
    height = min(tl.cdiv(m, ROWS) - top, BAND)
    return (top + tile % per_band % height) * ROWS, tile % per_band // height * COLS


@triton.jit
def scaled_tiles(
    x, x_scales, weight, weight_scales, out, m,
    N: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    top, left = corner(m, N, ROWS, BLOCK, BAND)
    row, col = top + tl.arange(0, ROWS), left + tl.arange(0, BLOCK)
    x_scales += tl.minimum(row, m - 1) * STEPS  # rows past the end are not stored, so any scale will do
    weight_scales += left // BLOCK * STEPS
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    scales = tl.load(x_scales) * tl.load(weight_scales)
    for step in range(STEPS):
        # Triton fetches only the codes ahead, so the scales are asked for a step early.
        ahead = min(step + 1, STEPS - 1)
        row_scales, block_scale = tl.load(x_scales + ahead), tl.load(weight_scales + ahead)
        product = tl.dot(x.load([top, step * BLOCK]), weight.load([left, step * BLOCK]).T)
        sums += product * scales[:, None]
        scales = row_scales * block_scale
    inside = (row < m)[:, None] & (col < N)[None, :]
    tl.store(out + row[:, None].to(tl.int64) * N + col[None, :], sums, mask=inside)


class ModelNew(nn.Module):
    def forward(self, x, x_scales, weight, weight_scales):
        m, n, steps = len(x), len(weight), x_scales.shape[1]
        block = x.shape[1] // steps
        out = x.new_empty(m, n, dtype=torch.bfloat16)
        processors = torch.cuda.get_device_properties().multi_processor_count
        rows, stages, band = LARGE_TILE if m * n > processors * 2**16 else SMALL_TILE
        describe = TensorDescriptor.from_tensor
        scaled_tiles[(triton.cdiv(m, rows) * triton.cdiv(n, block),)](
            describe(x.contiguous(), [rows, block]), x_scales.contiguous(),
            describe(weight.contiguous(), [block, block]), weight_scales.contiguous(),
            out, m, n, steps, block, rows, band, num_warps=rows // 16, num_stages=stages,
        )  # fmt: skip
        return out
