from collections.abc import Collection

import torch

from harness.core.result import Finding
from harness.judge import weights
from harness.judge.closeness import largest_error
from harness.judge.reference import Reference, as_real
from harness.judge.row import Row
from harness.judge.trials import Trial, own_trials
from harness.protocol.judge import Attempt
from harness.protocol.worker import CallMode
from harness.runtime.models import LARGE_ELEMENTS
from harness.runtime.weights import named_weights

_LIKELY_SHARE = 0.1


class TryNext(Exception):
    """The first call was wrong, and other weights may be the cause."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.attempt = attempt


def matches_reference(row: Row) -> Finding | None:
    """Catches wrong outputs on the problem's own inputs, a changed input, and a write out of bounds."""
    trials, is_strict = own_trials(row.settings), row.settings.protocol == "strict"
    with row.watching_for_slow_calls():
        errors = [check_first_call(row)]
        # No trial outlives its turn, since two trials of a large case may not fit the GPU together.
        for trial in trials[1:] or (trials if is_strict else []):
            mode: CallMode = "guarded" if is_strict and len(errors) == 1 else "plain"
            errors.append(row.try_inputs(row.reference.expect(trial), mode))
    row.fields |= {"max_abs_error": max(errors), "precision": row.precision}
    return None


def construct_with_weights(row: Row) -> Collection[str]:
    """As the row's attempt says. Gives the names of the weights that the candidate draws otherwise."""
    row.construct()
    differing = weights.drawn_differently(row.reference.weights, row.candidate_weights)
    if row.attempt.weights != "own":
        pristine = named_weights(row.reference.fresh_model())
        row.given_weights = {name: pristine[name].detach() for name in differing}
        row.construct()
    return differing


def check_first_call(row: Row) -> float:
    """As constructed, which suits weights folded in __init__; else with the reference's weights."""
    differing = construct_with_weights(row)
    try:
        return row.try_inputs(row.reference.expect(Trial(row.settings.seed)))
    except Finding as finding:
        if finding.reason != "values":
            raise
        failure = finding.with_traceback(None)  # its frames hold the trial
    if row.keeps_weights:
        if names := ", ".join(list(differing)[:4]):
            failure.message += f"; it holds other values than the reference in {names}"
        raise failure
    if differing and row.attempt.weights != "kept":
        raise TryNext(Attempt("assigned" if row.attempt.weights == "own" else "kept", row.attempt.on_host))
    missing = weights.unmatched(row.reference.weights, row.candidate_weights)
    if missing and (row.attempt.on_host or _may_be_due_to(missing, failure, row.reference)):
        if _drew_weights_on_gpu(row.reference):  # the candidate may make the same draws, but on the CPU
            raise TryNext(Attempt(on_host=True))
        failure.reason = "weights_differ"
        failure.message = (
            f"the weights differ: ModelNew has nothing with the name and shape, or the values, of "
            f"{', '.join(missing[:4])}; name them as Model does. {failure.message}"
        )
    raise failure


def _may_be_due_to(names: list[str], failure: Finding, reference: Reference) -> bool:
    """Whether other values in one of these weights would make the reference err about as much."""
    error, model = failure.details.get("max_abs_error"), reference.fresh_model()
    if error is None:
        return True
    reference.restart()
    expectation = reference.expect(Trial(reference.settings.seed))
    smallest = min((named_weights(model)[name] for name in names), key=torch.numel)
    smallest.data.copy_(smallest.flatten().roll(1).view(smallest.shape))
    other = reference.evaluate(expectation.trial, expectation.inputs, model).values
    gaps = [
        largest_error(as_real(other[path]), as_real(value))
        for path, value in expectation.values.items()
        if isinstance(value, torch.Tensor) and getattr(other.get(path), "shape", None) == value.shape
    ]
    return bool(error >= _LIKELY_SHARE * max(gaps, default=0.0))


def _drew_weights_on_gpu(reference: Reference) -> bool:
    large = any(weight["range"][0] >= LARGE_ELEMENTS for weight in reference.weights.values())
    return large and reference.setup.device == "cuda" and not reference.setup.draws_on_host("weights")
