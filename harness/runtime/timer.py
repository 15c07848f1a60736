"""Times a call. The reference and the candidate both go through this code; docs/timing.md has the method."""

import contextlib
import gc
import os
import random
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from harness.runtime import heap, torch_private
from harness.runtime.cuda_memory import reserved_bytes, reset_persisting_l2
from harness.runtime.signals import Signal, Signals
from harness.runtime.threads import wake_threads
from harness.runtime.trees import raw_bytes, tensors_in

# Bound now, before a candidate can replace them.
_clock = time.perf_counter
_Event, _synchronize, _spin = torch_private.Event, torch_private.synchronize, torch_private.spin
_current_stream, _set_stream, _sum = torch.cuda.current_stream, torch.cuda.set_stream, torch.sum
_properties = torch.cuda.get_device_properties

_WARM_UP_S = 0.003
_LARGE_BYTES = 2**28
_MOST_EXTRA_LAUNCHES = 4
_LAUNCH_SAMPLES, _LAUNCH_DELAY_US = 64, 100
FIRST_DELAY_US = 600  # a process that has just been woken is slow
_dice = random.Random()  # the global one is seeded before each call
_CLOCK_MARGIN = 1.25  # for a GPU that runs above the clock that it states


class WarmUp(NamedTuple):
    """Rough times of one call: on the wall clock, and until it returns. Memory is what it allocates."""

    call_us: float
    host_us: float
    peak_bytes: int


class Samples(NamedTuple):
    """A call is late if the GPU reached it before the host had queued it all. It may then hold host time."""

    times_us: list[float]
    late: list[bool]

    @property
    def on_time_us(self) -> list[float]:
        """Or all of them, for a call that is always late, as one that waits for the GPU is."""
        return [us for us, late in zip(self.times_us, self.late, strict=True) if not late] or self.times_us


class Calls:
    """What surrounds each of `count` timed calls. Here, nothing."""

    def __init__(self, count: int) -> None:
        self.count = count

    def begin(self) -> None: ...

    def load(self, call: int, inputs: list[Any]) -> list[Any]:
        """Comes before the delay, and gives the call's arguments."""
        return inputs

    def unlock(self) -> None:
        """Comes after the delay. Work that does not wait for the stream runs before this."""

    def keep(self, call: int, output: Any, stream: torch.cuda.Stream | None = None) -> None:
        """Comes right after the stop event, on `stream`: a call that has left it is not waited for."""

    def note(self, output: Any) -> None:
        """Comes last, and queues nothing."""

    def end(self) -> None: ...


@cache
def _flush_buffer() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return torch.zeros(3 * l2_bytes // 4, dtype=torch.float32, device="cuda")


def flush_l2() -> None:
    _sum(_flush_buffer())  # a flush that wrote would leave dirty lines for the call to evict


@cache
def _cycles_per_us() -> float:
    """At the GPU's highest clock, so that a delay is never shorter than meant.

    CUDA gives only the typical clock. The supervisor has the highest from NVML, where that gives one.
    """
    highest_mhz = int(os.environ.get("KERNELGAUGE_GPU_MHZ") or 0)
    return _CLOCK_MARGIN * (highest_mhz or _properties(0).clock_rate / 1e3)


def delay(microseconds: float) -> None:
    """Keeps the stream busy, so that the host gets ahead of it."""
    _spin(int(microseconds * _cycles_per_us()))


@cache
def launches_us() -> list[float]:
    """What an empty kernel reads in this process. CUDA contexts differ in that by up to 0.2 us."""
    timer = Timer(lambda: delay(0), [], "cuda", warm_l2=False)
    return timer.sample(Calls(_LAUNCH_SAMPLES), _LAUNCH_DELAY_US).on_time_us


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def as_if_timed(work: Callable[[], Any], device: str) -> Any:
    """For a call that must show what timed calls do, so that the timer's traces do not tell it from those."""
    results = []
    Timer(lambda: results.append(work()), [], device, warm_l2=True).sample(Calls(1), 0)
    return results.pop()


def signal_nothing(signals: Signals) -> None:
    stream = _current_stream().cuda_stream
    signals.queue_wait(stream, Signal.START)
    signals.set(Signal.READY, 1)  # first, since loading a kernel waits for the stream
    delay(0)
    signals.queue_set(stream, Signal.STOP)
    _synchronize()


class Timer:
    def __init__(self, model: Callable[..., Any], inputs: list[Any], device: str, warm_l2: bool) -> None:
        self.inputs = inputs
        self._model = model
        self._on_gpu = device == "cuda"
        self._is_cold = self._on_gpu and not warm_l2
        self.flush()  # so that its buffer does not count as the call's memory
        self._shapes = [(t, t.shape, t.stride()) for t in tensors_in(inputs)]
        self._peak_bytes = self._reserved_bytes = self._heap_bytes = 0

    def warm_up(self, restore: bool, calls: int | None) -> WarmUp:
        """Makes `calls` calls, or as many as it takes to settle. `restore` undoes their work in place."""
        saved = [(raw_bytes(t), raw_bytes(t).clone()) for t in tensors_in(self.inputs)] if restore else []
        host: list[float] = []
        whole: list[float] = []
        if not self._on_gpu:
            wake_threads()
        held = self._start_counting_memory()
        while len(whole) < (calls or 2) or (not calls and sum(whole[1:]) < _WARM_UP_S):
            self._restore_shapes()
            for live, first in saved:
                live.copy_(first)
            self._finish()
            started = _clock()
            self._model(*self.inputs)
            host.append(_clock() - started)
            self._finish()
            whole.append(_clock() - started)
            if not calls and whole[0] > 100 * _WARM_UP_S:  # the checks have run it already, and it is slow
                break
        if self._on_gpu:
            self._peak_bytes, self._reserved_bytes = (
                torch.cuda.max_memory_allocated() - held,
                reserved_bytes(),
            )
        else:
            self._heap_bytes = max(heap.resident_bytes() - held, 0)
        return WarmUp(min(whole) * 1e6, sorted(host)[(len(host) - 1) // 2] * 1e6, self._peak_bytes)

    def take_memory_back(self, reused: bool = False) -> None:
        """After it was given up, or `reused` for other tensors: asking the driver must not be timed."""
        if not self._on_gpu:
            heap.have_pages_ready(self._heap_bytes)
        elif (reused and self._peak_bytes > _LARGE_BYTES) or reserved_bytes() < self._reserved_bytes:
            with contextlib.suppress(torch.OutOfMemoryError):  # the call may still fit
                torch.empty(self._peak_bytes + self._peak_bytes // 8, dtype=torch.uint8, device="cuda")

    def sample(self, calls: Calls, delay_us: float) -> Samples:
        with _uncollected():
            calls.begin()
            times = self._sample_gpu(calls, delay_us) if self._on_gpu else self._sample_cpu(calls)
            calls.end()
            return times

    def sample_signalled(self, calls: Calls, signals: Signals) -> None:
        """For the last call, the judge writes the inputs, flushes L2 and holds the clock.

        Any before it rehearse the host's part, which takes several times as long when it is cold.
        """
        with _uncollected():
            handle = (stream := _current_stream()).cuda_stream
            for call in range(calls.count):
                self._restore_shapes()
                inputs = calls.load(call, self.inputs)
                if call < calls.count - 1:
                    calls.unlock()
                    end = Signal.UNREAD
                else:
                    _synchronize()
                    signals.queue_wait(handle, Signal.START)
                    signals.set(Signal.READY, 1)
                    end = Signal.STOP
                output = self._model(*inputs)
                calls.keep(call, output, stream)
                signals.queue_set(handle, end)
                _set_stream(stream)
                calls.note(output)
                del output
            calls.end()

    def flush(self) -> None:
        if self._is_cold:
            flush_l2()

    def wall(self, count: int) -> float:
        """Microseconds a call when `count` are made back to back, launch cost included."""
        self._finish()
        started = _clock()
        for _ in range(count):
            self._restore_shapes()
            self._model(*self.inputs)
        self._finish()
        return (_clock() - started) / count * 1e6

    def _sample_gpu(self, calls: Calls, delay_us: float) -> Samples:
        stream, late = _current_stream(), []
        pairs = [(_Event(enable_timing=True), _Event(enable_timing=True)) for _ in range(calls.count)]
        for call, (start, stop) in enumerate(pairs):
            self._restore_shapes()
            inputs = calls.load(call, self.inputs)
            if self._is_cold:
                _synchronize()  # the reset takes effect at once, and not in the stream's order
                reset_persisting_l2()
            delay(delay_us if call else max(delay_us, FIRST_DELAY_US))  # the host queues the call meanwhile
            # Every few launches one takes a microsecond longer. In a fixed rhythm that could always be ours.
            for _ in range(_dice.randint(0, _MOST_EXTRA_LAUNCHES)):
                delay(0)
            calls.unlock()
            self.flush()
            start.record(stream)
            output = self._model(*inputs)
            stop.record(stream)
            late.append(start.query())
            calls.keep(call, output, stream)
            _set_stream(stream)
            calls.note(output)
            del output
        _synchronize()
        return Samples([start.elapsed_time(stop) * 1e3 for start, stop in pairs], late)

    def _sample_cpu(self, calls: Calls) -> Samples:
        times = []
        wake_threads()
        for call in range(calls.count):
            self._restore_shapes()
            inputs = calls.load(call, self.inputs)
            calls.unlock()
            started = _clock()
            output = self._model(*inputs)
            times.append((_clock() - started) * 1e6)
            calls.keep(call, output)
            calls.note(output)
            del output
        return Samples(times, [False] * len(times))

    def _start_counting_memory(self) -> int:
        if not self._on_gpu:
            return heap.resident_bytes()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def _restore_shapes(self) -> None:
        """After `t_` or `squeeze_`."""
        for tensor, shape, strides in self._shapes:
            if tensor.shape != shape or tensor.stride() != strides:
                tensor.as_strided_(shape, strides)

    def _finish(self) -> None:
        if self._on_gpu:
            _synchronize()
