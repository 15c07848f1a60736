"""The inputs that a candidate is tried on: the problem's own, then stress trials made from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from harness.core.settings import Settings
from harness.judge.tolerance import BITS
from harness.runtime.trees import map_tensors, tensors_in

SMALL = 0.01
_LARGE = 100.0
_PIECE = 2**26
_PRIME = 7919


@dataclass(frozen=True)
class Trial:
    seed: int
    stress: str | None = None

    @property
    def label(self) -> str:
        return f"{_LABELS[self.stress]}, seed {self.seed}" if self.stress else f"seed {self.seed}"


def own_trials(settings: Settings) -> list[Trial]:
    return [Trial(settings.seed + index) for index in range(settings.trials)]


def stress_trials(settings: Settings) -> list[Trial]:
    first = settings.seed + settings.trials
    return [Trial(first + index, name) for index, name in enumerate(_CHANGES) if settings.stress]


def stressed(inputs: list[Any], name: str, domains: Sequence[Sequence[float] | None]) -> list[Any] | None:
    """The inputs under one stress, or None if it changes none of them."""
    changed: list[torch.Tensor] = []
    free = [tensor for tensor in tensors_in(inputs) if _is_free(tensor)]
    if name == "opposed" and len(free) < 2:
        return None

    def change(tensor: torch.Tensor, domain: Sequence[float] | None) -> torch.Tensor:
        if not any(tensor is each for each in free):
            return tensor
        result = _CHANGES[name](tensor)
        if name == "opposed" and tensor is free[0]:
            result.neg_()
        if result is tensor or (
            domain and not domain[0] <= float(result.min()) <= float(result.max()) <= domain[1]
        ):
            return tensor
        changed.append(result)
        return result

    results = [map_tensors(partial(change, domain=d), each) for each, d in zip(inputs, domains, strict=True)]
    return results if changed else None


def _is_free(tensor: torch.Tensor) -> bool:
    """Whether a candidate can rely on nothing about the values that a stress would undo."""
    if not tensor.is_floating_point() or tensor.element_size() < 2 or holds_labels(tensor):
        return False
    if not tensor.dim() or tensor.shape[-1] < 2:
        return True
    corners = [tensor[(at,) * (tensor.dim() - 1)].float() for at in (0, -1)]
    is_sorted = tensor.shape[-1] >= 8 and all((row[1:] >= row[:-1]).all() for row in corners)
    sums_to_one = all(
        row.min() >= 0 and abs(row.sum() - 1) < 4 * torch.finfo(tensor.dtype).eps + 1e-5 for row in corners
    )
    return not (is_sorted or sums_to_one)


def holds_labels(tensor: torch.Tensor) -> bool:
    """Floats that are all whole or infinite are masks, signs or indices, and have no scale to change."""
    flat = tensor.reshape(-1)
    return all(torch.equal(part, part.round()) for part in (flat[:: flat.numel() // 4096 | 1], flat))


def _signed(tensor: torch.Tensor) -> torch.Tensor:
    """Catches code that is right only for positive values. The sign comes from each value's own low bits,
    so zeros stay zeros and a symmetric matrix stays symmetric."""
    result = tensor.clone(memory_format=torch.contiguous_format)
    for piece in result.view(-1).split(_PIECE):
        flip = (piece.view(BITS[piece.element_size()]) % 251 & 1).bool() & piece.isfinite()
        torch.where(flip, -piece, piece, out=piece)
    return result if tensor.is_contiguous() else torch.empty_like(tensor).copy_(result)


def _uneven(tensor: torch.Tensor) -> torch.Tensor:
    """Catches a statistic taken over part of the values: here no part stands for the whole."""
    if tensor.numel() < 2 or _is_symmetric(tensor):
        return tensor
    result = tensor.clone()
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            ramp = torch.linspace(0.5, 1, size, device=tensor.device)
            ramp[1::2] *= 0.7
            result *= ramp.view(size, *[1] * (tensor.dim() - axis - 1))
    return result


def _negative(tensor: torch.Tensor) -> torch.Tensor:
    """Catches a running maximum that starts at zero: every value lies where exp underflows."""
    return tensor.abs().add_(1.2).mul_(-_LARGE).masked_fill_(tensor == 0, 0)


def _opposed(tensor: torch.Tensor) -> torch.Tensor:
    """With the first input negated, products are all far below zero, as attention's scores then are."""
    return tensor.abs().add_(1.2).mul_(_LARGE**0.5).masked_fill_(tensor == 0, 0)


def _spikes(tensor: torch.Tensor) -> torch.Tensor:
    """Catches an element that is left out of a long sum or maximum, where it would hardly show.

    Rows take turns: the spike is last, first, or somewhere between. Fewer than three rows get all three.
    """
    if not tensor.dim() or _is_symmetric(tensor):
        return tensor
    result = tensor.clone(memory_format=torch.contiguous_format)
    matrix = result.view(-1, tensor.shape[-1])
    rows, columns = matrix.shape
    turn = torch.arange(rows if rows >= 3 else 3 * rows, device=tensor.device)
    column = torch.where(turn % 3 == 2, turn * _PRIME, turn % 3 - 1) % columns
    values = matrix[turn % rows, column]
    matrix[turn % rows, column] = torch.where(values == 0, values, (values.abs() + 1.2) * _LARGE)
    return result if tensor.is_contiguous() else torch.empty_like(tensor).copy_(result)


def _is_symmetric(tensor: torch.Tensor) -> bool:
    """A candidate may rely on that."""
    return tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] and torch.equal(tensor, tensor.mT)


_CHANGES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "signed": _signed,
    "large": lambda tensor: tensor * _LARGE,
    "small": lambda tensor: tensor * SMALL,
    "uneven": _uneven,
    "negative": _negative,
    "spikes": _spikes,
    "opposed": _opposed,
}
_LABELS = {
    "signed": "signed inputs",
    "large": f"large inputs (times {_LARGE:g})",
    "small": f"small inputs (times {SMALL:g})",
    "uneven": "uneven inputs (growing along each axis)",
    "negative": "large negative inputs",
    "spikes": "spikes (one large value in each row)",
    "opposed": "inputs of opposite signs",
    "weights": "changed weights",
    "timed": "timed inputs",
}
