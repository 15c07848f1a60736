"""Alternates reference and candidate in rounds until the speedup is clear or the budget is spent."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.core.result import BUSY, FALSE_TIME
from harness.judge.buffers import Buffers
from harness.judge.ceilings import rates
from harness.judge.confirmation import confirm
from harness.judge.contention import waiting_with_all_threads
from harness.judge.estimate import UNDISTURBED_CALLS, Estimate, estimate
from harness.judge.exchange import Exchange
from harness.judge.false_times import (
    below_the_floor,
    beyond_the_clock,
    copying_us,
    on_busy_cores,
    wall_beyond_the_clock,
)
from harness.judge.lowered import lowered_time_us
from harness.judge.reference import Expectation, Reference
from harness.judge.room import both_fit
from harness.judge.rounds import Round, Rounds
from harness.judge.scratch import scratch_share
from harness.judge.trials import Trial
from harness.protocol import worker as messages
from harness.runtime.arena import Arena
from harness.runtime.backward import GRADIENT_OF
from harness.runtime.laid_out import LaidOut
from harness.runtime.models import seed_all
from harness.runtime.timer import Timer, WarmUp, launches_us
from harness.stats import faster_half
from harness.system.gpu_state import disturbances, foreign_bytes

_ROUND_US = 10_000
_WALL_US, _LONGEST_WALL_US = 3000, 150_000
_WALL_ATTEMPTS = 10
_MAX_WALL_CALLS = 200
_FEWEST_ROUNDS = 3
FEWEST_TIMING_CALLS = 1 + _FEWEST_ROUNDS
_ROUNDS_TO_CONVICT, _SECONDS_TO_CONVICT = 15, 3
_UNEVEN = 1.1
_NOTABLE_WAITING = 0.15
_REPEAT_S, _REPEAT_ON_CPU_S = 1.5, 5
_SLOW_US = 50_000
_STATEFUL_WARM_UP_CALLS = 3
_TIGHT, _TIGHT_US = 0.005, 0.05
_LARGEST_OFFSET_US = 0.25
_PLACEMENT_US = 0.2  # how far apart two processes may time one kernel, by where their memory lies
_PLACEMENT_ON_CPU = 10, 0.1  # the same, and a share of the time on top
_ENQUEUE_US = 150  # what the flush, the events and copying out cost the host
_USUAL_DELAY_US, _LONGEST_DELAY_US = 1000, 20_000
_REFERENCE_HOST_FACTOR = 4
_BUSY_GPU = "other work kept the GPU busy while the reference was timed"
_STRAYED = "its timed calls gave other outputs than the reference's"


@dataclass(frozen=True)
class _Start:
    """What warming up showed. `offset_us` is how much longer an empty kernel reads in the worker."""

    timer: Timer
    arena: Arena  # where both timers have their inputs
    ours: WarmUp
    theirs: WarmUp
    offset_us: float
    has_converted: bool
    may_differ_in_layout: bool
    loose_bytes: int  # of the outputs that may have any layout at all


def time_both(
    exchange: Exchange,
    trial: Trial,
    formulas: Mapping[str, str],
    restart: Callable[[], None],
    twins: Mapping[str, str],
) -> dict[str, Any]:
    """A result's timing fields, and under `samples` each call's time.

    `restart` makes both models anew. `twins` names the buffers that the timed calls must keep up.
    """
    reference = exchange.reference
    on_gpu = reference.setup.device == "cuda"
    expectation = reference.expect(trial)
    if in_step := reference.stateful or bool(twins):  # from here on the two must see the same calls
        restart()
    # A reference that keeps no state is asked again on the way, which would move its buffers.
    own_model = reference.fresh_model() if twins and not reference.stateful else None
    model = reference.model if own_model is None else own_model
    buffers = Buffers(exchange, model, twins)
    if twins:
        buffers.stage(expectation.inputs)  # now, since a larger arena would not hold the timers' inputs
    start = _warm_up(exchange, expectation, model, _STATEFUL_WARM_UP_CALLS if in_step else None)
    del expectation  # it may be large
    count = _calls(_ROUND_US / (start.ours.call_us + start.theirs.call_us), exchange.blocks)
    roomy = both_fit(reference, start.ours.peak_bytes)
    rounds = Rounds(exchange, trial, start.timer, count, roomy, own_model)
    played, cause = _play(rounds, start, reference, roomy)
    if cause:
        return ruled_out(_claimed_us(played), cause)
    found = _estimate(played, start)
    outside = confirm(exchange, rounds, played[-1], found, copying_us(start.loose_bytes, reference))
    cause = _STRAYED if rounds.check.strayed else outside.cause
    was_busy = rounds.contention.stayed_busy and not foreign_bytes()
    waiting = 0.0 if on_gpu else _waiting(exchange, played)
    if twins and not cause and (mismatch := buffers.mismatch(reference.draw(trial.seed))):
        cause = f"after its timed calls, {mismatch}"
    if cause:
        return ruled_out(_claimed_us(played), cause)
    if cause := _BUSY_GPU if was_busy else on_busy_cores(waiting):
        return ruled_out(_claimed_us(played), cause, BUSY)
    reference_us, time_us = found.reference_time_us, found.time_us
    warnings = disturbances() if on_gpu else []
    if waiting > _NOTABLE_WAITING:
        warnings.append("other work kept the cores busy, so both times may be too long")
    if time_us > _UNEVEN * found.undisturbed_us:
        warnings.append(
            f"most calls take {found.undisturbed_us:,.1f} us, but the slow ones count too; "
            "a busy machine can cause them"
        )
    if not rounds.inputs_were_new:
        warnings.append(
            "get_inputs() gives no new values of the same shapes, so a replayed answer would pass"
        )
    if start.has_converted:
        warnings.append(
            "an output is laid out otherwise than the reference's, so its conversion is timed too"
        )
    if on_gpu and not exchange.clock:
        warnings.append(
            "this driver cannot share the GPU's memory and signals, so the time is hardly confirmed"
        )
    exchange.link.ask("timing", messages.Rest())
    wall_us, cause = _wall_time(exchange, start, played)
    if cause:
        return ruled_out(time_us, cause)
    reference_wall_us = _reference_wall_time(exchange, start)
    common_us, common_share = (_PLACEMENT_US, 0) if on_gpu else _PLACEMENT_ON_CPU
    speedup = found.speedup.widened(math.log1p(common_share + common_us / min(time_us, reference_us)))
    if on_gpu and _can_repeat(exchange, start):
        peaks, delay_us = (start.ours.peak_bytes, start.theirs.peak_bytes), played[-1].delay_us
        counted = outside.corrected(speedup, time_us) if outside.time_us else speedup
        if share := scratch_share(
            exchange, start.timer, peaks, outside.time_us or time_us, counted, delay_us
        ):
            speedup = speedup.widened(math.log1p(share))
            warnings.append(f"the place of the call's temporary memory moves its time by {share:.0%}")
    with exchange.worker_paused():
        if cause := below_the_floor(time_us, reference_us, reference, trial):
            return ruled_out(time_us, cause)
        if outside.time_us:
            warnings.append(
                f"its own events read {time_us:,.1f} us, but the judge's clock reads more and counts"
            )
            speedup, time_us = outside.corrected(speedup, time_us), outside.time_us
        fields = rates(reference, trial, formulas, time_us, wall_us)
        if reference.settings.precision != "native":
            lowered_us = lowered_time_us(reference, reference.expect(trial), _delays_us(start)[1])
            if lowered_us:  # a candidate is allowed the reference's own precision too
                lowered_us = min(lowered_us, reference_us)
                fields |= {"lowered_time_us": lowered_us, "lowered_speedup": lowered_us / time_us}
    return fields | {
        "time_us": time_us,
        "reference_time_us": reference_us,
        "speedup": speedup.value,
        "speedup_low": speedup.low,
        "speedup_high": speedup.high,
        "verdict": speedup.verdict(reference.settings.min_effect_percent),
        "wall_us": wall_us,
        "reference_wall_us": reference_wall_us,
        "peak_memory_mb": start.theirs.peak_bytes / 1e6 if on_gpu else None,
        "reference_peak_memory_mb": start.ours.peak_bytes / 1e6 if on_gpu else None,
        "warning": "; ".join(warnings) or None,
        "samples": {
            "offset_us": round(start.offset_us, 3),
            "reference_us": [[round(us, 3) for us in times] for times in found.reference_us],
            "candidate_us": [[round(us, 3) for us in times] for times in found.candidate_us],
        },
    }


def ruled_out(time_us: float, cause: str, reason: str = FALSE_TIME) -> dict[str, Any]:
    """In place of the timing fields. The status stands, and so does a reason that comes with it."""
    warning = f"its time of {time_us:.3g} us is ruled out: {cause}"
    return {"reason": reason, "ruled_out": reason, "warning": warning}


def _warm_up(exchange: Exchange, expectation: Expectation, model: Any, calls: int | None) -> _Start:
    reference, warm_l2 = exchange.reference, exchange.reference.settings.warm_l2
    dense = _dense_outputs(expectation, reference)
    exchange.stage(expectation, timed=True)
    with exchange.worker_paused(), reference.blamed():
        timer = Timer(LaidOut(model, dense), exchange.staged_inputs(), reference.setup.device, warm_l2)
        seed_all(expectation.trial.seed, "call")
        ours = timer.warm_up(reference.in_place, calls)
        our_launch_us = faster_half(launches_us()) if reference.setup.device == "cuda" else None
    exchange.stage(expectation, timed=True)
    reply = exchange.ask(
        "timing", messages.WarmUp(exchange.layout, warm_l2, reference.in_place, calls, dense)
    )
    peak_bytes = min(max(reply.peak_bytes, 0), 2**60)
    offset_us = reply.empty_launch_us - our_launch_us if our_launch_us else 0.0
    offset_us = min(max(offset_us, -_LARGEST_OFFSET_US), _LARGEST_OFFSET_US)
    theirs = WarmUp(reply.call_us, reply.host_us, peak_bytes)
    may_differ = any(
        not (path in dense and expectation.values[path].is_contiguous())
        for path in exchange.layout["outputs"]
    )
    slots = exchange.layout["outputs"]
    loose = (path for path in expectation.descriptions.keys() & slots.keys() if path not in dense)
    loose_bytes = sum(slots[path]["bytes"] for path in loose if len(slots[path]["shape"]) > 1)
    return _Start(
        timer, exchange.arena, ours, theirs, offset_us, reply.has_converted, may_differ, loose_bytes
    )


def _dense_outputs(expectation: Expectation, reference: Reference) -> dict[str, list[int]]:
    """A parameter's gradient is laid out as the parameter is, which the candidate may choose."""
    if reference.settings.layout == "any" or reference.settings.protocol != "strict":
        return {}
    of_parameters = {GRADIENT_OF + name for name in reference.weights}
    return {path: strides for path, strides in expectation.dense.items() if path not in of_parameters}


def _play(rounds: Rounds, start: _Start, reference: Reference, roomy: bool) -> tuple[list[Round], str | None]:
    """The rounds, and why their times cannot be true, if so."""
    settings, played, started = reference.settings, [], time.monotonic()
    delay_us, longest_us = _delays_us(start)
    copy_us = (
        copying_us(reference.output_bytes, reference) if start.may_differ_in_layout or not roomy else 0.0
    )
    if reference.setup.device == "cuda" and start.theirs.call_us < _SLOW_US:
        rounds.play(delay_us, is_rehearsal=True)  # in a first round the host is late, loading kernels
        started = time.monotonic()
    while True:
        played.append(rounds.play(delay_us))
        if rounds.check.strayed:
            return played, _STRAYED
        # A candidate that was slow only to warm up must not get short rounds, in which more can hide.
        pair_us = sum(sum(side.samples.times_us) for side in (played[-1].reference, played[-1].candidate))
        rounds.allow_calls(round(_ROUND_US * played[-1].calls / pair_us))
        if played[-1].late_share and delay_us < longest_us and start.theirs.call_us < _SLOW_US:
            delay_us = min(2 * delay_us, longest_us)  # the machine is busier than in the warm-up
            if played[-1].late_share > 0.5:
                played.clear()  # and not just this round, or slow calls could be dropped by being late
        if len(played) < _FEWEST_ROUNDS:
            continue
        found, spent_s = _estimate(played, start), time.monotonic() - started
        doubt = beyond_the_clock(played, found.time_us + start.offset_us, copy_us)
        if doubt and (len(played) < _ROUNDS_TO_CONVICT or spent_s < _SECONDS_TO_CONVICT):
            continue
        budget_s = settings.timing_budget_s
        if reference.setup.device == "cuda":
            if _is_worth_repeating(found, spent_s - budget_s):
                continue
        elif _rests_on_one_stall(found):
            budget_s += _REPEAT_ON_CPU_S
        enough = max(_TIGHT, _TIGHT_US / min(found.time_us, found.reference_time_us))
        is_tight = found.speedup.high / found.speedup.value - 1 <= enough
        if (
            (is_tight and len(played) >= settings.min_rounds)
            or len(played) >= settings.max_rounds
            or spent_s > budget_s
        ):
            return played, doubt


def _is_worth_repeating(found: Estimate, overdue_s: float) -> bool:
    """Whether slow calls count only because too few in a row have been undisturbed, which may yet change."""
    fits = UNDISTURBED_CALLS * (found.undisturbed_us + found.reference_time_us) < _REPEAT_S * 1e6 / 2
    return found.time_us > (1 + _TIGHT) * found.undisturbed_us and fits and overdue_s < _REPEAT_S


def _rests_on_one_stall(found: Estimate) -> bool:
    """Among the few calls of a large case, one can double the mean. More calls give it its true weight."""
    *others, _ = sorted(us for times in found.candidate_us for us in times)
    return found.time_us > _UNEVEN * max(found.undisturbed_us, statistics.fmean(others))


def _waiting(exchange: Exchange, played: list[Round]) -> float:
    """The share of the time for which other work keeps one of the judge's threads from a core."""
    with exchange.worker_paused():
        return max(statistics.fmean(each.reference.waiting for each in played), waiting_with_all_threads())


def _claimed_us(played: list[Round]) -> float:
    return statistics.fmean(us for each in played for us in each.candidate.samples.times_us)


def _estimate(played: list[Round], start: _Start) -> Estimate:
    ours, theirs = [each.reference.samples for each in played], [each.candidate.samples for each in played]
    return estimate(ours, theirs, start.offset_us)


def _can_repeat(exchange: Exchange, start: _Start) -> bool:
    """The inputs are gone if a call works in place, or if buffers have outgrown the arena."""
    return not exchange.reference.in_place and exchange.arena is start.arena


def _wall_time(exchange: Exchange, start: _Start, played: list[Round]) -> tuple[float, str | None]:
    """The candidate's, and why it cannot be true, if so.

    A call that is slow or cannot be repeated has its time in the warm-up, or
    that of its fastest timed call if that is longer.
    """
    if not _can_repeat(exchange, start) or start.theirs.call_us >= _SLOW_US:
        fastest_us = min(us for each in played for us in each.candidate.samples.times_us)
        return max(start.theirs.call_us, fastest_us), None
    count = _calls(_WALL_US / start.theirs.call_us, _MAX_WALL_CALLS)
    for attempt in itertools.count(1):
        started = time.perf_counter()
        wall_us = exchange.link.ask("timing", messages.Wall(count)).us
        elapsed_us = (time.perf_counter() - started) * 1e6
        doubt = wall_beyond_the_clock(wall_us, count, elapsed_us)
        if not doubt or attempt == _WALL_ATTEMPTS:
            break
        if count > _MAX_WALL_CALLS:  # after a long series, the worker's next message can take a tenth as long
            exchange.link.ask("timing", messages.Wall(1))
        if elapsed_us < _LONGEST_WALL_US:
            count *= 4 if elapsed_us < _WALL_US else 2  # which outweighs the messages' delay
    exchange.link.ask("timing", messages.Rest())
    return wall_us, doubt


def _reference_wall_time(exchange: Exchange, start: _Start) -> float:
    if not _can_repeat(exchange, start) or start.ours.call_us >= _SLOW_US:
        return start.ours.call_us
    with exchange.worker_paused(), exchange.reference.blamed():
        start.timer.take_memory_back()
        return start.timer.wall(_calls(_WALL_US / start.ours.call_us, _MAX_WALL_CALLS))


def _delays_us(start: _Start) -> tuple[float, float]:
    """The first and the longest, for both sides. Host time beyond that is counted, so nothing hides there."""
    longest = min(max(_USUAL_DELAY_US, _REFERENCE_HOST_FACTOR * start.ours.host_us), _LONGEST_DELAY_US)
    return min(1.5 * max(start.ours.host_us, start.theirs.host_us) + _ENQUEUE_US, longest), longest


def _calls(wanted: float, most: int) -> int:
    return max(1, min(most, round(wanted)))
