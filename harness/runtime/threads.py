"""Gets torch's threads running before calls are timed on the CPU.

A thread that has slept can be woken on the core of one that spins for it, and they then take turns for
milliseconds. The judge's threads have just drawn the inputs, so only the candidate would pay for that.
"""

import time

import torch

# Bound now, before a candidate can replace them.
_clock, _count_threads, _empty, _invert = (
    time.perf_counter,
    torch.get_num_threads,
    torch.empty,
    torch.bitwise_not,
)

_GRAIN = 32768  # the elements that torch gives each thread at least
_QUICK_S, _QUICK_IN_A_ROW, _MOST_TRIES = 200e-6, 3, 12


def wake_threads() -> None:
    if (threads := _count_threads()) == 1:
        return
    work, quick = _empty(threads * _GRAIN, dtype=torch.uint8, device="cpu"), 0
    for _ in range(_MOST_TRIES):
        started = _clock()
        _invert(work, out=work)
        quick = quick + 1 if _clock() - started < _QUICK_S else 0
        if quick == _QUICK_IN_A_ROW:
            return
