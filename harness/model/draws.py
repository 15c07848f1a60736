"""Decides where each tensor of a captured problem gets its values, and writes that as Python.

Whatever never varies under the judge, a solution could take for granted. So as much as possible does.
"""

from enum import Enum
from typing import NamedTuple

import torch

from harness.judge.trials import holds_labels

_STATISTICS = ("running_mean", "running_var")
_SPREAD = 0.1  # for a weight that is still a constant, which a solution could ignore

HELPERS = {
    "shuffled": '''
def shuffled(values):
    """In a new order along the last axis that is longer than 1."""
    axis = max(axis for axis, size in enumerate(values.shape) if size > 1)
    return values.index_select(axis, torch.randperm(values.shape[axis]))''',
    "real_or_shuffled": '''
def real_or_shuffled(mask):
    """The model's own pattern is tried, and others too, since the next call may have another."""
    return mask if random.random() < 0.5 else shuffled(mask)''',
    "strided": '''
def strided(values, strides):
    """With gaps or repeats in memory, as in the model."""
    reach = sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    result = values.new_zeros(reach + 1).as_strided(values.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    result[once] = values[once]
    return result''',
}


class Draw(Enum):
    """The value is the call that gives the tensor, less the arguments of `real`."""

    RANDOM = ""
    SHUFFLED = "shuffled(real({}))"
    MASK = "real_or_shuffled(real({}))"
    FIXED = "real({})"


class Arrangement(NamedTuple):
    """Neither is set for a contiguous tensor."""

    order: tuple[int, ...] = ()  # of its axes in memory, if it has no gaps
    strides: tuple[int, ...] = ()


def input_draw(tensor: torch.Tensor) -> Draw:
    """Activations are random. Masks, indices and positions are the real ones, in changing order."""
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize == 1):
        return Draw.RANDOM
    if tensor.is_floating_point():
        return Draw.MASK if holds_labels(tensor) and can_shuffle(tensor) else Draw.RANDOM
    if not can_shuffle(tensor):
        return Draw.FIXED
    if tensor.dtype is torch.bool or 0 <= int(tensor.min()) <= int(tensor.max()) <= 1:
        return Draw.MASK
    is_offsets = tensor.dim() == 1 and bool((tensor[1:] >= tensor[:-1]).all())
    return Draw.FIXED if is_offsets else Draw.SHUFFLED


def weight_draw(path: str, tensor: torch.Tensor) -> Draw:
    """What is learnt differs between repeats, and is random. Tables and masks are the real ones."""
    is_learnt = isinstance(tensor, torch.nn.Parameter) or path.endswith(_STATISTICS)
    return Draw.RANDOM if is_learnt and tensor.is_floating_point() else Draw.FIXED


def can_shuffle(tensor: torch.Tensor) -> bool:
    """Whether that would change it."""
    rows = tensor.squeeze()
    return tensor.numel() > 1 and bool((rows != rows[..., :1]).any())


def arrangement(tensor: torch.Tensor) -> Arrangement:
    if tensor.is_contiguous():
        return Arrangement()
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return Arrangement(order) if tensor.permute(order).is_contiguous() else Arrangement((), tensor.stride())


def expression(
    key: str, draw: Draw, tensor: torch.Tensor, sizes: list[str], is_weight: bool, cast: bool
) -> str:
    """Python that makes such a tensor. With `cast` it names its dtype, since the case does not."""
    order, strides = arrangement(tensor)
    back = ", ".join(str(order.index(axis)) for axis in range(len(order)))
    if draw is not Draw.RANDOM:
        text = draw.value.format(key) + (f".permute{order}.contiguous().permute({back})" if order else "")
    else:
        shape = ", ".join([sizes[axis] for axis in order] or sizes) or "()"
        noise = f"torch.randn({shape}{f', dtype={tensor.dtype}' if tensor.is_complex() else ''})"
        text = _scaled(noise + (f".permute({back})" if order else ""), tensor, is_weight)
        needs_dtype = cast or not tensor.is_floating_point()
        if needs_dtype and not tensor.is_complex() and tensor.dtype is not torch.float32:
            text = f"({text}).to({tensor.dtype})"
    return f"strided({text}, {strides})" if strides else text


def _scaled(noise: str, tensor: torch.Tensor, is_weight: bool) -> str:
    """With the real mean and spread. A weight that is all positive, as a variance is, stays so."""
    values = tensor.detach().reshape(-1)
    values = values[:: values.numel() // 2**16 | 1]
    values = (values.real if values.is_complex() else values).double()
    values = values[values.isfinite()]
    mean, spread = (float(values.mean()), float(values.std(correction=0))) if len(values) else (0.0, 1.0)
    spread = spread or (_SPREAD * abs(mean) or (_SPREAD if is_weight else 1.0))
    if is_weight and len(values) and values.min() > 0:
        return f"{mean:.2g} * torch.exp({min(spread / mean, 0.5):.2g} * {noise})".removeprefix("1 * ")
    scaled = f"{spread:.2g} * {noise}".removeprefix("1 * ")
    return f"{mean:.2g} + {scaled}" if abs(mean) > spread / 4 else scaled
