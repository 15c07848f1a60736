"""Alternates reference and candidate in rounds until the speedup is clear or the budget is spent."""

import math
import statistics
import time
from typing import Any

from harness.core.result import Finding
from harness.core.wire import Message
from harness.judge.checks import incorrect
from harness.judge.exchange import Exchange
from harness.judge.reference import Expectation
from harness.runtime.timer import Timer
from harness.runtime.trees import count_bytes
from harness.stats import paired_ratio

_ROUND_US = 3000
_MAX_SAMPLES = 15
_MAX_WALL_CALLS = 200
_FEWEST_ROUNDS = 3
FEWEST_TIMING_CALLS = 1 + _FEWEST_ROUNDS
_SLOW_US = 50_000
_TIGHT = 0.005


def time_both(exchange: Exchange, expectation: Expectation) -> dict[str, Any]:
    """The timing fields of a result."""
    reference, settings = exchange.reference, exchange.reference.settings
    in_place = bool(expectation.changed_inputs)
    exchange.stage(expectation)
    with reference.blamed():
        timer = Timer(reference.model, exchange.staged_inputs(), reference.setup.device, in_place)
        reference_us = timer.warm_up()
    exchange.stage(expectation)
    (candidate_us,) = _times(exchange, exchange.ask("timing", {"do": "warm_up", "restore": in_place}), 1)

    ours: list[float] = []
    theirs: list[float] = []
    started = time.monotonic()
    while True:
        exchange.stage(expectation)
        with reference.blamed():
            ours.append(statistics.median(timer.sample(_calls(reference_us, _MAX_SAMPLES))))
        timer.last_output = None
        count = _calls(candidate_us, _MAX_SAMPLES)
        reply = exchange.ask("timing", {"do": "sample", "count": count})
        theirs.append(statistics.median(_times(exchange, reply, count)))
        if len(ours) < _FEWEST_ROUNDS:
            continue
        speedup = paired_ratio(ours, theirs)
        tight = len(ours) >= settings.min_rounds and speedup.high / speedup.value - 1 <= _TIGHT
        if tight or len(ours) >= settings.max_rounds or time.monotonic() - started > settings.timing_budget_s:
            break
    if reference.repeatable:
        _check_timed_call(exchange, reply, expectation)

    wall_us = candidate_us  # for a slow call, the warm-up's own wall time will do
    if candidate_us < _SLOW_US:
        wall = {"do": "wall", "count": _calls(candidate_us, _MAX_WALL_CALLS)}
        (wall_us,) = _times(exchange, exchange.ask("timing", wall), 1)
    with reference.blamed():
        slow = reference_us >= _SLOW_US
        reference_wall_us = reference_us if slow else timer.wall(_calls(reference_us, _MAX_WALL_CALLS))
    time_us = statistics.geometric_mean(theirs)
    return {
        "time_us": time_us,
        "reference_time_us": statistics.geometric_mean(ours),
        "speedup": speedup.value,
        "speedup_low": speedup.low,
        "speedup_high": speedup.high,
        "verdict": speedup.verdict(settings.min_effect_percent),
        "wall_us": wall_us,
        "reference_wall_us": reference_wall_us,
        "gbps": count_bytes([expectation.inputs, expectation.values]) / time_us / 1e3 or None,
    }


def _check_timed_call(exchange: Exchange, reply: Message, expectation: Expectation) -> None:
    """Catches work that stops once the checks are over."""
    try:
        exchange.check(reply, expectation)
    except Finding as finding:
        if finding.details.get("phase") != "check":
            raise
        failure = incorrect("wrong_when_timed", f"in a timed call, {finding.message}")
        failure.details["phase"] = "timing"
        raise failure from None


def _calls(call_us: float, most: int) -> int:
    return max(1, min(most, round(_ROUND_US / call_us)))


def _times(exchange: Exchange, reply: Message, count: int) -> list[float]:
    times = exchange.link.read(reply, "times", list)
    if len(times) != count or not all(isinstance(each, float) and 0 < each < math.inf for each in times):
        raise exchange.link.nonsense("times that cannot be true")
    return times
