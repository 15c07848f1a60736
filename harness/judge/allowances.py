"""How far a candidate may err because the reference does. docs/verdicts.md states the rule."""

import torch

from harness.core.settings import Settings
from harness.judge.closeness import largest_error, marked_rows
from harness.judge.reference import Expectation, Reference, as_real
from harness.judge.tolerance import Bounds, coarseness, sample, typical_values

REFERENCE_ERROR_FACTOR = 3
MAX_ALLOWANCE_SHARE = 0.05
NOISE_ERROR_FACTOR = 30
_LONGEST_ROW = 2**22  # each is sorted whole
_OUTLIER = 10  # times a row's median deviation


def allowance_cap(truth: torch.Tensor) -> float:
    """A candidate may err as the reference does, but never by enough to let a constant pass."""
    values = typical_values(truth)
    if not truth.is_floating_point() or not values.numel():
        return 0.0
    return MAX_ALLOWANCE_SHARE * float(
        (values - values.mean() if values.numel() > 1 else values).abs().mean()
    )


def is_right_by_row(
    actual: torch.Tensor, expected: torch.Tensor, truth: torch.Tensor, wrong: torch.Tensor, bounds: Bounds
) -> bool:
    """Gives each row its own allowance and cap, since a row of large values has large rounding errors.

    Outliers, such as a mask's fill value, raise neither.
    """
    if truth.dim() < 2 or truth.shape[-1] > _LONGEST_ROW:
        return False
    for mask, (got, theirs, exact) in marked_rows(wrong, actual, expected, truth):
        deviation = (exact - _medians(exact)).abs_()
        spread, own = _medians(deviation), (theirs - exact).abs_()
        own = own.where(own.isfinite() & (deviation <= _OUTLIER * spread), 0).amax(1, keepdim=True)
        allowance = torch.minimum(REFERENCE_ERROR_FACTOR * own, MAX_ALLOWANCE_SHARE * spread)
        error, limit = (got - exact).abs_(), bounds.atol + bounds.rtol * exact.abs() + allowance
        if not (error.isfinite() & (error <= limit))[mask].all():
            return False
    return True


def _medians(rows: torch.Tensor) -> torch.Tensor:
    """On a GPU, torch.median refuses once a reference has asked for deterministic algorithms."""
    return rows.sort(1).values[:, (rows.shape[1] - 1) // 2, None]


def is_noise(path: str, expectation: Expectation, reference: Reference) -> bool:
    """Whether the reference's rounding errors are as large as the output itself."""
    expected, truth = as_real(expectation.values[path]), reference.truth(expectation).get(path)
    if truth is None or not expected.is_floating_point() or expectation.trial.stress:
        return False
    plain, precise = (sample(tensor).double() for tensor in (expected, as_real(truth)))
    finite = plain.isfinite() & precise.isfinite()
    return bool((plain - precise)[finite].abs().sum() > precise[finite].abs().sum())


def rounds_like(
    actual: torch.Tensor, truth: torch.Tensor, rounding: float, dtype: torch.dtype, settings: Settings
) -> bool:
    """Whether the reference would err as much at the allowed precision. An explicit atol still wins."""
    computed = dtype.is_floating_point and settings.atol is None
    return computed and largest_error(actual, truth) <= rounding * coarseness(dtype, settings)


def peak(tensor: torch.Tensor) -> float:
    values = typical_values(tensor)
    return float(values.abs().max()) if values.numel() else 0.0
