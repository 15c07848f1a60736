"""How a row's time has changed, and how sure that is. docs/compare.md has the method."""

import math

from harness.core.result import Result
from harness.stats import Ratio

# How far the time of unchanged code moves between runs, which no interval taken within a run can show.
# These rest on a few runs (docs/figures.md), so the intervals have no stated confidence.
GPU_DRIFT = 0.02
GPU_DRIFT_US = 0.2
CPU_DRIFT = 0.2
MAX_LOG = 700  # a file can hold any number, and exp overflows a little above this


def time_ratio(a: Result, b: Result) -> float | None:
    """B's time over A's."""
    log = _log_ratio(b.time_us, a.time_us)
    return None if log is None else _exp(log)


def time_change(a: Result, b: Result, drift_percent: float | None) -> Ratio | None:
    """The interval is the noise within both runs plus the drift, which by default the device decides."""
    ratio, noise_a, noise_b = time_ratio(a, b), _noise(a), _noise(b)
    if ratio is None or noise_a is None or noise_b is None:
        return None
    drift = max(_drift(a), _drift(b)) if drift_percent is None else drift_percent / 100
    spread = math.hypot(noise_a, noise_b) + math.log1p(drift)
    return Ratio(ratio, _exp(math.log(ratio) - spread), _exp(math.log(ratio) + spread))


def _drift(result: Result) -> float:
    assert result.time_us
    return CPU_DRIFT if result.device == "cpu" else GPU_DRIFT + GPU_DRIFT_US / result.time_us


def _noise(result: Result) -> float | None:
    """Half the logarithmic width of the speedup's interval, which is the only one that a result stores.

    It therefore includes the reference's noise.
    """
    width = _log_ratio(result.speedup_high, result.speedup_low)
    return None if width is None else abs(width) / 2


def _log_ratio(top: float | None, bottom: float | None) -> float | None:
    """Other tools write 0 or -1 for what they did not measure."""
    if top is None or bottom is None or min(top, bottom) <= 0:
        return None
    return math.log(top) - math.log(bottom)


def _exp(log: float) -> float:
    return math.exp(max(-MAX_LOG, min(log, MAX_LOG)))
