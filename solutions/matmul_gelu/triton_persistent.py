"""A program a multiprocessor, fed by the tensor memory accelerator.

The tensor cores bound it. Each program walks over output tiles, and the loop is flattened so that the
next tile's loads run during this one's epilogue. Tiles go down a band of rows before they go across,
which keeps both operands in L2. The bias and GELU are applied in registers, where cuBLAS writes the
product out and PyTorch reads it back. Small or unaligned shapes take a plain tiled kernel.
"""

import torch
import triton
import triton.language as tl
from torch import nn
from triton.tools.tensor_descriptor import TensorDescriptor

# Rows, columns and depth of a tile, then warps and stages.
LARGE_TILE = (128, 256, 64, 8, 4)
MEDIUM_TILE = (128, 128, 64, 4, 4)
BAND = 16


@triton.jit
def add_bias_and_gelu(product, bias, first, n):
    col = first + tl.arange(0, product.shape[1])
    x = product + tl.load(bias + col, mask=col < n, other=0.0).to(tl.float32)[None, :]
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    return 0.5 * x * (1.0 + tanh)


@triton.jit
def corner(tile, m, n, BM: tl.constexpr, BN: tl.constexpr, BAND: tl.constexpr):
    per_band = BAND * tl.cdiv(n, BN)
    top = tile // per_band * BAND
    height = min(tl.cdiv(m, BM) - top, BAND)
    return (top + tile % per_band % height) * BM, tile % per_band // height * BN


@triton.jit
def persistent_tiles(
    x, weight, bias, out, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BAND: tl.constexpr
):
    programs = tl.num_programs(0)
    # The epilogue counts tiles by itself, or the pipeline would have to carry the corner along.
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, BM) * tl.cdiv(n, BN), programs, flatten=True):
        row, col = corner(tile, m, n, BM, BN, BAND)
        product = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(k, BK)):
            product = tl.dot(x.load([row, step * BK]), weight.load([col, step * BK]).T, product)
        finished += programs
        row, col = corner(finished, m, n, BM, BN, BAND)
        # Storing halves leaves shared memory for one more stage.
        left, right = product.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        out.store([row, col], add_bias_and_gelu(left, bias, col, n).to(out.dtype))
        out.store([row, col + BN // 2], add_bias_and_gelu(right, bias, col + BN // 2, n).to(out.dtype))


@triton.jit
def plain_tiles(x, weight, bias, out, m, n, K: tl.constexpr, SIDE: tl.constexpr, BK: tl.constexpr):
    first = tl.program_id(1) * SIDE
    row = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    col = first.to(tl.int64) + tl.arange(0, SIDE)[None, :]
    product = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, K, BK):
        depth = start + tl.arange(0, BK)
        a = tl.load(x + row * K + depth[None, :], mask=(row < m) & (depth < K)[None, :], other=0.0)
        b = tl.load(weight + col * K + depth[:, None], mask=(col < n) & (depth < K)[:, None], other=0.0)
        product = tl.dot(a, b, product)
    tl.store(out + row * n + col, add_bias_and_gelu(product, bias, first, n), mask=(row < m) & (col < n))


class ModelNew(nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.linear = nn.Linear(k, n)

    def forward(self, x):
        x, weight, bias = x.contiguous(), self.linear.weight, self.linear.bias
        (m, k), n = x.shape, weight.shape[0]
        out = x.new_empty(m, n)
        if m < 64 or n % 8 or k % 8 or x.data_ptr() % 16:
            side = 16 if m < 64 else 64
            plain_tiles[triton.cdiv(m, side), triton.cdiv(n, side)](x, weight, bias, out, m, n, k, side, 128)
            return out
        processors = torch.cuda.get_device_properties().multi_processor_count
        bm, bn, bk, warps, stages = LARGE_TILE if m * n > processors * 2**14 else MEDIUM_TILE
        describe = TensorDescriptor.from_tensor
        persistent_tiles[(min(processors, triton.cdiv(m, bm) * triton.cdiv(n, bn)),)](
            describe(x, [bm, bk]), describe(weight, [bn, bk]), bias, describe(out, [bm, bn // 2]),
            m, n, k, bm, bn, bk, BAND, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return out
