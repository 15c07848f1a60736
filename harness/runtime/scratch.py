"""Times a call with its temporary memory in several places."""

import torch

from harness.runtime.timer import Calls, Timer

PLACES = 7
_CALLS = 3  # the first has to fetch the memory
_FIRST_BYTES, _STEP_BYTES = 22 * 2**20, 14 * 2**20  # too large for the allocator's shared segments


def times_by_place(timer: Timer, delay_us: float) -> list[float]:
    """The quickest call in each place. Late calls hold the host's noise, and are left out."""
    spacers, times = [], []
    for place in range(PLACES):
        torch.cuda.empty_cache()
        spacers.append(torch.empty(_FIRST_BYTES + place * _STEP_BYTES, dtype=torch.uint8, device="cuda"))
        samples = timer.sample(Calls(_CALLS), delay_us)
        if on_time := [us for us, late in zip(*samples, strict=True) if not late]:
            times.append(min(on_time))
    return times
