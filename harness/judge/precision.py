"""How far the reference errs in half precision. A candidate that is allowed it may err as far."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.judge.closeness import chunks, largest_error
from harness.judge.reference import Expectation, Reference, as_real
from harness.judge.stress import ROUNDED, may_fail
from harness.judge.tolerance import EPSILON, typical_values
from harness.judge.trials import holds_labels
from harness.runtime.trees import dtype_name, map_tensors, tensors_in

HALVES = ("float16", "bfloat16")
_PEAK_FACTOR, _MEAN_FACTOR = 3, 5
# The dtype that rounds alike, and by how much a candidate may err more. A tensor core cuts TF32 short.
_ALIKE = {"tf32": ("float16", 3), "float16": ("float16", 1.5), "bfloat16": ("bfloat16", 1.5)}
_MAX_SHARE = 0.25  # of the output's mean deviation, so that a constant never passes


def measured_allowance(
    path: str, actual: torch.Tensor, precision: str, expectation: Expectation, reference: Reference
) -> float:
    """What `atol` grows by. Nothing for a candidate whose errors are, on the whole, far above rounding's."""
    if precision not in HALVES or not actual.is_floating_point():
        return 0.0
    truth = _truth(path, expectation, reference)
    peak, mean = _rounding(precision, expectation, reference).get(path, (0.0, 0.0))
    if not mean or root_mean_square_error(actual, truth) > _MEAN_FACTOR * mean:
        return 0.0
    values = typical_values(truth)
    deviation = (values - values.mean() if values.numel() > 1 else values).abs().mean()
    return min(_PEAK_FACTOR * peak, _MAX_SHARE * float(deviation.nan_to_num()))


def looks_like(
    path: str, actual: torch.Tensor, precision: str, expectation: Expectation, reference: Reference
) -> bool:
    """Whether the errors are about as large as those that the reference makes at that precision."""
    dtype, factor = _ALIKE[precision]
    _, mean = _rounding(dtype, expectation, reference).get(path, (0.0, 0.0))
    return root_mean_square_error(actual, _truth(path, expectation, reference)) <= factor * mean


def is_within_sensitivity(
    path: str, actual: torch.Tensor, expectation: Expectation, reference: Reference
) -> bool:
    """Whether the reference moves as far once its inputs are off by one rounding in half precision.

    Large scores before a softmax are an example. It needs no truth, so it serves where none can be had.
    """
    if expectation.model is None or reference.stateful or ROUNDED in reference.left_out:
        return False
    allowed, expected = EPSILON.get(reference.settings.precision, 0.0), as_real(expectation.values[path])
    if not (allowed or any(dtype_name(each.dtype) in HALVES for each in tensors_in(expectation.inputs))):
        return False
    with may_fail():
        inputs = map_tensors(partial(_off_by_a_rounding, allowed), expectation.inputs)
        moved = as_real(reference.evaluate(expectation.trial, inputs, expectation.model).values[path])
        return all(
            error(actual, expected) <= _PEAK_FACTOR * error(moved, expected)
            for error in (largest_error, root_mean_square_error)
        )
    return False


def _off_by_a_rounding(allowed: float, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.element_size() < 2 or holds_labels(tensor):
        return tensor
    step = max(allowed, torch.finfo(tensor.dtype).eps)
    factors = torch.empty(tensor.shape, device=tensor.device)
    factors.uniform_(1 - step, 1 + step, generator=torch.Generator(tensor.device).manual_seed(0))
    return (factors * tensor).to(tensor.dtype)


def root_mean_square_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Over the elements where both are finite."""
    pieces = ((got - wanted).nan_to_num_(0.0, 0.0, 0.0) for got, wanted in chunks(actual, expected))
    squares = sum(float(torch.linalg.vector_norm(piece)) ** 2 for piece in pieces)
    return float((squares / max(expected.numel(), 1)) ** 0.5)


def _truth(path: str, expectation: Expectation, reference: Reference) -> torch.Tensor:
    return as_real(reference.truth(expectation).get(path, expectation.values[path]))


def _rounding(
    precision: str, expectation: Expectation, reference: Reference
) -> dict[str, tuple[float, float]]:
    """Each output's largest and mean error, under autocast or wholly in that dtype, whichever is worse."""
    if precision not in expectation.rounding:
        dtype = getattr(torch, precision)
        errors: dict[str, tuple[float, float]] = {}
        ways: list[Callable[[], dict[str, Any]]] = [
            lambda: reference.evaluate_mixed(dtype, expectation),
            lambda: reference.evaluate_in(dtype, expectation, expectation.inputs),
        ]
        can_run = (
            expectation.model is not None and not expectation.random and ROUNDED not in reference.left_out
        )
        for way in ways if can_run else ():
            with may_fail():
                for path, value in way().items():
                    if isinstance(value, torch.Tensor) and value.is_floating_point():
                        truth = _truth(path, expectation, reference)
                        found = largest_error(value, truth), root_mean_square_error(value, truth)
                        errors[path] = max(errors.get(path, found), found, key=lambda each: each[1])
        expectation.rounding[precision] = errors
    return expectation.rounding[precision]
