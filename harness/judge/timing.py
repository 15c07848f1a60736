"""Alternates reference and candidate in rounds until the speedup is clear or the budget is spent."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

from harness.judge.ceilings import rates
from harness.judge.exchange import Exchange
from harness.judge.false_times import below_the_floor, beyond_the_clock
from harness.judge.rounds import Round, Rounds, read_times
from harness.judge.trials import Trial
from harness.runtime.timer import Timer, WarmUp
from harness.stats import Ratio, middle_mean, paired_ratio
from harness.system.gpu_state import disturbances

_ROUND_US = 10_000
_WALL_US = 3000
_MAX_WALL_CALLS = 200
_FEWEST_ROUNDS = 3
FEWEST_TIMING_CALLS = 1 + _FEWEST_ROUNDS
_ROUNDS_TO_CONVICT = 15
_SLOW_US = 50_000
_TIGHT = 0.005
_ENQUEUE_US = 100  # what the flush, the events and copying out cost the host
_USUAL_DELAY_US, _LONGEST_DELAY_US = 1000, 20_000
_REFERENCE_HOST_FACTOR = 4


def time_both(exchange: Exchange, trial: Trial, formulas: Mapping[str, str]) -> dict[str, Any]:
    """The timing fields of a result, and under `samples` each call's time."""
    reference, settings = exchange.reference, exchange.reference.settings
    timer, ours, theirs = _warm_up(exchange, trial)
    wall_us, reference_wall_us = _wall_times(exchange, timer, ours, theirs)
    delay_us = _delay_us(ours, theirs)
    count = _calls(_ROUND_US / (ours.call_us + theirs.call_us), exchange.blocks)
    rounds, played = Rounds(exchange, trial, timer, count, delay_us), []
    started = time.monotonic()
    while True:
        played.append(rounds.play())
        if len(played) < _FEWEST_ROUNDS:
            continue
        speedup = paired_ratio(*_round_times(played))
        late = beyond_the_clock(played, reference.output_bytes, reference.setup.device)
        if late and len(played) < _ROUNDS_TO_CONVICT:
            continue
        if _is_enough(len(played), speedup, time.monotonic() - started, exchange):
            break
    warning = "; ".join(disturbances()) if reference.setup.device == "cuda" else ""
    reference_us, time_us = map(statistics.geometric_mean, _round_times(played))
    with exchange.worker_paused():
        if cause := late or below_the_floor(time_us, reference, trial):
            return ruled_out(time_us, cause)
        fields = rates(reference, formulas, time_us, wall_us)
    on_gpu = reference.setup.device == "cuda"
    return fields | {
        "time_us": time_us,
        "reference_time_us": reference_us,
        "speedup": speedup.value,
        "speedup_low": speedup.low,
        "speedup_high": speedup.high,
        "verdict": speedup.verdict(settings.min_effect_percent),
        "wall_us": wall_us,
        "reference_wall_us": reference_wall_us,
        "peak_memory_mb": theirs.peak_bytes / 1e6 if on_gpu else None,
        "reference_peak_memory_mb": ours.peak_bytes / 1e6 if on_gpu else None,
        "warning": warning or None,
        "samples": {
            "reference_us": [each.reference.times_us for each in played],
            "candidate_us": [each.candidate.times_us for each in played],
        },
    }


def ruled_out(time_us: float, cause: str) -> dict[str, Any]:
    """In place of the timing fields. The outputs were right, so the status stands."""
    return {"reason": "false_time", "warning": f"its time of {time_us:.3g} us is ruled out: {cause}"}


def _warm_up(exchange: Exchange, trial: Trial) -> tuple[Timer, WarmUp, WarmUp]:
    reference = exchange.reference
    with exchange.worker_paused():
        exchange.stage(reference.expect(trial), timed=True)
        with reference.blamed():
            inputs = exchange.staged_inputs()
            timer = Timer(reference.model, inputs, reference.setup.device, reference.settings.warm_l2)
            ours = timer.warm_up()
        exchange.stage(reference.expect(trial), timed=True)
    reply = exchange.ask("timing", {"do": "warm_up", "warm_l2": reference.settings.warm_l2})
    call_us, host_us = read_times(exchange, reply, 2)
    peak_bytes = min(max(exchange.link.read(reply, "peak_bytes", int), 0), 2**60)
    return timer, ours, WarmUp(call_us, host_us, peak_bytes)


def _wall_times(exchange: Exchange, timer: Timer, ours: WarmUp, theirs: WarmUp) -> tuple[float, float]:
    """For a slow call, the warm-up's own wall time will do."""
    wall_us, reference_wall_us = theirs.call_us, ours.call_us
    if wall_us < _SLOW_US:
        request = {"do": "wall", "count": _calls(_WALL_US / wall_us, _MAX_WALL_CALLS)}
        (wall_us,) = read_times(exchange, exchange.ask("timing", request), 1)
    if reference_wall_us < _SLOW_US:
        with exchange.worker_paused(), exchange.reference.blamed():
            timer.take_memory_back()
            reference_wall_us = timer.wall(_calls(_WALL_US / reference_wall_us, _MAX_WALL_CALLS))
    return wall_us, reference_wall_us


def _delay_us(ours: WarmUp, theirs: WarmUp) -> float:
    """One delay for both sides. Host time beyond it is counted, so that no work can hide there."""
    longest = min(max(_USUAL_DELAY_US, _REFERENCE_HOST_FACTOR * ours.host_us), _LONGEST_DELAY_US)
    return min(1.5 * max(ours.host_us, theirs.host_us) + _ENQUEUE_US, longest)


def _is_enough(rounds: int, speedup: Ratio, seconds: float, exchange: Exchange) -> bool:
    settings = exchange.reference.settings
    tight = rounds >= settings.min_rounds and speedup.high / speedup.value - 1 <= _TIGHT
    return tight or rounds >= settings.max_rounds or seconds > settings.timing_budget_s


def _round_times(played: list[Round]) -> tuple[list[float], list[float]]:
    return (
        [middle_mean(each.reference.times_us) for each in played],
        [middle_mean(each.candidate.times_us) for each in played],
    )


def _calls(wanted: float, most: int) -> int:
    return max(1, min(most, round(wanted)))
