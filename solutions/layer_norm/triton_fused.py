"""One pass forward and one backward.

Memory bounds both. PyTorch's backward reads x and the gradient twice: for the input's gradient, and for
those of the weights. Here a program a multiprocessor walks through the rows and does both at once. It
keeps the weights' gradients in registers, and loads the next rows while it reduces this one. It starts at
the last row, which the kernel before is likely to have left in L2. A small third kernel adds up what the
programs found. From Hopper on, each of those two is launched before the one that it waits for has ended.
"""

import torch
import triton
import triton.language as tl
from torch import nn
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

FORWARD_PER_WARP = 1024
BACKWARD_PER_WARP = 512
PROGRAMS_PER_SM = 1
STAGES = 5
SUM_COLS = 32


@triton.jit
def normalise(x, weight, bias, y, statistics, eps, COLS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    col = tl.arange(0, BLOCK)
    inside = col < COLS
    values = tl.load(x + row * COLS + col, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(values, axis=0) / COLS
    centred = tl.where(inside, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, axis=0) / COLS + eps)
    gain, shift = tl.load(weight + col, mask=inside), tl.load(bias + col, mask=inside)
    tl.store(y + row * COLS + col, centred * scale * gain.to(tl.float32) + shift.to(tl.float32), mask=inside)
    tl.store(statistics + 2 * row, mean)
    tl.store(statistics + 2 * row + 1, scale)


@triton.jit
def add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def gradients(
    x, dy, weight, statistics, dx, parts, rows,
    COLS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    program = tl.program_id(0)
    col = tl.arange(0, BLOCK)
    inside = col < COLS
    gain = tl.load(weight + col, mask=inside, other=0.0).to(tl.float32)
    dweight, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for step in tl.range(program, rows, tl.num_programs(0), num_stages=STAGES):
        row = rows - 1 - step
        at = tl.cast(row, tl.int64) * COLS + col
        values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
        upstream = tl.load(dy + at, mask=inside, other=0.0).to(tl.float32)
        mean, scale = tl.load(statistics + 2 * row), tl.load(statistics + 2 * row + 1)
        normed = (values - mean) * scale
        dweight += upstream * normed
        dbias += upstream
        upstream *= gain
        along, level = tl.reduce((upstream * normed, upstream), 0, add_pairs)
        tl.store(dx + at, (upstream - normed * (along / COLS) - level / COLS) * scale, mask=inside)
    tl.store(parts + 2 * program * COLS + col, dweight, mask=inside)
    tl.store(parts + (2 * program + 1) * COLS + col, dbias, mask=inside)


@triton.jit
def add_parts(
    parts, out, count, COLS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    if EARLY:
        gdc_wait()
    part = tl.arange(0, PARTS)[:, None]
    col = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(parts + part * COLS + col[None, :], mask=(part < count) & (col < COLS)[None, :], other=0.0)
    tl.store(out + col, tl.sum(tile, axis=0), mask=col < COLS)


def warps_for(block, per_warp):
    return min(max(block // per_warp, 1), 32)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        rows, cols = x.shape
        y, statistics = torch.empty_like(x), x.new_empty(rows, 2, dtype=torch.float32)
        block = triton.next_power_of_2(cols)
        warps = warps_for(block, FORWARD_PER_WARP)
        normalise[(rows,)](x, weight, bias, y, statistics, eps, cols, block, num_warps=warps)
        ctx.save_for_backward(x, weight, statistics)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, statistics = ctx.saved_tensors
        rows, cols = x.shape
        gpu = torch.cuda.get_device_properties()
        programs, early = min(rows, PROGRAMS_PER_SM * gpu.multi_processor_count), gpu.major >= 9
        dx, parts = torch.empty_like(x), x.new_empty(programs, 2, cols, dtype=torch.float32)
        block = triton.next_power_of_2(cols)
        warps = warps_for(block, BACKWARD_PER_WARP)
        # Each stage past the first holds a row of x and of dy in shared memory. From Ampere on, 96 KiB fit.
        stages = min(STAGES, 1 + 96 * 1024 // (2 * block * x.element_size()))
        gradients[(programs,)](
            x, dy.contiguous(), weight, statistics, dx, parts, rows, cols, block, stages, early,
            num_warps=warps, launch_pdl=early,
        )  # fmt: skip
        both = weight.new_empty(2, cols)
        add_parts[(triton.cdiv(2 * cols, SUM_COLS),)](
            parts, both, programs, 2 * cols, triton.next_power_of_2(programs), SUM_COLS, early,
            num_warps=8, launch_pdl=early,
        )  # fmt: skip
        return dx, both[0], both[1], None


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.norm = nn.LayerNorm(cols)

    def forward(self, x):
        return LayerNorm.apply(x.contiguous(), self.norm.weight, self.norm.bias, self.norm.eps)
