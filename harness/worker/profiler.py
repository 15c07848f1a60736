"""Records what the GPU runs in one call of a candidate.

The calls are the timer's, in the worker that was timed, so they are warm and autotuned. Their kernels add up
to a little less than `time_us`, which also holds the start of the first and the gaps between them. Recording
slows launches, so the host's span is longer than it is otherwise. Spills are read from the machine code of
the candidate's kernels, and are not known for a library's.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from harness.core.profile import MAX_LAUNCHES, MAX_NAME, Call, Launch, Multiprocessors, Recording
from harness.languages.cubin import Unreadable
from harness.protocol.worker import Profiled, Record
from harness.runtime.timer import Calls, Timer
from harness.runtime.trees import raw_bytes, tensors_in
from harness.worker import cupti, gpu_kernels, launch_sites, resources

_MOST_CALLS = 9
_FEWEST_REGISTERS = 16  # that a launch is given
_BUDGET_S = 0.2
_ENQUEUE_US, _LONGEST_DELAY_US = 500, 20_000


class Observed(NamedTuple):
    """One call: its start and end on the host, by CUPTI's clock, and its own activities."""

    began: int
    returned: int
    activities: list[cupti.Activity]


def record(model: Callable[..., Any], inputs: list[Any], request: Record, libraries: list[str]) -> Profiled:
    try:
        timed, plain, launched = _observe(model, inputs, request.warm_l2, request.restore)
    except cupti.Unavailable as error:
        return Profiled(None, [f"no kernel was recorded: {error}"])
    gpu = torch.cuda.get_device_properties(0)
    calls, notes = describe([timed, plain], libraries, launched, (gpu.major, gpu.minor))
    multiprocessors = Multiprocessors(
        gpu.multi_processor_count,
        gpu.max_threads_per_multi_processor,
        gpu.regs_per_multiprocessor,  # type: ignore[attr-defined]  # missing from the stubs only
        gpu.shared_memory_per_multiprocessor,
    )
    return Profiled(Recording(calls[0], calls[1], multiprocessors), notes)


def _observe(
    model: Callable[..., Any], inputs: list[Any], warm_l2: bool, restore: bool
) -> tuple[Observed, Observed, resources.Describe]:
    """A usual one among the timer's calls, a plain call, and what describes the kernels that it launches."""
    recorder, host = cupti.recorder(), [0, 0]
    mark = torch.zeros(1, dtype=torch.int32, device="cuda").neg_  # a kernel that the timer has no use for
    saved = [(raw_bytes(each), raw_bytes(each).clone()) for each in tensors_in(inputs)] if restore else []

    def marked(*arguments: Any) -> Any:
        mark()
        began = recorder.now()
        output = model(*arguments)
        host[:] = began, recorder.now()
        return output

    def observe(make_call: Callable[[], object]) -> Observed:
        for live, first in saved:
            live.copy_(first)
        make_call()
        return Observed(host[0], host[1], after_marker(recorder.collect(), marker))

    timer = Timer(marked, inputs, "cuda", warm_l2)
    recorder.start()
    try:
        mark()
        marker = next((each.kernel for each in recorder.collect() if each.kernel), None)
        with resources.launches() as launched, launch_sites.watching():
            observe(lambda: timer.wall(1))
        warm = observe(lambda: timer.wall(1))
        delay_us = min(2 * (warm.returned - warm.began) / 1e3 + _ENQUEUE_US, _LONGEST_DELAY_US)
        calls: list[Observed] = []
        deadline = time.monotonic() + _BUDGET_S
        while not calls or (len(calls) < _MOST_CALLS and time.monotonic() < deadline):
            calls.append(observe(lambda: timer.sample(Calls(1), delay_us)))
        plain = observe(lambda: timer.wall(1))
    finally:
        recorder.stop()
    calls.sort(key=_span)
    return calls[len(calls) // 4], plain, launched  # the middle of the faster half


def after_marker(activities: list[cupti.Activity], marker: str | None) -> list[cupti.Activity]:
    """Without what the timer ran first. It uses one stream, so all work on the others is the call's."""
    ordered = sorted(activities, key=lambda each: each.start)
    at = next((at for at, each in enumerate(ordered) if each.kernel and each.kernel == marker), None)
    if at is None:
        raise cupti.Unavailable("CUPTI lost the kernel that marks the call")
    return [each for each in ordered[:at] if each.stream != ordered[at].stream] + ordered[at + 1 :]


def _span(call: Observed) -> int:
    end = max((each.start + each.nanoseconds for each in call.activities), default=0)
    return end - min((each.start for each in call.activities), default=0)


def _key(symbol: str | None, registers: int | None) -> tuple[str | None, int]:
    """Kernels of one name are told apart by their registers."""
    return symbol, max(registers or 0, _FEWEST_REGISTERS)


def describe(
    calls: list[Observed], libraries: list[str], launched: resources.Describe, capability: tuple[int, int]
) -> tuple[list[Call], list[str]]:
    """The calls with all that is known of their kernels, and notes on what is not."""
    symbols = {each.kernel for call in calls for each in call.activities if each.kernel}
    labels = {symbol: gpu_kernels.label(symbol) for symbol in symbols}
    notes, own = [], None
    try:
        own = gpu_kernels.own_among(symbols, libraries)
    except cupti.Unavailable as error:
        notes.append(f"whose kernels ran is not known: {error}")
    local = {}  # CUPTI's own figure for local memory is not to be relied on
    try:
        for kernel in resources.in_libraries(libraries, capability) + launched(capability):
            local[_key(kernel.symbol, kernel.registers)] = kernel.local_bytes
    except Unreadable as error:
        notes.append(f"the spills of its kernels are not known: {error}")
    if (most := max(len(call.activities) for call in calls)) > MAX_LAUNCHES:
        notes.append(f"only the first {MAX_LAUNCHES} of the call's {most} launches are counted")

    def launch(activity: cupti.Activity, began: int) -> Launch:
        found = Launch(
            activity.transfer,
            "fill" if activity.transfer == "memset" else "copy",
            start_us=(activity.start - began) / 1e3 if activity.start else None,
            time_us=activity.nanoseconds / 1e3 if activity.start else None,
            stream=activity.stream,
        )
        if not (symbol := activity.kernel) or not (shape := activity.shape):
            return replace(found, moved_bytes=activity.moved_bytes)
        return replace(
            found,
            name=labels[symbol],
            kind="kernel",
            symbol=symbol[:MAX_NAME],
            own=None if own is None else symbol in own,
            local_bytes=local.get(_key(symbol, shape.registers)),
            **shape._asdict(),
        )

    return [
        Call((returned - began) / 1e3, [launch(each, began) for each in activities[:MAX_LAUNCHES]])
        for began, returned, activities in calls
    ], notes
