"""The worker's side of timing: a warm-up, then rounds that the judge prepares."""

from collections.abc import Callable
from typing import Any

from harness.protocol import worker as messages
from harness.runtime.arena import Arena
from harness.runtime.cuda_memory import DriverError
from harness.runtime.heap import keep_freed_memory, return_freed_memory
from harness.runtime.laid_out import LaidOut
from harness.runtime.scratch import times_by_place
from harness.runtime.signals import Signals
from harness.runtime.timed_inputs import TimedInputs
from harness.runtime.timer import Timer, launches_us, signal_nothing
from harness.stats import faster_half
from harness.worker import launch_sites
from harness.worker.stock import TimedStock


class TimedCalls:
    def __init__(self, device: str) -> None:
        self._device = device
        self._arena: Arena | None = None
        self._timer: Timer | None = None
        self._inputs: TimedInputs | None = None
        self._stock: TimedStock | None = None
        self._signals: list[Signals] = []  # the last are in use

    @property
    def instruments(self) -> list[object]:
        return [each for each in (self, self._timer, self._inputs) if each]

    def release(self) -> None:
        """Lets go of the model and the arena."""
        if self._timer and self._device == "cpu":
            return_freed_memory()
        self._arena = self._timer = self._inputs = None

    def warm_up(
        self, request: messages.WarmUp, model: Callable[..., Any], inputs: list[Any], arena: Arena
    ) -> messages.WarmedUp:
        if self._device == "cpu":
            keep_freed_memory()
        laid_out, self._arena = LaidOut(model, request.dense), arena
        self._timer = Timer(laid_out, inputs, self._device, request.warm_l2)
        found = self._timer.warm_up(request.restore, request.calls)
        self._stock = TimedStock()
        empty_us = faster_half(launches_us()) if self._device == "cuda" else 1.0
        return messages.WarmedUp(
            found.call_us, found.host_us, empty_us, found.peak_bytes, laid_out.has_converted
        )

    def prepare(self, request: messages.Prepare) -> None:
        assert self._timer and self._arena
        self._inputs = TimedInputs(self._arena, request.layout, request.trees, self._timer.inputs)
        self._timer.take_memory_back()

    def sample(self, request: messages.Sample) -> messages.Sampled:
        assert self._timer and self._inputs and self._stock
        with launch_sites.not_watching():
            times, late = self._timer.sample(self._inputs, request.delay_us)
        self._stock.note(self._inputs.storages)
        if request.is_rehearsal:
            self._stock = TimedStock()
        return messages.Sampled(times, late, self._inputs.described)

    def share_signals(self, fd: int) -> messages.Attached:
        try:
            self._signals.append(Signals(fd))
        except DriverError as error:
            return messages.Attached(str(error))
        return messages.Attached()

    def signal_nothing(self) -> None:
        signal_nothing(self._signals[-1])

    def call_signalled(self) -> messages.Sampled:
        assert self._timer and self._inputs
        with launch_sites.not_watching():
            self._timer.sample_signalled(self._inputs, self._signals[-1])
        return messages.Sampled([], [], self._inputs.described)

    def wall(self, request: messages.Wall) -> messages.WallTime:
        assert self._timer
        if self._device == "cuda":  # the CPU's pages are still there, and the judge would count touching them
            self._timer.take_memory_back()
        with launch_sites.not_watching():
            return messages.WallTime(self._timer.wall(request.count))

    def move_scratch(self, request: messages.MoveScratch) -> messages.TimesByPlace:
        assert self._timer
        with launch_sites.not_watching():
            return messages.TimesByPlace(times_by_place(self._timer, request.peak_bytes, request.delay_us))

    def take_made_ahead(self, paths: list[str]) -> int:
        """The timed calls since the last asking in which one of `paths` was there before."""
        stock, self._stock = self._stock, None
        return stock.count(paths) if stock else 0
