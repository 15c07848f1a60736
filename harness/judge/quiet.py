"""The judge's side of having the GPU alone, while other jobs' processes stand still."""

import contextlib
import time
from collections.abc import Callable, Iterator

from harness.judge.contention import await_idle
from harness.protocol.judge import KeepAlone, Quiet

_GIVING_WAY_STEPS, _STEP_S = 40, 0.05
_FIRST_PATIENCE_S = 0.25  # short, since the job that is in the way stands still meanwhile


class Crowded(BaseException):
    """Some job's kernels do not end, so the row is to be judged again alone. No check may catch this."""


class DeviceQuiet:
    """`ask` answers whether other jobs are on the device."""

    def __init__(self, ask: Callable[[Quiet | KeepAlone], bool], on_gpu: bool) -> None:
        self._ask = ask
        self._on_gpu = on_gpu
        self._holders = 0

    def keep_alone(self, from_start: bool = False) -> None:
        if self._ask(KeepAlone(from_start)):
            raise Crowded

    def is_gpu_busy(self) -> bool:
        """Whether kernels go on running while all other jobs stand still."""
        self._ask(Quiet(True))
        try:
            return not await_idle()
        finally:
            self._ask(Quiet(False))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holders += 1
        try:
            if self._holders == 1 and self._take() and not await_idle(_FIRST_PATIENCE_S):
                self._give_way()
                if self._take() and not await_idle():
                    raise Crowded
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._ask(Quiet(False))

    def _take(self) -> bool:
        """Whether other jobs' kernels may still be running."""
        return self._ask(Quiet(True)) and self._on_gpu

    def _give_way(self) -> None:
        """A job in a long call leaves, once its judge has run for long enough to notice."""
        self._ask(Quiet(False))
        for _ in range(_GIVING_WAY_STEPS):  # one sleep would go on while all are stopped for a third job
            time.sleep(_STEP_S)
