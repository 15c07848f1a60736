"""Times a call with its temporary memory in several places."""

import torch

from harness.runtime.timer import Calls, Timer

_PLACES, _CALLS = 10, 2
# Too large for the allocator's shared segments, and uneven, so that both the page and the place in it move.
_FIRST_BYTES, _STEP_BYTES = 22 * 2**20, 6 * 2**20 + 37 * 2**12


def room_for(peak_bytes: int) -> int:
    return 2 * peak_bytes + _FIRST_BYTES + _PLACES * _STEP_BYTES


def times_by_place(timer: Timer, peak_bytes: int, delay_us: float) -> list[float]:
    """The quickest call in each place. Late calls hold the host's noise, and are left out.

    The allocator is left with one free block, so a spacer at its start moves all that the call allocates.
    """
    torch.cuda.empty_cache()
    _allocate(room_for(peak_bytes))
    times = []
    for place in range(_PLACES):
        spacer = _allocate(_FIRST_BYTES + place * _STEP_BYTES)
        samples = timer.sample(Calls(_CALLS), delay_us)
        del spacer
        if on_time := [us for us, late in zip(*samples, strict=True) if not late]:
            times.append(min(on_time))
    torch.cuda.empty_cache()  # a lasting tensor would keep the whole block
    return times


def _allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")
