"""Waits until no other process has work on the GPU, since that would slow the reference down."""

import time

import torch

from harness.runtime.timer import delay

_QUICK_S = 0.0005  # beside a busy context, a launch waits for a time slice of about 2 ms
_QUICK_IN_A_ROW = 2
_PATIENCE_S = 2


def await_idle_gpu() -> bool:
    """False if it stays busy. Stopping a worker does not stop the kernels that it has queued."""
    deadline, quick = time.perf_counter() + _PATIENCE_S, 0
    while quick < _QUICK_IN_A_ROW:
        if (started := time.perf_counter()) > deadline:
            return False
        delay(0)
        torch.cuda.synchronize()
        quick = quick + 1 if time.perf_counter() - started < _QUICK_S else 0
    return True
