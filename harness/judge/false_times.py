"""Finds a time that cannot be true. Each function returns the reason in words, or None."""

import random
import statistics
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
_SHARE_OF_OVERHEAD, _SHARE_OF_CALLS = 0.25, 0.05
_SLOWEST_COPY_GBPS = {"cuda": 200, "cpu": 0.5}
_FLOOR_SHARE = 0.9
_RUINOUS_WAITING = 0.25
_PROBES = 16
_PROBE = "probe"  # left out like a stress, if it ends the CUDA context


def beyond_the_clock(rounds: Sequence[Round], time_us: float, copy_us: float) -> str | None:
    """Catches forged times: the worker took longer than `time_us` a call and the reference's overheads.

    A busy machine makes some rounds late, so one that was quick enough confirms the time. One in which the
    reference was held up does not. `copy_us` is allowed for each call.
    """
    hidden_us = []
    for each in rounds:
        alike = (other for other in rounds if other.delay_us == each.delay_us)
        usual = statistics.median_low(other.reference.overhead_us / other.calls for other in alike)
        overhead, claimed = min(each.reference.overhead_us, usual * each.calls), time_us * each.calls
        unexplained = each.candidate.elapsed_us - claimed - overhead
        slack = _MESSAGE_US + _SHARE_OF_OVERHEAD * overhead + _SHARE_OF_CALLS * claimed
        if unexplained <= slack + each.calls * copy_us:
            return None
        hidden_us.append(unexplained / each.calls)
    return f"on the judge's clock each call took about {min(hidden_us):.0f} us longer"


def on_busy_cores(waiting: float) -> str | None:
    """Threads that spin while one of them waits can make a call a hundred times as long."""
    if waiting < _RUINOUS_WAITING or torch.get_num_threads() == 1:
        return None
    return "other work kept the cores busy; end it, or set OMP_NUM_THREADS=1"


def copying_us(size: int, reference: Reference) -> float:
    """For outputs in an awkward layout. Copying them out is slow, and is no part of the call."""
    return size / _SLOWEST_COPY_GBPS[reference.setup.device] / 1e3


def wall_beyond_the_clock(wall_us: float, calls: int, elapsed_us: float) -> str | None:
    """Catches a patched wall clock. `elapsed_us` is the judge's time for the calls and their messages."""
    if elapsed_us <= (1 + _SHARE_OF_CALLS) * wall_us * calls:
        return None
    return f"on the judge's clock its `wall_us` is {elapsed_us / calls:.0f}, not {wall_us:.0f}"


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
