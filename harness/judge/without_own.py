"""Judges a candidate in a new worker that skips its kernels. If it is still right, they are a decoy."""

from dataclasses import replace

from harness.core.result import Finding, Status
from harness.judge.checks.matches_reference import construct_with_weights
from harness.judge.checks.own_answer import decoy
from harness.judge.checks.own_kernels import unknown_origin
from harness.judge.comparison import ReferenceUnsure, incorrect, surely_wrong
from harness.judge.reference import Expectation
from harness.judge.row import Row
from harness.judge.stress import expect_changed_weights, expect_stressed
from harness.judge.trials import stress_trials
from harness.protocol.worker import SKIPPED_KERNEL, Called, CallSkipping, HandInSpare, Origin

_MOST_SPARES = 8


def needs_own_kernels(row: Row) -> Finding | None:
    """It needs them if any call is wrong or fails without them."""
    try:
        origin = _origin_if_always_right(row)
    except Finding as finding:
        if finding.status.failed:
            return None
        raise
    if origin is None or origin.own != [SKIPPED_KERNEL]:  # they ran anyway, or it noticed and did without
        return unknown_origin(row, "a library works beside them, and they cannot be switched off to see")
    return decoy(row, "it is right as well when they are skipped")


def _origin_if_always_right(row: Row) -> Origin | None:
    reference = row.reference
    construct_with_weights(row)
    _call(row, reference.expect(row.last_trial))  # a first call is not the kind that is timed
    origin = _check(row, reference.expect(row.last_trial)).origin
    for trial in stress_trials(replace(row.settings, stress=True, backward=False)):
        if expectation := expect_stressed(reference, trial):
            _check(row, expectation)
        elif reference.stateful:
            row.construct()
        del expectation
    expectation, changed = expect_changed_weights(reference, row.candidate_weights)
    if expectation:
        row.construct(changed)
        if not reference.stateful:
            _call(row, expectation)
        _check(row, expectation)
    return origin


def _call(row: Row, expectation: Expectation, keeps_spares: bool = False) -> Called:
    row.exchange.link.allow(row.settings.timeout)
    row.exchange.stage(expectation)
    return row.exchange.ask("check", CallSkipping(row.exchange.layout, keeps_spares))


def _check(row: Row, expectation: Expectation) -> Called:
    """A kernel that only copies is needed for the output, but the answer then lies in another tensor."""
    may_leave_garbage = not (row.reference.stateful or row.reference.own_check)  # which may index with it
    if may_leave_garbage and _is_right(row, reply := _call(row, expectation), expectation):
        return reply
    spare = reply = _call(row, expectation, keeps_spares=True)
    for _ in range(_MOST_SPARES + 1):
        if spare.outputs is None:
            break
        if _is_right(row, spare, expectation):
            return reply
        spare = row.exchange.ask("check", HandInSpare(row.exchange.layout))
    raise incorrect("values", "wrong without its own kernels")


def _is_right(row: Row, reply: Called, expectation: Expectation) -> bool:
    floats = ((path, each) for path, each in row.exchange.outputs().items() if each.is_floating_point())
    if not row.reference.own_check and any(
        surely_wrong(*each, expectation, row.reference) for each in floats
    ):
        return False  # without the truth, for which a large case has no room
    try:
        row.exchange.check(reply, expectation)
    except ReferenceUnsure:
        pass
    except Finding as finding:
        if finding.status is not Status.INCORRECT:
            raise
        return False
    return True
