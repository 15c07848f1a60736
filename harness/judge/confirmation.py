"""Holds the time that a worker claims against calls on the judge's own clock."""

import math
import statistics
import time
from dataclasses import replace
from typing import NamedTuple

from harness.judge.estimate import Estimate
from harness.judge.exchange import Exchange
from harness.judge.rounds import Round, Rounds
from harness.stats import Ratio

_SLACK_SHARE = 0.03
_SMALL_SHARE, _SMALL_US = 0.15, 4
_COLD_SHARE, COLD_US = 0.25, 40  # under `warm_l2`, since a lone call finds its weights evicted
_FEWEST_CALLS, _MOST_CALLS, _PATIENCE_S = 3, 20, 1


class Confirmation(NamedTuple):
    """`time_us` replaces the claimed time, and is good to `slack_us`. With a `cause`, there is no time."""

    time_us: float | None = None
    slack_us: float = 0.0
    cause: str | None = None
    is_late: bool = False  # then the judge's clock also counts our own host time, of unknown length

    def corrected(self, speedup: Ratio, claimed_us: float) -> Ratio:
        """For late calls the truth may be as claimed. Only the interval's upper end allows for that."""
        assert self.time_us
        lowered = speedup.times(claimed_us / self.time_us).widened(math.log1p(self.slack_us / self.time_us))
        return replace(lowered, high=max(lowered.high, speedup.high)) if self.is_late else lowered


def confirm(
    exchange: Exchange, rounds: Rounds, last: Round, found: Estimate, awkward_us: float
) -> Confirmation:
    """Noise only adds to a call, and none can be quicker than its work, so the quickest counts.

    After a call that waits for the GPU, the host queues the copy of its outputs while the clock runs. That
    adds up to 10 us with one output, and cannot be told from a forged time.

    `awkward_us` is allowed for copying out outputs that may be laid out otherwise.
    """
    if exchange.clock is None:
        return Confirmation()
    if not exchange.arena.is_on_gpu:
        return Confirmation(cause="its worker refused the memory in which the judge's clock watches a call")
    exchange.clock.calibrate(exchange.link, rounds.timer.flush)
    claimed_us, growth = found.time_us, 1.0
    if exchange.reference.stateful:  # its calls may get longer, as when a cache fills, and these come last
        growth = max(statistics.median_low(last.reference.samples.times_us[-3:]) / found.reference_time_us, 1)
    is_late = 2 * sum(last.candidate.samples.late) > last.calls
    copy_us = rounds.copy_us(is_late)
    slack_us = _SLACK_SHARE * (claimed_us + copy_us) + min(_SMALL_SHARE * claimed_us, _SMALL_US)
    if exchange.reference.settings.warm_l2:
        slack_us += _COLD_SHARE * claimed_us + COLD_US
    least_us, deadline = math.inf, time.monotonic() + _PATIENCE_S
    for calls in range(1, _MOST_CALLS + 1):
        call_us = rounds.play_outside(exchange.clock, last.delay_us, is_late) - copy_us - awkward_us
        least_us = min(least_us, call_us / growth)
        if least_us <= claimed_us + slack_us:
            return Confirmation()
        if calls >= _FEWEST_CALLS and time.monotonic() > deadline:
            break
    if math.isinf(least_us):
        return Confirmation(cause="its outputs were not there when the judge's clock stopped")
    return Confirmation(least_us, slack_us, is_late=is_late)
