"""Times a call. The reference and the candidate both go through this code; docs/timing.md has the method."""

import gc
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from harness.runtime.trees import raw_bytes, tensors_in

# Bound now, before a candidate can replace them.
_clock = time.perf_counter
_Event: Any = torch.cuda.Event
_synchronize = torch.cuda.synchronize

_WARM_UP_S = 0.003
_MAX_DELAY_US = 20_000
_ENQUEUE_US = 60  # what the flush, the delay and the events cost the host
_CYCLES_PER_US = 2500  # above any GPU's clock, so that a delay is never shorter than meant


@cache
def _flush_buffer() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return torch.zeros(3 * l2_bytes // 4, dtype=torch.float32, device="cuda")


class Timer:
    """With `restore`, inputs get their first values back before each call, for models that work in place."""

    def __init__(self, model: Callable[..., Any], inputs: list[Any], device: str, restore: bool) -> None:
        self._call: Callable[[], Any] = lambda: model(*inputs)
        self._on_gpu = device == "cuda"
        self._saved = [(raw_bytes(t), raw_bytes(t).clone()) for t in tensors_in(inputs)] if restore else []
        self._shapes = [(t, t.shape, t.stride()) for t in tensors_in(inputs)]
        self._host_us = 0.0
        self._reserved_bytes = 0
        self.last_output: Any = None

    def warm_up(self) -> float:
        """Runs the call until it has settled, and returns roughly how many microseconds it takes."""
        host: list[float] = []
        whole: list[float] = []
        while len(whole) < 2 or sum(whole[1:]) < _WARM_UP_S:
            self._restore()
            self._finish()
            started = _clock()
            self._call()
            host.append(_clock() - started)
            self._finish()
            whole.append(_clock() - started)
            if whole[0] > 100 * _WARM_UP_S:  # the checks have run it already, and it is slow
                break
        self._host_us = sorted(host)[(len(host) - 1) // 2] * 1e6
        self._reserved_bytes = torch.cuda.memory_reserved() if self._on_gpu else 0
        return min(whole) * 1e6

    def sample(self, count: int) -> list[float]:
        """The microseconds of `count` single calls."""
        gc.disable()
        try:
            return self._sample_gpu(count) if self._on_gpu else self._sample_cpu(count)
        finally:
            gc.enable()

    def wall(self, count: int) -> float:
        """Microseconds a call when `count` are made back to back, launch cost included."""
        self.last_output = None
        self._finish()
        started = _clock()
        for _ in range(count):
            self._call()
        self._finish()
        elapsed = _clock() - started
        self._restore()
        self._finish()
        return elapsed / count * 1e6

    def _sample_gpu(self, count: int) -> list[float]:
        if torch.cuda.memory_reserved() < self._reserved_bytes:
            self._restore()
            self._call()  # memory was given back between rounds, and taking it again must not be timed
        flush = _flush_buffer()
        delay = int(min(1.5 * self._host_us + _ENQUEUE_US, _MAX_DELAY_US) * _CYCLES_PER_US)
        pairs = [(_Event(enable_timing=True), _Event(enable_timing=True)) for _ in range(count)]
        for start, stop in pairs:
            self.last_output = None
            self._restore()
            flush.sum()  # a flush that wrote would leave dirty lines for the call to evict
            torch.cuda._sleep(delay)  # the host queues the whole call meanwhile
            start.record()
            self.last_output = self._call()
            stop.record()
        _synchronize()
        self._reserved_bytes = torch.cuda.memory_reserved()
        return [start.elapsed_time(stop) * 1e3 for start, stop in pairs]

    def _sample_cpu(self, count: int) -> list[float]:
        times = []
        for _ in range(count):
            self.last_output = None
            self._restore()
            started = _clock()
            self.last_output = self._call()
            times.append((_clock() - started) * 1e6)
        return times

    def _restore(self) -> None:
        for live, saved in self._saved:
            live.copy_(saved)
        for tensor, shape, strides in self._shapes:
            if (tensor.shape, tensor.stride()) != (shape, strides):  # after `t_` or `squeeze_`
                tensor.as_strided_(shape, strides)

    def _finish(self) -> None:
        if self._on_gpu:
            _synchronize()
