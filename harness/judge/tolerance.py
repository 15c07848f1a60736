"""How far a value may be from the expected one. docs/verdicts.md states the rule."""

from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import torch

from harness.core.settings import Dtype, Settings, Tolerance
from harness.runtime.trees import dtype_name

RELATIVE = {"float64": 1e-8, "float32": 1e-4, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 2e-2}
EPSILON = {"tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_CODES = 2  # by which an 8-bit float may be off; codes.py looks for a bias
_SAMPLE = 2**14
_FEW = 32
_PIECE = 2**25
_LEAST_FILL = 9000  # masks fill with -1e4 or less, rounded to their dtype
_NEAR_FILL, _FILLED_SHARE = 0.8, 0.05
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Bounds:
    atol: float
    rtol: float


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Elements from all over a tensor, and its last ones: the same places for tensors of one shape."""
    if tensor.numel() <= _SAMPLE:
        return tensor.reshape(-1).cpu()
    bits = tensor.view(BITS[tensor.element_size()])  # `take` lacks the 8-bit floats and the wide unsigned
    return bits.take(_places(tensor.numel(), tensor.device)).cpu().view(tensor.dtype)


@lru_cache(maxsize=16)
def _places(count: int, device: torch.device) -> torch.Tensor:
    places = torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0))
    places[-64:] = torch.arange(count - 64, count)
    return places.to(device)


def typical_values(tensor: torch.Tensor) -> torch.Tensor:
    """The finite part of a sample, in float64, without the huge value that a mask fills in."""
    values = sample(tensor).double()
    values = values[values.isfinite()]
    if values.numel() > 2 and (peak := values.abs().max()) >= _LEAST_FILL:
        rest = values[values.abs() < peak / 100]
        if rest.numel() and 1 < (values.abs() == peak).sum() == values.numel() - rest.numel():
            return rest
        # A mask may be added to the values, and the others may be large too.
        rest = values[values.abs() < _NEAR_FILL * peak]
        if 0 < rest.numel() < (1 - _FILLED_SHARE) * values.numel() and 0 < rest.abs().median() < peak / 10:
            return rest
    return values


def magnitude(tensor: torch.Tensor) -> float:
    """The median size of the values that are not zero: neither outliers nor sparsity move it."""
    sizes = typical_values(tensor).abs()
    sizes = sizes[sizes > 0]
    if sizes.numel() < _FEW and tensor.numel() > _SAMPLE and tensor.is_floating_point():
        sizes = typical_values(_not_zero(tensor)).abs()
    return float(sizes.median()) if sizes.numel() else 0.0


def _not_zero(tensor: torch.Tensor) -> torch.Tensor:
    """For an output with so few values that a sample may miss them all."""
    pieces = (piece.float() for piece in tensor.reshape(-1).split(_PIECE))
    return torch.cat([piece[(piece != 0) & piece.isfinite()][:_SAMPLE].cpu() for piece in pieces])


def coarseness(dtype: torch.dtype, settings: Settings) -> float:
    """How many times larger a rounding error may be at the allowed `precision` than in `dtype`."""
    return max(1.0, EPSILON.get(settings.precision, 0.0) / torch.finfo(dtype).eps)


def bounds_for(
    dtype: torch.dtype, scale: float, settings: Settings, allowance: float = 0.0, margin: float = 1.0
) -> Bounds:
    """Integers and booleans must be exact. Explicit settings win over everything computed."""
    if not dtype.is_floating_point:
        return Bounds(0.0, 0.0)
    name = dtype_name(dtype)
    # An 8-bit float is worked out in 16 bits or more, and only then rounded.
    relative = margin * max(RELATIVE.get(name, RELATIVE["bfloat16"]), RELATIVE.get(settings.precision, 0.0))
    steps = 0.0 if name in RELATIVE else _CODES * torch.finfo(dtype).eps
    # Kernels may flush denormals to zero; float16's are large, and are kept by the hardware.
    floor = 2.0**-24 if dtype is torch.float16 else torch.finfo(dtype).tiny
    atol, rtol = _explicit(settings.atol, name), _explicit(settings.rtol, name)
    return Bounds(
        max(relative * scale + allowance, floor) if atol is None else atol,
        max(relative, steps) if rtol is None else rtol,
    )


def _explicit(tolerance: Tolerance, dtype: str) -> float | None:
    return tolerance.get(cast(Dtype, dtype)) if isinstance(tolerance, dict) else tolerance
