"""Times a worker's call from the judge: as the time for which the GPU is away from the judge's own stream.

The judge writes the inputs, hands the GPU over, and looks at the outputs as soon as it has the GPU back.
So whatever the worker claims, all work that depends on the inputs lies between the judge's two events.

This rests on the kernels of two CUDA contexts never running at once. Handing the GPU over and back takes
about 290 us on an H200, steady within 2 us, and is taken off. Very small kernels then read up to 5 us less
than on their own events.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from harness.protocol.link import WorkerLink
from harness.protocol.worker import Release, ShareSignals, SignalledNothing
from harness.runtime.arena import Arena
from harness.runtime.cuda_memory import DriverError
from harness.runtime.signals import Signal, Signals
from harness.runtime.timer import delay, flush_l2

T = TypeVar("T")

_EMPTY_CALLS = 4
_EMPTY_DELAY_US = 100
_WRITE_SHARE, _WRITE_US = 1.1, 10  # how much longer than usual writing the inputs may take


class OutsideClock:
    """One for the judge's life. It can be used with a worker once `meet` has returned True."""

    def __init__(self) -> None:
        self._signals: Signals | None = None
        self._switch_us = math.inf

    def meet(self, link: WorkerLink) -> bool:
        """Call it before the worker loads a candidate, which could lie about all that is found here."""
        try:
            if self._signals is None and _can_share_gpu_memory(link):
                self._signals = Signals()
        except DriverError:
            return False
        if self._signals is None or link.ask("import", ShareSignals(), [self._signals.fd]).refusal:
            return False
        self._switch_us = math.inf
        flush_l2()  # makes its buffer, for which nobody has to stand still
        with link.quiet():
            self.calibrate(link, flush_l2)
        return True

    def calibrate(self, link: WorkerLink, flush: Callable[[], None]) -> None:
        """Times handing the GPU over and back, which a cold L2 slows. It can only lower the figure."""
        duration_us(flush)  # loading a kernel behind a wait would never end
        for _ in range(_EMPTY_CALLS):
            with self._handed_over(_EMPTY_DELAY_US, flush) as events:
                link.ask(link.phase, SignalledNothing())
            self._switch_us = min(self._switch_us, _between(events[1], events[2]))

    def time(
        self, delay_us: float, write: Callable[[], None], usual_us: float, call: Callable[[], T]
    ) -> tuple[float, T]:
        """`write` makes the inputs valid, in `usual_us`. `call` queues what follows, and asks the worker.

        A kernel that waits for the inputs could get a turn while they are written, so a delay there counts.
        """
        with self._handed_over(delay_us, write) as (begun, started, stopped):
            answer = call()
        stolen_us = max(_between(begun, started) - _WRITE_SHARE * usual_us - _WRITE_US, 0)
        return _between(started, stopped) - self._switch_us + stolen_us, answer

    @contextlib.contextmanager
    def _handed_over(self, delay_us: float, write: Callable[[], None]) -> Iterator[list[torch.cuda.Event]]:
        signals, stream = self._signals, torch.cuda.current_stream().cuda_stream
        assert signals
        begun, started, stopped = events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        signals.set_all(0)
        try:
            signals.queue_wait(stream, Signal.READY)
            delay(delay_us)  # the worker's host queues the call meanwhile
            begun.record()
            write()
            started.record()
            signals.queue_set(stream, Signal.START)
            signals.queue_wait(stream, Signal.STOP)
            delay(0)  # which cannot run beside a kernel of the worker's
            stopped.record()
            yield events
        finally:
            signals.set_all(1)
            torch.cuda.synchronize()


def duration_us(work: Callable[[], None]) -> float:
    """On the GPU, for work that is quickly queued."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    delay(2 * _EMPTY_DELAY_US)
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return _between(start, stop)


def _between(start: torch.cuda.Event, stop: torch.cuda.Event) -> float:
    return float(start.elapsed_time(stop)) * 1e3


def _can_share_gpu_memory(link: WorkerLink) -> bool:
    with contextlib.closing(Arena(1, "cuda")) as arena:
        if not arena.is_on_gpu or link.ask("import", arena.describe(), [arena.fd]).refusal:
            return False
        link.ask("import", Release())
        return True
