"""The judge's side of having the GPU alone, while other jobs' processes stand still."""

import contextlib
from collections.abc import Callable, Iterator

from harness.judge.contention import await_idle
from harness.protocol.judge import Quiet


class Crowded(BaseException):
    """Another job's kernels did not end, so the row is to be judged again alone. No check may catch this."""


class DeviceQuiet:
    """`ask` answers whether other jobs are on the device."""

    def __init__(self, ask: Callable[[Quiet], bool], on_gpu: bool) -> None:
        self._ask = ask
        self._on_gpu = on_gpu
        self._holders = 0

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
            if self._holders == 1 and self._ask(Quiet(True)) and self._on_gpu and not await_idle():
                raise Crowded
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._ask(Quiet(False))
