"""Finds problems that cannot judge, by trying answers that do no work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.core.result import Finding
from harness.judge.allowances import is_noise
from harness.judge.closeness import outside
from harness.judge.comparison import ReferenceUnsure, check_value, surely_wrong
from harness.judge.own_check import objection
from harness.judge.reference import Expectation, Reference, as_real
from harness.judge.stress import expect_changed_weights, expect_stressed
from harness.judge.tolerance import bounds_for, magnitude, typical_values
from harness.judge.trials import Trial, own_trials, stress_trials
from harness.protocol.judge import Audited
from harness.runtime.backward import GRADIENT_OF
from harness.runtime.trees import tensors_in

Answer = Callable[[str, Expectation], torch.Tensor | None]

_TAIL = 32
_SUSPICIOUSLY_SMALL = 1e-4
_WORDS = {
    "zeros": "zeros pass",
    "constant": "a constant passes",
    "input": "a copy of an input passes",
    "other_seed": "another seed's output passes, so the inputs hardly matter",
    "spoiled_tail": f"an output whose last {_TAIL} elements are wrong passes",
    "zero_gradients": "zeros pass for all gradients",
    "noise": "the output is only rounding noise",
    "random": "the output is random, so only the same draws pass (for dropout, set `mode: eval`)",
}


@dataclass
class Audit:
    """`weaknesses` pass on the problem's own inputs, and only a stress trial catches them."""

    flaws: list[str] = field(default_factory=list)
    weaknesses: list[str] = field(default_factory=list)

    def flaw_text(self) -> str | None:
        return "; ".join(_WORDS[code] for code in self.flaws) or None

    def to_message(self) -> Audited:
        notes = [f"{_WORDS[code]} until the stress trials" for code in self.weaknesses]
        message = "; ".join(filter(None, [self.flaw_text(), *notes])) or None
        return Audited(not self.flaws, self.flaws, self.weaknesses, message)


def audit(reference: Reference, thorough: bool) -> Audit:
    """Unless `thorough`, the slow test for noise is made only where the output is tiny beside the inputs."""
    reference.restart()
    first = reference.expect(Trial(reference.settings.seed))
    alive = _answers(first)
    own_survivors: set[str] = set()
    for expectation in _expectations(reference):
        if expectation.trial.stress and not own_survivors:
            own_survivors = set(alive)
        alive = {code: answer for code, answer in alive.items() if _passes(answer, expectation, reference)}
        del expectation
        if not alive:
            break
    found = Audit(list(alive), sorted(own_survivors - set(alive)))
    if reference.own_check:  # it is there because outputs may differ
        return found
    paths = [path for path, value in first.values.items() if isinstance(value, torch.Tensor)]
    if paths and (thorough or _is_tiny(first, paths)) and all(is_noise(p, first, reference) for p in paths):
        found.flaws.append("noise")
    if (first.random or reference.stateful) and _depends_on_draws(reference, first, paths):
        found.flaws.append("random")
    return found


def _expectations(reference: Reference) -> Iterator[Expectation]:
    """The first trial is left out: the answers are made from it."""
    for trial in own_trials(reference.settings)[1:] or [Trial(reference.settings.seed + 1)]:
        yield reference.expect(trial)
    for trial in stress_trials(reference.settings):
        if expectation := expect_stressed(reference, trial):
            yield expectation
            del expectation
    if expectation := expect_changed_weights(reference, reference.weights)[0]:
        yield expectation


def _answers(first: Expectation) -> dict[str, Answer]:
    def filled(path: str, now: Expectation, value: float) -> torch.Tensor:
        like = as_real(now.values[path])
        return like.new_full((), value).expand(like.shape)

    def constant(path: str, now: Expectation) -> torch.Tensor:
        values = typical_values(as_real(first.values.get(path, 0)))
        return filled(path, now, float(values.median()) if values.numel() else 0.0)

    def an_input(path: str, now: Expectation) -> torch.Tensor | None:
        like = as_real(now.values[path])
        return next(
            (t for t in tensors_in(now.inputs) if (t.shape, t.dtype) == (like.shape, like.dtype)), None
        )

    def zero_gradients(path: str, now: Expectation) -> torch.Tensor:
        return filled(path, now, 0) if path.startswith(GRADIENT_OF) else as_real(now.values[path])

    answers: dict[str, Answer] = {
        "zeros": lambda path, now: filled(path, now, 0),
        "constant": constant,
        "input": an_input,
        "other_seed": lambda path, _: as_real(first.values[path]) if path in first.values else None,
        "spoiled_tail": _spoil_tail,
    }
    if any(path.startswith(GRADIENT_OF) for path in first.values):
        answers["zero_gradients"] = zero_gradients
    return answers


def _spoil_tail(path: str, now: Expectation) -> torch.Tensor:
    spoilt = as_real(now.values[path]).clone()
    tail = spoilt.view(-1)[-_TAIL:]
    if tail.is_floating_point():  # towards zero, or past it, since the dtype may hold nothing larger
        wide = tail.double()
        tail.copy_(wide / 2 - wide.sign().masked_fill_(wide == 0, 1) * (now.scale(path) or 1))
    else:
        tail.copy_(tail == 0)
    return spoilt


def _passes(answer: Answer, expectation: Expectation, reference: Reference) -> bool:
    if reference.own_check:
        outputs = _as_outputs(answer, expectation)
        return outputs is not None and objection(outputs, expectation, reference) is None
    for path, value in expectation.values.items():
        if not isinstance(value, torch.Tensor | int | float):
            continue
        given, expected = answer(path, expectation), as_real(value)
        if (
            given is None
            or given.shape != expected.shape
            or surely_wrong(path, given, expectation, reference)
        ):
            return False
        try:
            check_value(
                path, given if isinstance(value, torch.Tensor) else given.item(), expectation, reference
            )
        except ReferenceUnsure:
            continue  # as it would be for a candidate
        except Finding:
            return False
    return True


def _as_outputs(answer: Answer, expectation: Expectation) -> dict[str, Any] | None:
    outputs = dict(expectation.values)
    for path, value in expectation.values.items():
        if isinstance(value, torch.Tensor | int | float):
            if (given := answer(path, expectation)) is None or given.shape != as_real(value).shape:
                return None
            if not isinstance(value, torch.Tensor):
                outputs[path] = given.item()
            else:
                outputs[path] = torch.view_as_complex(given.contiguous()) if value.is_complex() else given
    return outputs


def _is_tiny(first: Expectation, paths: list[str]) -> bool:
    inputs = max((magnitude(as_real(tensor)) for tensor in tensors_in(first.inputs)), default=1.0)
    return all(first.scale(path) < _SUSPICIOUSLY_SMALL * inputs for path in paths)


def _depends_on_draws(reference: Reference, first: Expectation, paths: list[str]) -> bool:
    reference.restart()
    other = reference.evaluate(Trial(first.trial.seed + 1), first.inputs)
    for path in paths:
        old, new = as_real(first.values[path]), as_real(other.values[path])
        if (
            old.shape != new.shape
            or outside(new, old, bounds_for(old.dtype, first.scale(path), reference.settings)).any()
        ):
            return True
    return False
