"""Puts a mismatch into words: how many elements, the worst one, and where they lie."""

import math

import numpy as np
import torch

from harness.judge.closeness import count, worst_element
from harness.judge.tolerance import Bounds


def describe_mismatch(
    actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, bounds: Bounds
) -> str:
    total, flat = count(wrong), worst_element(actual, expected, wrong)
    index = [int(at) for at in np.unravel_index(flat, expected.shape)] if expected.dim() else []
    got, wanted = (tensor[tuple(index)].item() for tensor in (actual, expected))
    values = f"{got:.7g}, expected {wanted:.7g}" if isinstance(got, float) else f"{got}, expected {wanted}"
    if expected.is_floating_point():
        values += f" (atol {bounds.atol:.2g}, rtol {bounds.rtol:.2g})"
    if wrong.numel() == 1:
        return f"is {values}"
    return (
        f"has {total} of {wrong.numel()} elements wrong: {locate(wrong)}; the worst, at {index}, is {values}"
    )


def locate(wrong: torch.Tensor) -> str:
    """For example "columns 256 to 299 of every row"."""
    total = count(wrong)
    if total == wrong.numel():
        return "everywhere"
    axes = range(wrong.dim())
    hit = [
        wrong.any(dim=[other for other in axes if other != axis]) if wrong.dim() > 1 else wrong
        for axis in axes
    ]
    filled = total == math.prod(count(mask) for mask in hit)
    if wrong.dim() == 1:
        return _span(hit[0], "element")
    if wrong.dim() == 2:
        if not filled and all(mask.all() for mask in hit):
            return "scattered over all rows and columns"
        place = f"{_span(hit[1], 'column')} of {_span(hit[0], 'row')}"
    else:
        parts = [
            f"{_span(mask, 'position')} of axis {axis}" for axis, mask in enumerate(hit) if not mask.all()
        ]
        if not parts:
            return "scattered along every axis"
        place = ", ".join(parts)
    return place if filled else f"scattered within {place}"


def _span(hit: torch.Tensor, noun: str) -> str:
    total = count(hit)
    if total == hit.numel():
        return f"every {noun}"
    as_bytes = hit.view(torch.uint8)
    first, last = int(as_bytes.argmax()), hit.numel() - 1 - int(as_bytes.flip(0).argmax())
    if total == 1:
        return f"{noun} {first}"
    if last - first + 1 == total:
        return f"{noun}s {first} to {last}"
    step, rest = divmod(last - first, total - 1)
    if not rest and hit[first : last + 1 : step].all():
        return f"{noun}s {first} to {last} in steps of {step}"
    return f"{total} {noun}s between {first} and {last}"
