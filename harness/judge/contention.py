"""Waits until nothing else uses the device or its memory, since that would lengthen a timed call."""

import contextlib
import math
import os
import statistics
import threading
import time
from pathlib import Path

import torch

from harness.runtime.threads import wake_threads
from harness.runtime.timer import delay, flush_l2
from harness.system.processes import state_of

_QUICK_S = 0.0005  # beside a busy context, a launch waits for a time slice of about 2 ms
_QUICK_IN_A_ROW = 2
_IDLE_PATIENCE_S, _MEMORY_PATIENCE_S = 2, 0.4
_THREADS_PATIENCE_S = 0.03
_WAKING_NS, _ALL_THREADS_S = 10**6, 0.04
_READS, _READ_DELAY_US, _SLOWER = 4, 100, 1.07

_fastest_read_us = math.inf


class Contention:
    """For one row. It does not wait twice in vain."""

    def __init__(self) -> None:
        self.stayed_busy = self._stayed_slow = self._kept_spinning = False

    def await_calm(self) -> None:
        self.stayed_busy = self.stayed_busy or not await_idle()
        self._stayed_slow = self._stayed_slow or self.stayed_busy or not _await_bandwidth()

    def await_own_threads(self) -> None:
        """OpenMP's threads spin for milliseconds after their work, on cores that the worker needs."""
        deadline = time.perf_counter() + _THREADS_PATIENCE_S
        while not self._kept_spinning and _other_threads_run():
            time.sleep(_QUICK_S)
            self._kept_spinning = time.perf_counter() > deadline


def _other_threads_run() -> bool:
    own = str(threading.get_native_id())
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # it has ended
            if thread != own and state_of(f"self/task/{thread}") == b"R":
                return True
    return False


class CoreWaits:
    """How long the threads of this process stand in line for a core, from now on."""

    def __init__(self) -> None:
        self._before = _waits_ns()
        self._started_ns = time.perf_counter_ns()

    def share(self) -> float:
        """Of the time since, for the thread that has waited longest."""
        elapsed_ns = time.perf_counter_ns() - self._started_ns
        longest_ns = max(
            (now - self._before.get(thread, 0) for thread, now in _waits_ns().items()), default=0
        )
        return longest_ns / elapsed_ns if longest_ns > _WAKING_NS else 0.0


def waiting_with_all_threads() -> float:
    """The reference's short rounds can slip through on a busy machine, while the candidate's are held up."""
    if torch.get_num_threads() == 1:
        return 0.0
    wake_threads()
    waits, deadline = CoreWaits(), time.perf_counter() + _ALL_THREADS_S
    while time.perf_counter() < deadline:
        wake_threads()
    return waits.share()


def _waits_ns() -> dict[str, int]:
    waits = {}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended, or the kernel does not count
            waits[thread.name] = int((thread / "schedstat").read_text().split()[1])
    return waits


def await_idle(patience_s: float = _IDLE_PATIENCE_S) -> bool:
    """Stopping a worker does not stop the kernels that it has queued."""
    delay(0)  # a first launch may be slow for other reasons
    deadline, quick = time.perf_counter() + patience_s, 0
    while quick < _QUICK_IN_A_ROW:
        if (started := time.perf_counter()) > deadline:
            return False
        delay(0)
        torch.cuda.synchronize()
        quick = quick + 1 if time.perf_counter() - started < _QUICK_S else 0
    return True


def _await_bandwidth() -> bool:
    """After any process frees memory, an H200 has a tenth less of it, for about 2 ms a gigabyte."""
    global _fastest_read_us
    deadline = time.perf_counter() + _MEMORY_PATIENCE_S
    while (read_us := _read_us()) > _SLOWER * _fastest_read_us:
        if time.perf_counter() > deadline:
            return False
    _fastest_read_us = min(_fastest_read_us, read_us)
    return True


def _read_us() -> float:
    """The first read is left out, since it evicts what was written before."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_READS)]
    delay(_READ_DELAY_US)
    for event in events:
        flush_l2()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))
