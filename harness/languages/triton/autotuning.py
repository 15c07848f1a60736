"""A quicker benchmark for Triton's autotuner, which holds up every other job on the GPU while it runs."""

import functools
import time
from collections.abc import Callable, Sequence

import torch

_MOST_CALLS = 30  # Triton makes hundreds of a small kernel, to the same median
_MOST_MS, _WARM_UP_S = 100, 0.025  # as in Triton
_IDLE_S = 0.1  # after which the GPU's clock may have dropped


class Bench:
    """Times calls with a cold L2 cache, as `triton.testing.do_bench` does."""

    def __init__(self) -> None:
        self._idle_at = 0.0

    def __call__(self, call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        call()  # may compile, for which it need not have the GPU alone
        torch.cuda.synchronize()  # or that call would be taken for a neighbour's
        (first,) = _milliseconds(call, 1)
        if time.monotonic() > self._idle_at:
            until = time.monotonic() + _WARM_UP_S
            while time.monotonic() < until:
                _milliseconds(call, 1)
        times = _milliseconds(call, max(int(_MOST_MS / max(first, _MOST_MS / _MOST_CALLS)), 1))
        self._idle_at = time.monotonic() + _IDLE_S
        return [sorted(times)[round(share * (len(times) - 1))] for share in quantiles]


def _milliseconds(call: Callable[[], object], count: int) -> list[float]:
    from triton.runtime import driver

    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    cache = driver.active.get_empty_cache_for_benchmark()
    for start, end in pairs:
        driver.active.clear_cache(cache)
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def install() -> None:
    """An autotuner that was given its own `do_bench`, `warmup` or `rep` keeps it."""
    from triton.runtime import Autotuner

    bench = Bench()
    Autotuner.do_bench = functools.cached_property(lambda tuner: tuner._do_bench or bench)
    Autotuner.do_bench.__set_name__(Autotuner, "do_bench")
