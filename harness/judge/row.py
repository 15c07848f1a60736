"""One candidate on one case: what the checks can do with it, and what they have found so far."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from harness.core.result import Finding, Status
from harness.core.settings import Precision
from harness.judge import weights
from harness.judge.comparison import PRECISIONS, tightest_precision
from harness.judge.exchange import Exchange
from harness.judge.reference import Expectation
from harness.judge.slow_call import SlowCallWatch
from harness.judge.trials import own_trials
from harness.protocol.judge import JudgeCase
from harness.protocol.link import shown_notes
from harness.protocol.worker import Called, CallMode, Construct, Profiled, Record


class Row:
    """Its methods raise Finding where the candidate is wrong or fails."""

    def __init__(self, exchange: Exchange, request: JudgeCase) -> None:
        self.exchange = exchange
        self.reference = exchange.reference
        self.settings = request.settings
        self.attempt = request.attempt
        self.formulas = request.formulas
        self.interpreted = request.interpreted
        self.may_time_itself = request.may_time_itself
        self.is_baseline = request.is_baseline
        self.wants_profile = request.purpose == "profile" and request.setup.device == "cuda"
        self.last_trial = own_trials(self.settings)[-1]  # stays at hand, however large

        self.fields: dict[str, Any] = {"status": Status.PASS}  # of the result
        self.timing: dict[str, Any] = {}
        self.notes: list[str] = []  # for its message
        has_bounds = self.settings.protocol == "strict" and not self.reference.own_check
        self.precision: Precision | None = PRECISIONS[0] if has_bounds else None  # the tightest met so far
        self.may_be_decoy = False  # following its values left that open
        self.languages: list[str] | None = None
        self.profile: Profiled | None = None

        self.candidate_weights: weights.Summary = {}
        self.candidate_state: weights.Summary = {}
        self.given_weights: dict[str, torch.Tensor] = {}
        self.keeps_weights = False

    @property
    def buffer_twins(self) -> dict[str, str]:
        """The candidate's name for each buffer that the reference updates."""
        reference = self.reference
        return weights.counterparts(reference.updated_state, reference.weights, self.candidate_state)

    def construct(self, changed: dict[str, torch.Tensor] | None = None, poisoned: bool = False) -> None:
        """Both models start afresh. `changed` weights go to the candidate, with any it was given before."""
        self.reference.restart()
        setup, exchange = self.reference.setup, self.exchange
        with_state = bool(self.reference.updated_state)
        if given := self.given_weights | (changed or {}):
            exchange.stage_tensors(given)
            keep = [*(self.given_weights if self.attempt.weights == "kept" else ()), *(changed or ())]
            reply = exchange.ask("init", Construct(setup, exchange.layout, keep, with_state, poisoned))
        else:
            reply = exchange.link.ask("init", Construct(setup, None, [], with_state, poisoned))
        self.candidate_weights, self.candidate_state = reply.weights, reply.state
        self.keeps_weights = reply.keeps_weights

    def try_inputs(self, expectation: Expectation, mode: CallMode = "plain") -> float:
        """Calls the candidate on the expectation's inputs and compares. Returns the largest error."""
        if self.reference.setup.device == "cpu":  # where a stray write would corrupt the heap
            mode = "guarded"
        self.exchange.stage(expectation)
        error = self._compare(self.exchange.call(mode), expectation)
        if self.precision and not expectation.trial.stress:
            met = tightest_precision(self.exchange.outputs(), expectation, self.reference)
            self.precision = max(self.precision, met, key=PRECISIONS.index)
        return error

    def compare_again(self, reply: Called, expectation: Expectation) -> None:
        """For inputs on which the candidate has been right before."""
        try:
            self._compare(reply, expectation)
        except Finding as finding:
            if finding.reason == "values" and not self.reference.stateful:
                finding.reason = "race"
                finding.message = f"the same inputs gave another result when repeated: {finding.message}"
            raise

    def record_profile(self) -> None:
        """What the GPU runs in a call. No verdict rests on it."""
        exchange = self.exchange
        exchange.link.allow(self.settings.timeout)
        exchange.stage(self.reference.expect(self.last_trial))
        reply = exchange.ask(
            "profile", Record(exchange.layout, self.settings.warm_l2, self.reference.in_place)
        )
        self.profile = Profiled(reply.recording, shown_notes(reply.notes))

    @contextlib.contextmanager
    def watching_for_slow_calls(self) -> Iterator[None]:
        """A failure in here gets the notes too, since they may name its cause."""
        if self.reference.setup.device == "cuda":
            self.exchange.link.watchdog = SlowCallWatch(self.settings, self.exchange.link.keep_alone)
        try:
            yield
        except Finding as finding:
            finding.message = "; ".join([finding.message, *self.notes])
            raise
        finally:
            self.exchange.link.watchdog = None

    def _compare(self, reply: Called, expectation: Expectation) -> float:
        self.notes += [note for note in shown_notes(reply.notes) if note not in self.notes]
        try:
            return self.exchange.check(reply, expectation)
        except Finding as finding:
            finding.message += f" [{expectation.trial.label}]"
            raise
