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
_TOTAL_ERROR_FACTOR = 2
_CONSTANT_SHARE = 1 / 16  # of a row; computed values repeat by chance, but far less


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

    A mask or a ReLU shrinks a row's median deviation, so what it leaves also counts as a row of its own,
    unless the candidate errs far more there than the reference, as a bias would.
    """
    if truth.dim() < 2 or truth.shape[-1] > _LONGEST_ROW:
        return False
    for mask, (got, theirs, exact) in marked_rows(wrong, actual, expected, truth):
        masked, error = _is_masked(exact), (got - exact).abs_()
        total, own_total = (each.masked_fill(masked, 0).sum(1) for each in (error, (theirs - exact).abs_()))
        qualifies = ~masked & (total <= _TOTAL_ERROR_FACTOR * own_total)[:, None]
        whole = _row_allowances(theirs, exact, torch.zeros_like(masked))
        allowance = _row_allowances(theirs, exact, masked).where(qualifies, 0).fmax(whole)
        limit = bounds.atol + bounds.rtol * exact.abs() + allowance
        if not (error.isfinite() & (error <= limit))[mask].all():
            return False
    return True


def _is_masked(rows: torch.Tensor) -> torch.Tensor:
    """Which elements are not finite, or hold a constant that their row repeats."""
    values = rows.nan_to_num(torch.inf, torch.inf, torch.inf).contiguous()
    ordered = values.sort(1).values
    repeats = torch.searchsorted(ordered, values, right=True, out_int32=True)
    repeats -= torch.searchsorted(ordered, values, out_int32=True)
    return values.isinf() | (repeats > max(1, int(_CONSTANT_SHARE * rows.shape[1])))


def _row_allowances(expected: torch.Tensor, truth: torch.Tensor, left_out: torch.Tensor) -> torch.Tensor:
    """One for each row. Outliers, such as a mask's fill value, do not raise it."""
    deviation = (truth - _medians(truth, left_out)).abs_()
    spread, own = _medians(deviation, left_out), (expected - truth).abs_()
    counts = ~left_out & own.isfinite() & (deviation <= _OUTLIER * spread)
    own = own.masked_fill_(~counts, 0).amax(1, keepdim=True)
    return torch.minimum(REFERENCE_ERROR_FACTOR * own, MAX_ALLOWANCE_SHARE * spread)


def _medians(rows: torch.Tensor, left_out: torch.Tensor) -> torch.Tensor:
    """On a GPU, torch.median refuses once a reference has asked for deterministic algorithms."""
    last = (~left_out).sum(1, keepdim=True).sub_(1).clamp_(min=0)
    return rows.masked_fill(left_out, torch.inf).sort(1).values.gather(1, last // 2)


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
