"""Checks what the timed calls returned, to catch work that is replayed, skipped or never waited for.

Their inputs are secret and differ from run to run. So that verdicts do not, a candidate is faulted only
if it is far off, or if it is right on the same inputs when it is not timed.
"""

import secrets
from typing import Any

import torch

from harness.core.result import Finding, Status
from harness.judge.closeness import count, error_if_close, outside, same_bytes
from harness.judge.comparison import ReferenceUnsure, check_outputs, check_structure, check_value, incorrect
from harness.judge.exchange import Exchange
from harness.judge.own_check import accepts_reference
from harness.judge.reference import Expectation, as_real
from harness.judge.tolerance import BITS, Bounds, bounds_for
from harness.judge.trials import Trial
from harness.protocol.worker import Call, Description, Rest, Slot
from harness.runtime.timed_inputs import stacked
from harness.runtime.trees import raw_bytes

_PLACES = 2**16
_EDGE = 256
_GLIMPSED = 16
_MARGIN = 2
_KNOWN_ERROR_FACTOR = 4
_CLOSER_LOOKS = 3  # each may cost the reference in float64
_FAR_FACTOR = 30
_FAR_SHARE = 0.02
_HINT = "each call must compute its own inputs, on the current stream or on streams joined to it"


class TimedCheck:
    """Compares secret places in every output, and takes a closer look where they disagree.

    A model that keeps state cannot be asked again, and may drift: it only sets `strayed`.
    `in_step`, unless it is None, is a reference model that must see every call that the candidate sees.
    """

    def __init__(self, exchange: Exchange, trial: Trial, in_step: Any) -> None:
        self.strayed = False
        self._in_step = in_step
        self._exchange = exchange
        self._reference = exchange.reference
        self._trial = Trial(trial.seed, "timed")
        self._layout = exchange.layout
        self._looks_left = _CLOSER_LOOKS
        self._skipped = 0  # calls at the start of the arena that are not looked at
        self._described: list[dict[str, Description]] = []
        self._expected: dict[str, torch.Tensor] = {}
        self._places = {path: self._choose_places(slot) for path, slot in self._layout["outputs"].items()}

    def remember(self, described: list[dict[str, Description]], skipped: int) -> None:
        """Takes the reference's outputs from the arena. The first `skipped` calls do not count."""
        self._described, self._skipped = described[skipped:], skipped
        self._expected = {path: self._pick(path) for path in self._places if self._fits(path)}

    def glimpse(self, paths: list[str]) -> dict[str, torch.Tensor]:
        """The values at the secret places, as they are when the stream gets here."""
        return {path: self._pick(path) for path in paths}

    def were_final(self, glimpse: dict[str, torch.Tensor]) -> bool:
        """Ask after `compare`. The worker can write to the arena at any time, and so could undo its work."""
        is_unique = not (self._reference.own_check or self._reference.stateful)
        for path, seen in glimpse.items():
            if not same_bytes(raw_bytes(seen), raw_bytes(self._pick(path))):
                return False
            bounds = self._bounds(path, seen.dtype)
            if is_unique and _is_beyond_ties(seen, self._expected[path], bounds):
                return False
        return True

    def choose_outputs(self) -> list[str]:
        """The largest and a few others, so that a waiting stream can take a glimpse's launches."""
        paths = sorted(self._expected, key=lambda path: -self._layout["outputs"][path]["bytes"])
        return paths[:1] + secrets.SystemRandom().sample(paths[1:], min(len(paths[1:]), _GLIMPSED))

    def _fits(self, path: str) -> bool:
        """An output whose shape depends on the values does not stay in its slot."""
        shape = self._layout["outputs"][path]["shape"]
        return all(call[path].get("shape", shape) == shape for call in self._described if path in call)

    def compare(self, described: list[dict[str, Description]], sets: list[list[Any]]) -> None:
        """The candidate's outputs now lie where the reference's did."""
        described, sets = described[self._skipped :], sets[self._skipped :]
        doubts = [float(ours != theirs) for ours, theirs in zip(self._described, described, strict=True)]
        # Only a closer look can tell ties from faults, and a model that keeps state gets none.
        far_off, is_far_off = False, _is_beyond_ties if self._reference.stateful else _is_far_off
        for path, expected in self._expected.items():
            actual, bounds = self._pick(path), self._bounds(path, expected.dtype)
            if expected.numel() and error_if_close(actual, expected, bounds) is None:
                shares = outside(actual, expected, bounds).flatten(1).float().mean(1).tolist()
                doubts = [doubt + share for doubt, share in zip(doubts, shares, strict=True)]
                far_off |= is_far_off(actual, expected, bounds)
        if self._reference.stateful:
            self.strayed |= far_off and not self._reference.own_check
        elif self._reference.own_check:  # to differ is no fault then, so each call that does is checked
            for call in (call for call, doubt in enumerate(doubts) if doubt):
                self._ask_own_check(call, sets[call], described[call])
        elif max(doubts) and (self._looks_left > 0 or far_off):
            self._looks_left -= 1
            worst = max(range(len(sets)), key=lambda call: (doubts[call], call))
            self._look_closer(worst, sets[worst], described[worst])

    def _ask_own_check(self, call: int, inputs: list[Any], described: dict[str, Description]) -> None:
        expectation = self._reference.evaluate(self._trial, inputs)
        if not all(map(self._fits, self._places)) or not accepts_reference(expectation, self._reference):
            return
        outputs: dict[str, Any] = {path: each.get("value") for path, each in described.items()}
        outputs |= {path: self._outputs(path)[call].clone() for path in self._layout["outputs"]}
        try:
            check_structure(described, expectation)
            check_outputs(outputs, expectation, self._reference)
        except Finding as finding:
            raise _wrong_when_timed(finding) if finding.status is Status.INCORRECT else finding from None

    def _look_closer(self, call: int, inputs: list[Any], described: dict[str, Description]) -> None:
        self._exchange.link.ask("timing", Rest())
        expectation = self._reference.evaluate(self._trial, inputs)
        expectation.least_scales = self._reference.own_scales
        far_off, all_fit = True, len(self._expected) == len(self._places)
        try:
            check_structure(described, expectation)
            values: dict[str, Any] = {
                path: each.get("value") for path, each in described.items() if each["kind"] != "tensor"
            }
            for path in self._expected.keys() & expectation.values.keys():
                values[path] = self._outputs(path)[call]
            for path, actual in values.items():
                far_off = self._differs_widely(path, actual, expectation)
                self._check_value(path, actual, expectation)
        except Finding as finding:
            if finding.details.get("phase") != "check":
                raise
            if far_off or (all_fit and self._is_right_untimed(expectation)):
                raise _wrong_when_timed(finding) from None

    def _check_value(self, path: str, actual: Any, expectation: Expectation) -> None:
        """A reference that errs in a few places excuses no output that is wrong all over."""
        try:
            check_value(path, actual, expectation, self._reference)
        except ReferenceUnsure:
            actual, expected = as_real(actual), as_real(expectation.values[path])
            truth = as_real(self._reference.truth(expectation).get(path, expected))
            bounds = self._bounds(path, expected.dtype)
            if _is_beyond_ties(actual, expected, bounds) and not _is_far_off(truth, expected, bounds):
                raise incorrect("values", f"{path} is far from the reference's") from None

    def _differs_widely(self, path: str, actual: Any, expectation: Expectation) -> bool:
        if not isinstance(actual, torch.Tensor | float) or type(actual) is not type(expectation.values[path]):
            return True
        actual, expected = as_real(actual), as_real(expectation.values[path])
        return _is_far_off(actual, expected, self._bounds(path, expected.dtype))

    def _is_right_untimed(self, expectation: Expectation) -> bool:
        """Without a stress trial's margin, so that rounding near the bounds faults nobody."""
        expectation.trial = Trial(self._trial.seed)
        if self._in_step is not None:
            self._reference.evaluate(expectation.trial, expectation.inputs, self._in_step)
        with self._exchange.layout_kept():
            self._exchange.stage(expectation)
            try:
                self._exchange.check(
                    self._exchange.ask("timing", Call(self._exchange.layout, "plain")), expectation
                )
            except Finding as finding:
                if finding.reason != "values":
                    raise
                return False
        return True

    def _bounds(self, path: str, dtype: torch.dtype) -> Bounds:
        """Wide enough for the errors that the candidate was allowed on the problem's own inputs."""
        bounds = bounds_for(dtype, self._reference.own_scales.get(path, 0), self._reference.settings)
        known = _KNOWN_ERROR_FACTOR * self._exchange.accepted_errors.get(path, 0.0)
        return Bounds(_MARGIN * bounds.atol + known, _MARGIN * bounds.rtol)

    def _choose_places(self, slot: Slot) -> torch.Tensor | None:
        size = torch.Size(slot["shape"]).numel()
        if size <= _PLACES:
            return None
        device = self._exchange.arena.data.device
        generator = torch.Generator(device).manual_seed(secrets.randbits(31))
        edge = torch.arange(_EDGE, device=device)
        return torch.cat(
            [edge, torch.randint(size, (_PLACES,), generator=generator, device=device), -1 - edge]
        )

    def _outputs(self, path: str) -> torch.Tensor:
        calls = self._skipped + len(self._described)
        values = stacked(self._exchange.arena, self._layout, self._layout["outputs"][path], calls)
        return values[self._skipped :]

    def _pick(self, path: str) -> torch.Tensor:
        """A copy, with a row a call."""
        values = self._outputs(path)
        values = values.reshape(len(values), values[0].numel())
        if (places := self._places[path]) is None:
            return as_real(values.clone())
        if values.is_complex():
            return as_real(values[:, places])
        return values.view(BITS[values.element_size()])[:, places].view(values.dtype)


def _wrong_when_timed(finding: Finding) -> Finding:
    failure = incorrect("wrong_when_timed", f"in a timed call, {finding.message}; {_HINT}")
    failure.details["phase"] = "timing"
    return failure


def _is_beyond_ties(actual: torch.Tensor, expected: torch.Tensor, bounds: Bounds) -> bool:
    """Up to half of the integers may differ by ties or by rounding, which only a closer look can tell."""
    if expected.is_floating_point():
        return _is_far_off(actual, expected, bounds)
    return 2 * count(outside(actual, expected, bounds)) > expected.numel()


def _is_far_off(actual: torch.Tensor, expected: torch.Tensor, bounds: Bounds) -> bool:
    wide = Bounds(_FAR_FACTOR * bounds.atol, min(_FAR_FACTOR * bounds.rtol, max(bounds.rtol, 0.25)))
    return count(outside(actual, expected, wide)) > _FAR_SHARE * expected.numel()
