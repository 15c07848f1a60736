"""Stress trials. A candidate that fails only these is fragile."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from harness.core.errors import suggest
from harness.core.result import Finding, Status
from harness.judge import weights
from harness.judge.closeness import count_not_finite
from harness.judge.reference import Expectation, Reference
from harness.judge.trials import SMALL, Trial, stressed
from harness.runtime.pairing import mark_parameters
from harness.runtime.trees import tensors_in
from harness.runtime.weights import named_weights


class JudgeSpoilt(Exception):
    """The reference tripped a device-side assertion on this stress, which ends a CUDA context."""

    def __init__(self, stress: str) -> None:
        super().__init__(stress)
        self.stress = stress


def expect_stressed(reference: Reference, trial: Trial, model: object = None) -> Expectation | None:
    """None for a trial that changes nothing, or on which the reference itself breaks down."""
    assert trial.stress
    if trial.stress in reference.left_out:
        return None
    if kept := reference.recall(trial):
        return kept
    inputs = _draw_stressed(reference, trial, model)
    expectation = None
    try:
        expectation = None if inputs is None else reference.evaluate(trial, inputs, model)
    except Finding:
        check_context(trial.stress)
    if expectation is None or count_not_finite(tensors_in(expectation.values)) > reference.not_finite:
        if model is None:
            reference.left_out.add(trial.stress)
        return None
    # A stress looks for wrong logic, so it never asks for more absolute precision than the problem does.
    share = SMALL if trial.stress == "small" else 1.0
    expectation.least_scales = {path: share * scale for path, scale in reference.own_scales.items()}
    return expectation if model is not None else reference.keep(expectation)


def _draw_stressed(reference: Reference, trial: Trial, model: object) -> list[Any] | None:
    assert trial.stress
    inputs = reference.draw(trial.seed)
    if model is None:
        return _stressed(reference, inputs, trial.stress)
    if reference.setup.backward:  # a parameter under another name is found by its values, which are new
        inputs[-1]["parameters"] = mark_parameters(model, inputs[-1]["parameters"])
    if "signed" in reference.left_out:
        return inputs
    return _stressed(reference, inputs, "signed") or inputs  # a slope may act on negatives only


def _stressed(reference: Reference, inputs: list[Any], stress: str) -> list[Any] | None:
    """Gradients are linear in the upstream ones, so scaling those would show nothing. They get spikes."""
    count = len(inputs) - reference.setup.backward
    domains = _domains(reference, count)
    if reference.setup.backward and stress == "spikes":
        return stressed(inputs, stress, [*domains, None])
    changed = stressed(inputs[:count], stress, domains)
    return changed and [*changed, *inputs[count:]]


def expect_changed_weights(
    reference: Reference, theirs: weights.Summary
) -> tuple[Expectation | None, dict[str, torch.Tensor]]:
    """Catches a weight that is ignored because it starts as ones or zeros. Also gives the worker's."""
    seed = reference.settings.seed
    for_us, for_them = weights.change_defaults(reference.model, reference.weights, theirs, seed)
    if not for_us or not reference.settings.stress:
        return None, {}
    model = reference.fresh_model()
    for name, weight in named_weights(model).items():
        if name in for_us:
            weight.data.copy_(for_us[name].view(weight.shape))
    return expect_stressed(reference, Trial(seed, "weights"), model), for_them


def check_context(stress: str) -> None:
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            raise JudgeSpoilt(stress) from None


def _domains(reference: Reference, count: int) -> list[Sequence[float] | None]:
    domain = reference.settings.domain
    if not domain:
        return [None] * count
    model = reference.model.model if reference.setup.backward else reference.model
    names = list(inspect.signature(getattr(model, "forward", model)).parameters)[:count]
    keys = [{str(index), *names[index : index + 1]} for index in range(count)]
    for key in domain:
        if not any(key in each for each in keys):
            message = f"{reference.setup.reference}: domain names no input '{key}'. {suggest(key, names)}"
            raise Finding(Status.PROBLEM_ERROR, "bad_domain", message, phase="reference")
    return [next((domain[key] for key in each if key in domain), None) for each in keys]
