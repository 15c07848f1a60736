"""Widens a speedup's interval for a call of many kernels.

The gap between two kernels is 1.45 to 1.7 us on an H200. It is fixed for a process's stream, so no round
shows it as noise. To take it out of the time would need the worker's word, which could then buy a speedup.
"""

import math
from typing import Any

from harness.stats import Ratio

_GAPS_DIFFER_US, _SHORTEST_GAP_US = 0.2, 1.4


def allow_for_launches(timing: dict[str, Any], launches: int, min_effect_percent: float) -> dict[str, Any]:
    """The timing fields again. The first launch has been allowed for."""
    if launches < 2 or "speedup" not in timing:
        return timing
    gaps = min(launches - 1, timing["time_us"] / _SHORTEST_GAP_US)
    speedup = Ratio(timing["speedup"], timing["speedup_low"], timing["speedup_high"])
    speedup = speedup.widened(math.log1p(gaps * _GAPS_DIFFER_US / timing["time_us"]))
    return timing | {
        "speedup_low": speedup.low,
        "speedup_high": speedup.high,
        "verdict": speedup.verdict(min_effect_percent),
    }
