"""Finds how much a call's time depends on where its temporary memory lies.

The allocator gives each call of a process the same place, so no round shows this as noise. One of cuDNN's
kernels takes either 180 or 230 us on an H200, by that place alone.
"""

import torch

from harness.judge.exchange import Exchange
from harness.protocol.worker import MoveScratch
from harness.runtime.scratch import room_for, times_by_place
from harness.runtime.timer import Timer
from harness.stats import Ratio

_LEAST_BYTES = 2**21
_MOST_BYTES = 2**31  # at 8 GiB, the search read 12% for two elementwise kernels that tie to 0.2%
_SPARE_BYTES = 2**29
_QUICK_US, _SLOW_US = 2000, 20_000
_NEAR = 0.25
_NOISE_SHARE, _NOISE_US = 0.05, 2
_LARGEST_SHARE = 1.0


def scratch_shares(
    exchange: Exchange, timer: Timer, peaks: tuple[int, int], time_us: float, speedup: Ratio, delay_us: float
) -> list[float]:
    """For each side that has shown it, the share by which its time moves. `peaks` has the reference's first.

    The reference and slow calls are tried only where the verdict could change.
    """
    is_near = speedup.is_near_one(_NEAR)
    ours, theirs = (peak - exchange.reference.output_bytes >= _LEAST_BYTES for peak in peaks)
    if not (theirs or (ours and is_near)) or time_us > (_SLOW_US if is_near else _QUICK_US):
        return []
    if max(peaks) > _MOST_BYTES or torch.cuda.mem_get_info()[0] < room_for(max(peaks)) + _SPARE_BYTES:
        return []
    sides = [exchange.link.ask("timing", MoveScratch(peaks[1], delay_us)).times_us] if theirs else []
    if ours and is_near:
        with exchange.worker_paused(), exchange.reference.blamed():
            sides.append(times_by_place(timer, peaks[0], delay_us))
    return list(filter(None, map(spread, sides)))


def spread(times_us: list[float]) -> float:
    """Of the slowest over the quickest, as a share. It is 0 where noise could explain it."""
    if not times_us or max(times_us) <= (1 + _NOISE_SHARE) * min(times_us) + _NOISE_US:
        return 0.0
    return min(max(times_us) / min(times_us) - 1, _LARGEST_SHARE)
