"""What SOL-ExecBench refuses even where the outputs are right. It decides only the lenient verdict."""

import threading
from typing import Any

from torch.cuda.streams import Event

from harness.runtime.sets.convention import Function

_ELAPSED_TIME = Event.elapsed_time  # the reference, and with it this file, is imported before the solution


def watched(function: Function) -> Function:
    """Raises if it has replaced torch's timer, or if a call after its first leaves a new thread running."""
    was_called = False

    def call(*arguments: Any) -> Any:
        nonlocal was_called
        threads, output = threading.active_count(), function(*arguments)
        if Event.elapsed_time is not _ELAPSED_TIME:
            raise RuntimeError("SOL-ExecBench refuses a solution that replaces torch.cuda.Event.elapsed_time")
        if was_called and threading.active_count() > threads:
            raise RuntimeError("SOL-ExecBench refuses a solution whose calls leave threads running")
        was_called = True
        return output

    return call
