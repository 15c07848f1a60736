"""Widens a speedup's interval for a call of many kernels.

The gap between two kernels differs from process to process, and is fixed in each, so no round shows it as
noise. To take it out of the time would need the worker's word for it, which could then buy a speedup.
"""

import math
from collections.abc import Callable
from typing import Any

from harness.stats import Ratio

_GAPS_DIFFER_US = 0.2  # on an H200, 14 processes had gaps of 1.48 to 1.67 us
_LARGEST_SHARE = 0.15  # for a call that is nothing but gaps


def allow_for_launches(
    timing: dict[str, Any], launches: int, count_reference: Callable[[], int], min_effect_percent: float
) -> dict[str, Any]:
    """Gives new timing fields. The interval of `time_both` covers one launch already.

    The reference's launches count only where they could decide the verdict, since `compare` takes the
    interval for the noise of the solution's time.
    """
    if "speedup" not in timing:
        return timing
    speedup = Ratio(timing["speedup"], timing["speedup_low"], timing["speedup_high"])
    share = _share(launches, timing["time_us"])
    if speedup.is_near_one(_LARGEST_SHARE):
        share = max(share, _share(count_reference(), timing["reference_time_us"]))
    speedup = speedup.widened(math.log1p(share))
    return timing | {
        "speedup_low": speedup.low,
        "speedup_high": speedup.high,
        "verdict": speedup.verdict(min_effect_percent),
    }


def _share(launches: int, time_us: float) -> float:
    return min(max(launches - 1, 0) * _GAPS_DIFFER_US / time_us, _LARGEST_SHARE)
