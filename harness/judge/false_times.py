"""Finds a time that cannot be true. Each function returns the reason in words, or None."""

import random
from collections.abc import Sequence

import torch

from harness.core.result import Finding
from harness.judge.closeness import outside
from harness.judge.reference import Expectation, Reference, as_real
from harness.judge.rounds import Round
from harness.judge.stress import check_context
from harness.judge.tolerance import bounds_for
from harness.judge.trials import Trial
from harness.runtime.trees import count_bytes, tensors_in
from harness.system.gpu_state import peak_gbps

_MESSAGE_US = 1000
_SLACK_SHARE = 0.25
# Copying out an output with an awkward layout is slow, and is no part of the call.
_SLOWEST_COPY_GBPS = {"cuda": 200, "cpu": 0.5}
_FLOOR_SHARE = 0.9
_PROBES = 16
_PROBE = "probe"  # left out like a stress, if it ends the CUDA context


def beyond_the_clock(rounds: Sequence[Round], output_bytes: int, device: str) -> str | None:
    """Catches a patched timer: the worker took longer than its times and the reference's overheads explain.

    A busy machine makes some rounds late, so one that was on time clears the candidate.
    """
    hidden_us = []
    for each in rounds:
        claimed, calls = sum(each.candidate.samples.times_us), len(each.candidate.samples.times_us)
        overhead = each.reference.elapsed_us - sum(each.reference.samples.times_us)
        unexplained = each.candidate.elapsed_us - claimed - overhead
        copying = calls * output_bytes / _SLOWEST_COPY_GBPS[device] / 1e3
        if unexplained <= _MESSAGE_US + _SLACK_SHARE * (claimed + overhead) + copying:
            return None
        hidden_us.append(unexplained / calls)
    return f"on the judge's clock each call took about {min(hidden_us):.0f} us longer"


def below_the_floor(time_us: float, reference_us: float, reference: Reference, trial: Trial) -> str | None:
    """Catches a time in which the memory could not deliver the inputs and take the outputs.

    A reference that works in place, or beats the floor itself, shows that not all those bytes must move.
    """
    if reference.setup.device != "cuda" or reference.in_place or not (gbps := peak_gbps()):
        return None
    cached, output_bytes = torch.cuda.get_device_properties(0).L2_cache_size, reference.output_bytes

    def floor_us(input_bytes: int) -> float:
        if reference.settings.warm_l2:
            return (input_bytes + output_bytes - cached) / gbps / 1e3
        return (input_bytes + max(output_bytes - cached, 0)) / gbps / 1e3

    if time_us >= _FLOOR_SHARE * floor_us(reference.input_bytes):
        return None
    expectation = reference.expect(trial)
    inputs = tensors_in(expectation.inputs)
    large = [each for each in inputs if count_bytes(each) * 10 * len(inputs) > reference.input_bytes]
    floor = floor_us(count_bytes([each for each in large if _is_needed_whole(each, expectation, reference)]))
    if not time_us < _FLOOR_SHARE * floor <= reference_us:
        return None
    return f"at this GPU's peak of {gbps:.0f} GB/s, moving the data takes {floor:.3g} us"


def _is_needed_whole(tensor: torch.Tensor, expectation: Expectation, reference: Reference) -> bool:
    """A right kernel may skip rows that are not gathered, a triangle of zeros, or what a mask hides."""
    usable = reference.repeatable and _PROBE not in reference.left_out
    if not (usable and tensor.is_floating_point() and tensor.is_contiguous()):
        return False
    flat, huge = tensor.view(-1), torch.finfo(tensor.dtype).max / 16
    for place in random.Random(0).choices(range(flat.numel()), k=_PROBES):
        original = flat[place].clone()
        try:
            if original == 0 or not any(
                _moves_an_output(flat, place, value, expectation, reference) for value in (huge, -huge)
            ):
                return False
        finally:
            flat[place] = original
    return True


def _moves_an_output(
    flat: torch.Tensor, place: int, value: float, expectation: Expectation, reference: Reference
) -> bool:
    flat[place] = value
    try:
        values = reference.evaluate(expectation.trial, expectation.inputs).values
    except Finding:
        check_context(_PROBE)
        return False
    for path, old in expectation.values.items():
        if isinstance(old, torch.Tensor) and isinstance(new := values.get(path), torch.Tensor):
            old, new = as_real(old), as_real(new)
            bounds = bounds_for(old.dtype, expectation.scale(path), reference.settings)
            if old.shape != new.shape or outside(new, old, bounds).any():
                return True
    return False
