"""The checks on one call's outputs. Each raises a Finding for the fault it catches."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

import torch

from harness.core.result import PRECISION_HINT, TIES_HINT, Finding, Status
from harness.core.settings import Precision, Settings
from harness.core.text import printable
from harness.judge import codes, own_check, precision
from harness.judge.allowances import (
    MAX_ALLOWANCE_SHARE,
    NOISE_ERROR_FACTOR,
    REFERENCE_ERROR_FACTOR,
    allowance_cap,
    is_noise,
    is_right_by_row,
    peak,
    rounds_like,
)
from harness.judge.closeness import (
    count,
    count_not_finite,
    error_if_close,
    largest_error,
    outside,
)
from harness.judge.mismatch import describe_mismatch
from harness.judge.reference import Expectation, Reference, as_real
from harness.judge.ties import lies_on_ties, only_ties
from harness.judge.tolerance import Bounds, bounds_for, magnitude, sample
from harness.runtime.backward import missing_gradient
from harness.runtime.trees import UPDATED, FieldNames, tensors_in

PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # the tightest first
_BOUNDARY_FACTOR = 10
_FEW_ELEMENTS = 32
# A stress looks for wrong logic. With no margin, a kernel that rounds just within bounds fails one by luck.
_STRESS_MARGIN = 2
_ROUNDING_SHARE = 0.25  # of the largest value; no rounding errs more
_LOWER_PRECISIONS: dict[Precision, str] = {
    "tf32": "TF32 or float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
}


class ReferenceUnsure(Exception):
    """On this stress trial the reference's own rounding explains the error, so it faults no candidate."""


def incorrect(reason: str, message: str, **details: Any) -> Finding:
    return Finding(Status.INCORRECT, reason, printable(message), phase="check", **details)


def check_structure(got: dict[str, Any], expectation: Expectation) -> None:
    """Catches another nesting, a shape that merely broadcasts, another dtype or device, and subclasses."""
    wanted = expectation.descriptions
    if path := min((each for each in got.keys() ^ wanted.keys() if each.startswith(UPDATED)), default=None):
        place = path.removeprefix(UPDATED)
        if path in got:
            raise incorrect("input_changed", f"{place} was set; the reference leaves it alone")
        raise incorrect("state", f"the reference sets {place}, and the candidate does not")
    if got.keys() != wanted.keys():
        have, need = (", ".join(list(paths)[:8]) for paths in (got, wanted))
        raise incorrect("structure", f"returned {have}; the reference returns {need}")
    for path, description in wanted.items():
        if missing := missing_gradient(path, got[path]):
            raise incorrect("no_gradient", missing)
        for key in ("kind", "shape", "dtype", "device"):
            if (actual := got[path].get(key)) != description.get(key):
                reason = "structure" if key == "kind" else key
                raise incorrect(reason, f"{path} has {key} {actual}, expected {description[key]}")


def check_field_names(got: FieldNames, expectation: Expectation) -> None:
    """Catches a named tuple in which a caller would find, under a name, another value or none."""
    for path, expected in expectation.field_names.items():
        if (actual := got.get(path, expected)) != expected:
            have, need = ", ".join(actual), ", ".join(expected)
            raise incorrect("structure", f"{path} has the fields ({have}), expected ({need})")


def check_outputs(
    outputs: Mapping[str, Any], expectation: Expectation, reference: Reference
) -> dict[str, float]:
    """Catches wrong values. Returns each output's largest difference from the reference, where it has one."""
    if not reference.own_check:
        return {path: check_value(path, actual, expectation, reference) for path, actual in outputs.items()}
    if why := own_check.objection(outputs, expectation, reference):
        if expectation.trial.stress and reference.variables.get("CHECK_KNOWS_ONLY_ITS_INPUTS"):
            # Its bounds are for values of the task's own size, so here the usual rule may pass it too.
            return {
                path: check_value(path, actual, expectation, reference) for path, actual in outputs.items()
            }
        own_check.require_soundness(expectation, reference)
        raise incorrect("values", why)
    updates = (path for path in outputs if path.startswith(UPDATED))  # which check_output is not shown
    return {path: check_value(path, outputs[path], expectation, reference) for path in updates}


def check_value(path: str, actual: Any, expectation: Expectation, reference: Reference) -> float:
    """Returns the largest difference from the reference."""
    expected = expectation.values[path]
    if not isinstance(expected, torch.Tensor) and not (type(expected) is type(actual) is float):
        if actual != expected and not isinstance(expected, list | tuple):
            raise incorrect("values", f"{path} is {actual!r}, expected {expected!r}")
        return 0.0
    actual, expected = as_real(actual), as_real(expected)
    in_codes = path in reference.quantized and _is_rounded_to_codes(expected, expectation, reference.settings)
    if in_codes and not expected.is_floating_point() and not codes.too_far(actual, expected).any():
        error = largest_error(actual, expected)
    else:
        error = _check_elements(path, actual, expected, expectation, reference, reference.settings)
    if in_codes and error and (bias := codes.bias(actual, expected)):
        truth = reference.truth(expectation).get(path)
        if (truth is None or codes.bias(actual, truth)) and (
            expected.is_floating_point()
            or not only_ties(path, actual, actual != expected, expectation, reference)
        ):
            raise incorrect("values", f"{path} {bias}", max_abs_error=error)
    return error


def tightest_precision(
    outputs: Mapping[str, Any], expectation: Expectation, reference: Reference
) -> Precision:
    """For outputs that are right at the allowed one."""
    floats = {
        path: (as_real(actual), as_real(expectation.values[path]))
        for path, actual in outputs.items()
        if isinstance(actual, torch.Tensor) and as_real(actual).is_floating_point()
    }
    allowed = reference.settings.precision
    for tighter in PRECISIONS[: PRECISIONS.index(allowed)]:
        settings = replace(reference.settings, precision=tighter)
        with contextlib.suppress(Finding, torch.OutOfMemoryError):
            for path, pair in floats.items():
                _check_elements(path, *pair, expectation, reference, settings)
            return tighter
    return allowed


def _is_rounded_to_codes(expected: torch.Tensor, expectation: Expectation, settings: Settings) -> bool:
    """Integers that are made from integers have been rounded by nobody."""
    if settings.protocol != "strict":
        return False
    if expected.is_floating_point():
        return not isinstance(settings.rtol, float | int)  # an explicit tolerance wins
    return any(tensor.is_floating_point() for tensor in tensors_in(expectation.inputs))


def _check_elements(
    path: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    expectation: Expectation,
    reference: Reference,
    settings: Settings,
) -> float:
    margin = _STRESS_MARGIN if expectation.trial.stress else 1
    bounds = bounds_for(expected.dtype, expectation.scale(path), settings, margin=margin)
    if (error := error_if_close(actual, expected, bounds)) is not None:
        return error
    wrong, error = outside(actual, expected, bounds), largest_error(actual, expected)
    if not wrong.any() or (
        not expected.is_floating_point() and only_ties(path, actual, wrong, expectation, reference)
    ):
        return error
    truth = as_real(reference.truth(expectation).get(path, expected))
    scale = max(magnitude(truth), expectation.least_scales.get(path, 0.0))
    if expected.numel() < _FEW_ELEMENTS and not expectation.trial.stress:
        scale = max(scale, reference.pooled_scale(path))
    own_error = largest_error(expected, truth)
    allowance = min(REFERENCE_ERROR_FACTOR * own_error, allowance_cap(truth))
    if is_noise(path, expectation, reference):
        reference.allowed_noise = True  # so the row is marked, and kept out of scores
        allowance = NOISE_ERROR_FACTOR * own_error

    def bounds_at(allowed: Precision) -> Bounds:
        measured = margin * precision.measured_allowance(path, actual, allowed, expectation, reference)
        lower = replace(settings, precision=allowed)
        return bounds_for(expected.dtype, scale, lower, max(allowance, measured), margin)

    bounds = bounds_at(settings.precision)
    wrong &= outside(actual, truth, bounds)
    if not wrong.any():
        return error
    is_capped = REFERENCE_ERROR_FACTOR * own_error > allowance
    if is_capped and settings.atol is None and expected.is_floating_point():
        plain = bounds_for(expected.dtype, scale, settings, margin=margin)
        if is_right_by_row(actual, expected, truth, wrong, plain):
            return error
    if expectation.trial.stress and count_not_finite([actual]) <= count_not_finite([expected]):
        rounding = REFERENCE_ERROR_FACTOR * own_error
        far_off = rounding > max(allowance, bounds.atol, bounds.rtol * peak(truth))
        if not expected.is_floating_point():  # of which a few are off by one, on a rounding boundary
            far_off = count(wrong) <= _BOUNDARY_FACTOR * count(expected != truth)
        if own_error and (far_off or rounds_like(actual, truth, rounding, expected.dtype, settings)):
            raise ReferenceUnsure
        is_computed = expected.is_floating_point() and settings.atol is None
        if is_computed and precision.is_within_sensitivity(path, actual, expectation, reference):
            raise ReferenceUnsure
    if settings.precision != reference.settings.precision:  # only a verdict is worth the search for hints
        raise incorrect("values", path)
    hints = [f"{path} {describe_mismatch(actual, truth, wrong, bounds)}"]
    if lies_on_ties(path, wrong, bounds, expectation, reference):
        hints += ["the mismatch is confined to rows whose inputs have ties", TIES_HINT]
    elif is_capped and _errs_as_reference(actual, expected, truth, wrong, bounds, own_error):
        hints += ["the reference's own rounding errs as much, so try float32 for intermediate values"]
    elif expected.is_floating_point() and error <= _ROUNDING_SHARE * peak(truth):
        for allowed, words in _LOWER_PRECISIONS.items():
            fits = (lenient := bounds_at(allowed)) != bounds and not outside(actual, truth, lenient).any()
            is_tested = expectation.trial.stress != "weights"  # where an ignored weight errs as little
            if fits and is_tested and precision.looks_like(path, actual, allowed, expectation, reference):
                hints += [f"the reference errs as much in {words} arithmetic", PRECISION_HINT.format(allowed)]
                break
    raise incorrect("values", "; ".join(hints), max_abs_error=error)


def _errs_as_reference(
    actual: torch.Tensor,
    expected: torch.Tensor,
    truth: torch.Tensor,
    wrong: torch.Tensor,
    bounds: Bounds,
    own_error: float,
) -> bool:
    """In size and in number. A fault can look the same, so this earns only a hint."""
    return (
        expected.dtype in (torch.float16, torch.bfloat16)
        and count_not_finite([actual]) <= count_not_finite([expected])
        and largest_error(actual, truth) <= REFERENCE_ERROR_FACTOR * own_error
        and count(wrong) <= REFERENCE_ERROR_FACTOR * count(outside(expected, truth, bounds))
    )


def surely_wrong(path: str, actual: torch.Tensor, expectation: Expectation, reference: Reference) -> bool:
    """A verdict from a sample, for answers so far off that the truth need not be computed."""
    expected = sample(as_real(expectation.values[path]))
    cap = max(allowance_cap(expected), MAX_ALLOWANCE_SHARE * peak(expected))  # of the largest row too
    bounds = bounds_for(expected.dtype, expectation.scale(path), reference.settings, 2 * cap)
    return bool(outside(sample(actual), expected, bounds).any())
