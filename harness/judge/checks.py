"""The checks on one call's outputs. Each raises a Finding for the fault it catches."""

from typing import Any

import torch

from harness.core.result import Finding, Status
from harness.core.text import printable
from harness.judge.closeness import error_if_close, largest_error, outside
from harness.judge.mismatch import describe_mismatch
from harness.judge.reference import Expectation, Reference, as_real
from harness.judge.tolerance import bounds_for, magnitude, typical_values

_REFERENCE_ERROR_FACTOR = 3
_MAX_ALLOWANCE_SHARE = 0.05


def incorrect(reason: str, message: str, **details: Any) -> Finding:
    return Finding(Status.INCORRECT, reason, printable(message), phase="check", **details)


def check_structure(got: dict[str, Any], expectation: Expectation) -> None:
    """Catches another nesting, a shape that merely broadcasts, another dtype or device, and subclasses."""
    wanted = expectation.descriptions
    if got.keys() != wanted.keys():
        have, need = (", ".join(list(paths)[:8]) for paths in (got, wanted))
        raise incorrect("structure", f"returned {have}; the reference returns {need}")
    for path, description in wanted.items():
        for key in ("kind", "shape", "dtype", "device"):
            if (actual := got[path].get(key)) != description.get(key):
                reason = "structure" if key == "kind" else key
                raise incorrect(reason, f"{path} has {key} {actual}, expected {description[key]}")


def check_value(path: str, actual: Any, expectation: Expectation, reference: Reference) -> float:
    """Catches wrong values. Returns the largest difference from the reference."""
    expected = expectation.values[path]
    if not isinstance(expected, torch.Tensor) and not (type(expected) is type(actual) is float):
        if actual != expected and not isinstance(expected, list | tuple):
            raise incorrect("values", f"{path} is {actual!r}, expected {expected!r}")
        return 0.0
    actual, expected = as_real(actual), as_real(expected)
    bounds = bounds_for(expected.dtype, expectation.scale(path), reference.settings)
    if (error := error_if_close(actual, expected, bounds)) is not None:
        return error
    wrong, error = outside(actual, expected, bounds), largest_error(actual, expected)
    if wrong.any() and path in reference.truth(expectation):
        truth = as_real(reference.truth(expectation)[path])
        bounds = bounds_for(expected.dtype, magnitude(truth), reference.settings, _allowance(expected, truth))
        wrong &= outside(actual, truth, bounds)
        expected = truth
    if wrong.any():
        message = f"{path} {describe_mismatch(actual, expected, wrong, bounds)}"
        raise incorrect("values", message, max_abs_error=error)
    return error


def _allowance(expected: torch.Tensor, truth: torch.Tensor) -> float:
    """A candidate may err as the reference does, but never by enough to let a constant pass."""
    values = typical_values(truth)
    if not expected.is_floating_point() or not values.numel():
        return 0.0
    spread = (values - values.mean() if values.numel() > 1 else values).abs().mean()
    return min(_REFERENCE_ERROR_FACTOR * largest_error(expected, truth), _MAX_ALLOWANCE_SHARE * float(spread))
