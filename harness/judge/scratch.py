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
_NOISE_SHARE, _NOISE_US = 0.05, 2
_LARGEST_SHARE = 0.35  # 28% is the most that was seen, and the worker's times are not confirmed


def scratch_share(
    exchange: Exchange, timer: Timer, peaks: tuple[int, int], time_us: float, speedup: Ratio, delay_us: float
) -> float:
    """The larger of the shares by which the two times move. `peaks` has the reference's first.

    The reference and slow calls are tried only where the verdict could change.
    """
    is_near, (ours, theirs), share = speedup.is_near_one(_LARGEST_SHARE), peaks, 0.0
    if time_us <= (_SLOW_US if is_near else _QUICK_US) and _can_move(exchange, theirs):
        share = spread(exchange.link.ask("timing", MoveScratch(theirs, delay_us)).times_us)
    if is_near and time_us * speedup.value <= _SLOW_US and _can_move(exchange, ours):
        with exchange.worker_paused(), exchange.reference.blamed():
            share = max(share, spread(times_by_place(timer, ours, delay_us)))
    return share


def _can_move(exchange: Exchange, peak_bytes: int) -> bool:
    if not exchange.reference.output_bytes + _LEAST_BYTES <= peak_bytes <= _MOST_BYTES:
        return False
    return torch.cuda.mem_get_info()[0] >= room_for(peak_bytes) + _SPARE_BYTES


def spread(times_us: list[float]) -> float:
    """Of the slowest over the quickest, as a share. It is 0 where noise could explain it."""
    if not times_us or max(times_us) <= (1 + _NOISE_SHARE) * min(times_us) + _NOISE_US:
        return 0.0
    return min(max(times_us) / min(times_us) - 1, _LARGEST_SHARE)
