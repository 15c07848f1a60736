"""From the times of the rounds' calls to the two times and the speedup.

A candidate's slow call may be doing the work of its fast ones, so it counts. The reference's is only
noise, which the candidate may have made, so it does not.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.runtime.timer import Samples
from harness.stats import Ratio, faster_half, paired_ratio

UNDISTURBED_CALLS = 128
_FEWEST_ROUNDS = 3
# A turn of another process or context lasts longer, and a first call with cold caches does not.
_DISTURBED_FACTOR, _DISTURBED_US = 2, 200


@dataclass(frozen=True)
class Estimate:
    """The lists have the times that count, by round. `undisturbed_us` is `time_us` without the slow calls."""

    reference_time_us: float
    time_us: float
    undisturbed_us: float
    speedup: Ratio
    reference_us: list[list[float]]
    candidate_us: list[list[float]]


def estimate(reference: Sequence[Samples], candidate: Sequence[Samples], offset_us: float) -> Estimate:
    """`offset_us` is how much longer an empty kernel reads in the worker."""
    counted = _counted_rounds(candidate)
    reference_us = _without_disturbances(reference)[counted]
    candidate_us = [each.times_us for each in candidate[counted]]
    totals = [max(sum(times) - offset_us * len(times), sum(times) / 2) for times in candidate_us]
    speedup = paired_ratio(list(map(sum, reference_us)), totals)
    if any(map(any, _disturbed(candidate)[counted])):
        # On a busy machine both sides are disturbed, and that must not read as `slower`.
        as_measured = paired_ratio([sum(each.times_us) for each in reference[counted]], totals)
        speedup = replace(speedup, high=max(speedup.high, as_measured.high))
    calls = sum(map(len, candidate_us))
    return Estimate(
        sum(map(sum, reference_us)) / calls,
        sum(totals) / calls,
        sum(map(sum, _without_disturbances(candidate)[counted])) / calls - offset_us,
        speedup,
        reference_us,
        candidate_us,
    )


def _counted_rounds(rounds: Sequence[Samples]) -> slice:
    """The longest run with no disturbed call, if it is long enough to show that none recurs. Else all."""
    counted, most, start = slice(None), UNDISTURBED_CALLS - 1, 0
    for is_disturbed, run in itertools.groupby(_disturbed(rounds), key=any):
        sizes = list(map(len, run))
        if not is_disturbed and len(sizes) >= _FEWEST_ROUNDS and sum(sizes) > most:
            counted, most = slice(start, start + len(sizes)), sum(sizes)
        start += len(sizes)
    return counted


def _without_disturbances(rounds: Sequence[Samples]) -> list[list[float]]:
    usual_us = statistics.median(us for each in rounds for us in each.times_us)
    return [
        [
            min(us, usual_us) if is_disturbed else us
            for us, is_disturbed in zip(each.times_us, flags, strict=True)
        ]
        for each, flags in zip(rounds, _disturbed(rounds), strict=True)
    ]


def _disturbed(rounds: Sequence[Samples]) -> list[list[bool]]:
    """Calls that are far slower than is usual, or late where most are not."""
    times = [us for each in rounds for us in each.times_us]
    limit_us = _DISTURBED_FACTOR * faster_half(times) + _DISTURBED_US
    is_late_rare = 2 * sum(sum(each.late) for each in rounds) <= len(times)
    return [
        [us > limit_us or (late and is_late_rare) for us, late in zip(*each, strict=True)] for each in rounds
    ]
