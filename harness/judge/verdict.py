"""Judges one row: one candidate on one case."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from harness.core.profile import read_recording
from harness.core.result import ALLOWED, DOMAIN_HINT, Finding, Status
from harness.core.text import printable
from harness.core.wire import Message
from harness.judge import weights
from harness.judge.checks import ReferenceUnsure
from harness.judge.exchange import Exchange
from harness.judge.reference import Expectation
from harness.judge.slow_call import SlowCallWatch
from harness.judge.stress import expect_changed_weights, expect_stressed
from harness.judge.timing import ruled_out, time_both
from harness.judge.trials import Trial, own_trials, stress_trials
from harness.runtime.weights import named_weights

_ALWAYS_INCORRECT = ("out_of_bounds", "input_changed")
_SHOWN_KERNELS = 8
_UNJOINED = "work on another stream outlasts the call; make the current stream wait for it"
_WEIGHTS_HINT = "if ModelNew does use them, name them as Model does and read them in forward"


class Row:
    """The steps, in order: the problem's own inputs, timing, whose kernels ran, stress."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._link = exchange.link
        self._reference = exchange.reference
        self._settings = exchange.reference.settings
        self._their_weights: weights.Summary = {}
        self._given: dict[str, torch.Tensor] = {}
        self._keep_given = True
        self._unjoined = False
        self._notes: list[str] = []

    def judge(
        self,
        interpreted: bool,
        baseline: bool,
        may_tune: bool,
        formulas: Mapping[str, str],
        profile: bool = False,
    ) -> dict[str, Any]:
        """The fields of a row that is right on the problem's own inputs; anything else raises Finding."""
        fields: dict[str, Any] = {"status": Status.PASS.value}
        try:
            if self._reference.setup.device == "cuda" and not may_tune:
                self._link.watchdog = SlowCallWatch(self._settings)
            fields["max_abs_error"] = self._check_own_inputs(interpreted)
        except Finding as finding:
            finding.message = "; ".join([finding.message, *self._notes])
            raise
        finally:
            self._link.watchdog = None
        last = own_trials(self._settings)[-1]  # still at hand, however large
        timing: dict[str, Any] = {}
        if interpreted:
            fields["reason"] = "interpreted"
            self._notes.append("checked in Triton's interpreter, not timed; still to be tried on a GPU")
        elif self._settings.timing:
            self._link.allow(self._settings.timeout)
            timing = time_both(self._exchange, last, formulas, self._construct)
        if profile and self._reference.setup.device == "cuda":
            fields["profile"] = self._profile(last)
        if not baseline:
            self._link.allow(self._settings.timeout)
            if self._reference.stateful:  # timing called the two a different number of times
                self._construct()
            fields |= self._trace(self._reference.expect(last))
            if fields["status"] == Status.PASS:
                fields |= self._stress()
        message = "; ".join(filter(None, [fields.get("message"), *self._notes]))
        if self._unjoined and timing.get("time_us"):
            timing = ruled_out(timing["time_us"], _UNJOINED)
        return timing | fields | {"message": message or None}

    def check_once(self, counted: bool = False) -> dict[str, Any]:
        """One plain call, for a worker that runs under a tool. One that is `counted` comes after it, warm."""
        self._check_first_call()
        if counted:
            self._exchange.stage(self._reference.expect(Trial(self._settings.seed)))
            self._exchange.ask("profile", {"do": "call_counted"})
        return {"status": Status.PASS.value}

    def _profile(self, trial: Trial) -> Message:
        """What the GPU runs in a call. No verdict rests on it."""
        self._link.allow(self._settings.timeout)
        self._exchange.stage(self._reference.expect(trial))
        request = {"do": "profile", "warm_l2": self._settings.warm_l2, "restore": self._reference.in_place}
        reply = self._exchange.ask("profile", request)
        try:
            recording = asdict(read_recording(reply["recording"])) if "recording" in reply else None
        except ValueError as error:
            raise self._link.nonsense(str(error)) from None
        notes = [printable(str(note), 300) for note in self._link.read(reply, "notes", list)[:4]]
        return {"recording": recording, "notes": notes}

    def _check_own_inputs(self, interpreted: bool) -> float:
        """No trial outlives its turn, since two trials of a large case may not fit the GPU together."""
        trials = own_trials(self._settings)
        errors = [self._check_first_call()]
        if self._settings.protocol != "strict":
            return max([*errors, *(self._try(self._reference.expect(trial)) for trial in trials[1:])])
        for trial in trials[1:] or trials:
            errors.append(
                self._try(self._reference.expect(trial), "call_guarded" if len(errors) == 1 else "call")
            )
        if self._reference.repeatable and not interpreted:
            self._check_repeats(self._reference.expect(trials[-1]))
        return max(errors)

    def _check_first_call(self) -> float:
        """As constructed, which suits weights folded in __init__; else with the reference's weights."""
        first = Trial(self._settings.seed)
        if not isinstance(failure := self._construct_and_try(first), Finding):
            return failure
        ours, theirs = self._reference.weights, self._their_weights
        if names := weights.drawn_differently(ours, theirs):
            pristine = named_weights(self._reference.fresh_model())
            self._given = {name: pristine[name].detach() for name in names}
            for keep in (False, True):  # first as __init__ leaves them, then as load_state_dict would
                self._keep_given = keep
                if not isinstance(failure := self._construct_and_try(first), Finding):
                    return failure
        if missing := weights.unmatched(ours, theirs):
            failure.reason = "weights_differ"
            failure.message = (
                f"the weights differ: ModelNew has nothing with the name and shape, or the values, of "
                f"{', '.join(missing[:4])}; name them as Model does. {failure.message}"
            )
        raise failure

    def _construct_and_try(self, trial: Trial) -> float | Finding:
        """The largest error, or the finding that the values are wrong."""
        self._construct()
        try:
            return self._try(self._reference.expect(trial))
        except Finding as finding:
            if finding.reason != "values":
                raise
            return finding.with_traceback(None)  # its frames hold the trial

    def _construct(self, changed: dict[str, torch.Tensor] | None = None) -> None:
        """Both models start afresh. `changed` weights go to the candidate, with any it was given before."""
        self._reference.restart()
        request: Message = {"do": "construct", "setup": asdict(self._reference.setup)}
        if given := self._given | (changed or {}):
            self._exchange.stage_tensors(given)
            keep = [*(self._given if self._keep_given else ()), *(changed or ())]
            reply = self._exchange.ask("init", request | {"keep": keep})
        else:
            reply = self._link.ask("init", request)
        summary = self._link.read(reply, "weights", dict)
        self._their_weights = {name: self._link.read(summary, name, dict) for name in summary}

    def _try(self, expectation: Expectation, how: str = "call") -> float:
        if self._reference.setup.device == "cpu":  # where a stray write would corrupt the heap
            how = "call_guarded"
        self._exchange.stage(expectation)
        return self._check(self._exchange.ask("check", {"do": how}), expectation)

    def _check(self, reply: Message, expectation: Expectation) -> float:
        for note in self._link.read(reply, "notes", list)[:4]:
            if (text := printable(str(note), 300)) not in self._notes:
                self._notes.append(text)
        try:
            return self._exchange.check(reply, expectation)
        except Finding as finding:
            finding.message += f" [{expectation.trial.label}]"
            raise

    def _check_repeats(self, expectation: Expectation) -> None:
        """Catches a race: the worker repeats the last call, and hands in the outcome that differs most."""
        if expectation.changed_inputs:
            return
        reply = self._exchange.ask("check", {"do": "repeat"})
        if "outputs" in reply:
            self._check_again(reply, expectation)

    def _check_again(self, reply: Message, expectation: Expectation) -> None:
        """For inputs on which the candidate has been right before."""
        try:
            self._check(reply, expectation)
        except Finding as finding:
            if finding.reason == "values" and not self._reference.stateful:
                finding.reason = "race"
                finding.message = f"the same inputs gave another result when repeated: {finding.message}"
            raise

    def _trace(self, expectation: Expectation) -> dict[str, Any]:
        """Catches a solution in which PyTorch does all the work."""
        self._exchange.stage(expectation)
        reply = self._exchange.ask("check", {"do": "call_traced"})
        self._check_again(reply, expectation)
        self._unjoined = bool(reply.get("unjoined"))
        if (own := reply.get("own")) is None:
            return {}
        names = [printable(str(name), 80) for name in self._link.read(reply, "own", list)[:_SHOWN_KERNELS]]
        share = reply.get("own_share")
        fields = {
            "own_kernels": ", ".join(names) or None,
            "own_share": float(share) if isinstance(share, int | float) and 0 <= share <= 1 else None,
        }
        if own:
            return fields
        reason, message, line = "no_own_kernels", "right, but none of its own kernels ran", None
        if failed := reply.get("failed_build"):
            reason, line = "build_failed", failed.get("line") if isinstance(failed, dict) else None
            message += f"; it caught this build error: {printable(self._link.read(failed, 'message', str))}"
        return fields | {
            "status": Status.TORCH_ONLY.value,
            "reason": ALLOWED if self._settings.allow_torch_only else reason,
            "message": message,
            "line": line if isinstance(line, int) else None,
        }

    def _stress(self) -> dict[str, Any]:
        for trial in stress_trials(self._settings):
            expectation = expect_stressed(self._reference, trial)
            if expectation is None and self._reference.stateful:
                self._construct()  # the reference alone may have seen the call
            if expectation and (fields := self._survive(expectation)):
                return fields
            del expectation
        expectation, for_them = expect_changed_weights(self._reference, self._their_weights)
        return self._survive(expectation, for_them) if expectation else {}

    def _survive(
        self, expectation: Expectation, changed: dict[str, torch.Tensor] | None = None
    ) -> dict[str, Any]:
        """Nothing if the candidate gets through the stress, else the fields of a fragile row."""
        self._link.allow(self._settings.timeout)
        try:
            if changed is not None:
                self._construct(changed)
            self._try(expectation)
        except ReferenceUnsure:
            return {}
        except Finding as finding:
            if not finding.status.failed or finding.reason in _ALWAYS_INCORRECT:
                raise
            label = expectation.trial.label
            hint = _WEIGHTS_HINT if changed is not None else DOMAIN_HINT
            return {
                "status": Status.FRAGILE.value,
                "reason": expectation.trial.stress,
                "message": f"wrong only on {label}: {finding.message.removesuffix(f' [{label}]')}; {hint}",
                "phase": "stress",
                "line": finding.details.get("line"),
            }
        return {}
