"""Ends the wait for a call once the candidate can no longer finish within its timeout."""

import time
from collections.abc import Callable

from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.judge.timing import FEWEST_TIMING_CALLS
from harness.system.gpu_state import busy_percent

_LONG_S = 1  # such calls would keep other jobs from being timed


class SlowCallWatch:
    """Counts only time in which the GPU never rests and the worker's Python never moves on.

    Anything else may be a one-off set-up, such as autotuning. NVML does not say how busy a MIG slice is, so
    there an endless kernel runs until the timeout. Nor does it say whose kernel runs, so the count starts
    only after `keep_alone`, which raises if other jobs are on the GPU.
    """

    def __init__(self, settings: Settings, keep_alone: Callable[[], None]) -> None:
        self._timeout = settings.timeout
        self._calls = max(settings.trials, FEWEST_TIMING_CALLS if settings.timing else 2)
        self._keep_alone = keep_alone
        self._is_alone = False
        self._busy_since = time.monotonic()

    def __call__(self, waited_s: float) -> None:
        now, share = time.monotonic(), self._timeout / self._calls
        if busy_percent() != 100:
            self._busy_since = now
        busy_s = min(waited_s, now - self._busy_since)
        if not self._is_alone and busy_s > min(_LONG_S, share):
            self._keep_alone()
            self._is_alone, self._busy_since = True, now
        elif busy_s > share:
            message = (
                f"one call kept the GPU busy for {share:.3g} s, so the {self._calls} calls that it needs "
                f"cannot end within {self._timeout:g} s; --timeout allows more"
            )
            raise Finding(Status.TIMEOUT, "deadline", message, phase="check")
