"""Judges one row: one candidate on one case."""

from dataclasses import asdict
from typing import Any

from harness.core.result import Finding, Status
from harness.judge.exchange import Exchange
from harness.judge.timing import time_both
from harness.judge.trials import Trial, own_trials


def judge_row(exchange: Exchange, interpreted: bool) -> dict[str, Any]:
    """The fields of a row whose candidate is right; any other outcome is raised as a Finding."""
    reference, settings = exchange.reference, exchange.reference.settings
    reference.restart()
    exchange.link.ask("init", {"do": "construct", "setup": asdict(reference.setup)})
    trials = own_trials(settings)
    fields: dict[str, Any] = {"status": Status.PASS.value}
    fields["max_abs_error"] = max(_try(exchange, trial) for trial in trials)
    if interpreted:
        message = "checked in Triton's interpreter, not timed; still to be tried on a GPU"
        fields |= {"reason": "interpreted", "message": message}
    elif settings.timing:
        fields |= time_both(exchange, reference.expect(trials[0]))
    return fields


def _try(exchange: Exchange, trial: Trial) -> float:
    expectation = exchange.reference.expect(trial)
    exchange.stage(expectation)
    reply = exchange.ask("check", {"do": "call"})
    try:
        return exchange.check(reply, expectation)
    except Finding as finding:
        finding.message += f" [{trial.label}]"
        raise
