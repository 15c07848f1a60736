"""Ends the wait for a call once the candidate can no longer finish within its timeout."""

import time

from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.judge.timing import FEWEST_TIMING_CALLS
from harness.system.gpu_state import busy_percent


class SlowCallWatch:
    """Counts only time in which the GPU never rests and the worker's Python never moves on.

    Anything else may be a one-off set-up, such as autotuning. NVML does not say how busy a MIG slice is, so
    there an endless kernel runs until the timeout.
    """

    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._calls = max(settings.trials, FEWEST_TIMING_CALLS if settings.timing else 2)
        self._busy_since = time.monotonic()

    def __call__(self, waited_s: float) -> None:
        now, share = time.monotonic(), self._timeout / self._calls
        if busy_percent() != 100:
            self._busy_since = now
        if min(waited_s, now - self._busy_since) > share:
            message = (
                f"one call kept the GPU busy for {share:.3g} s, so the {self._calls} calls that it needs "
                f"cannot end within {self._timeout:g} s; --timeout allows more"
            )
            raise Finding(Status.TIMEOUT, "deadline", message, phase="check")
