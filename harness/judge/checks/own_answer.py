from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness.core.result import ALLOWED, Finding, Status
from harness.core.text import printable
from harness.judge.checks.own_kernels import unknown_origin
from harness.judge.row import Row
from harness.judge.stress import expect_changed_weights, expect_stressed
from harness.judge.tolerance import bounds_for
from harness.judge.trials import stress_trials
from harness.protocol.worker import Follow, Followed, Nearness


def makes_the_answer(row: Row) -> Finding | None:
    """Catches a decoy: kernels that run, while PyTorch's operators alone give the output."""
    is_alone_on_gpu = row.reference.setup.device == "cuda" and row.fields.get("own_share") == 1
    is_torch_only = row.fields["status"] != Status.PASS
    if row.is_baseline or is_alone_on_gpu or is_torch_only or row.settings.protocol != "strict":
        return None
    first = _follow(row, row.reference.draw(row.last_trial.seed + 1))
    finding = None
    if first.error:
        finding = unknown_origin(row, f"its values cannot be followed through torch: {first.error}")
    elif first.cause and not _may_show_otherwise(row, first):
        finding = decoy(row, first.cause)
    else:
        row.may_be_decoy = row.reference.setup.device == "cuda" and bool(first.cause or first.is_doubtful)
    goes_on = finding is None or finding.reason == ALLOWED
    if goes_on and (row.reference.stateful or first.cause):  # it has had other calls, or weights
        row.construct()
    return finding


def decoy(row: Row, cause: str) -> Finding:
    message = f"right, but its own kernels do not make the answer: {printable(cause, 300)}"
    return Finding(Status.TORCH_ONLY, ALLOWED if row.settings.allow_torch_only else "decoy", message)


def _may_show_otherwise(row: Row, first: Followed) -> bool:
    try:
        return _shows_on_other_inputs(row, first) or _shows_in_a_new_model(row)
    except Finding as finding:
        if finding.status.failed:  # on inputs that it need not be right for
            return False
        raise


def _shows_on_other_inputs(row: Row, first: Followed) -> bool:
    """A step may be an identity on the problem's own inputs, as a ReLU is on positive ones.

    Numbers that change with the inputs have come by way of the host, as a kernel's sum may.
    """
    found = map(partial(_follow, row), _other_inputs(row))
    return any(not each.error and (not each.cause or each.numbers != first.numbers) for each in found)


def _shows_in_a_new_model(row: Row) -> bool:
    """A step may be an identity with the first weights, or write the same to its workspace in every call.

    The second call counts, since the first is not the kind that is timed.
    """
    expectation, changed = expect_changed_weights(row.reference, row.candidate_weights)
    row.construct(changed if expectation else None, poisoned=True)
    inputs = expectation.inputs if expectation else row.reference.draw(row.last_trial.seed + 3)
    found = _follow(row, inputs, calls=2)
    return not (found.error or found.cause)


def _other_inputs(row: Row) -> Iterator[list[Any]]:
    for trial in stress_trials(replace(row.settings, stress=True, backward=False)):
        if expectation := expect_stressed(row.reference, trial):
            inputs = expectation.inputs
            del expectation
            yield inputs
            del inputs
    yield row.reference.draw(row.last_trial.seed + 2)


def _follow(row: Row, inputs: list[Any], calls: int = 1) -> Followed:
    outputs = {
        path: Nearness(
            torch.Size(each["shape"]).numel(), bounds_for(getattr(torch, each["dtype"]), 0, row.settings).rtol
        )
        for path, each in row.reference.descriptions.items()
        if each["kind"] == "tensor"
    }
    row.exchange.link.allow(row.settings.timeout)
    row.exchange.stage_outputs({}, inputs, row.last_trial.seed)
    state, seconds = [*row.buffer_twins.values()], row.settings.timeout / 2
    request = Follow(row.exchange.layout, outputs, state, row.reference.in_place, seconds, calls)
    followed, link = row.exchange.ask("check", request), row.exchange.link
    link.was_hindered |= bool(followed.error and link.stopped_s)  # the worker's deadline runs on meanwhile
    return followed
