"""Speedups and their intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t at 97.5% for 1 to 10 degrees of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


@dataclass(frozen=True)
class Ratio:
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float

    def widened(self, share: float) -> "Ratio":
        """With an error that all rounds have in common, and that is independent of theirs."""
        down, up = (math.exp(math.hypot(math.log(end / self.value), share)) for end in (self.low, self.high))
        return Ratio(self.value, self.value / down, self.value * up)

    def times(self, factor: float) -> "Ratio":
        return Ratio(self.value * factor, self.low * factor, self.high * factor)

    def is_near_one(self, share: float) -> bool:
        return 1 / (1 + share) < self.value < 1 + share

    def verdict(self, min_effect_percent: float) -> str:
        """`tie` unless the interval excludes 1 and the estimate is past the minimum effect."""
        margin = 1 + min_effect_percent / 100
        if self.low > 1 and self.value > margin:
            return "faster"
        if self.high < 1 and self.value < 1 / margin:
            return "slower"
        return "tie"


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The ratio of the totals of two or more independent rounds.

    A mean of their ratios would make little of one round that does the work of the others.
    """
    top, bottom, rounds = statistics.fmean(numerators), statistics.fmean(denominators), len(numerators)
    gaps = [one / top - other / bottom for one, other in zip(numerators, denominators, strict=True)]
    factor = math.exp(_student_t(rounds - 1) * statistics.stdev(gaps) / math.sqrt(rounds))
    return Ratio(top / bottom, top / bottom / factor, top / bottom * factor)


def faster_half(times: Sequence[float]) -> float:
    """Its mean, which is a call's usual time. Work could hide in the other half, so it is no candidate's."""
    return statistics.fmean(sorted(times)[: (len(times) + 1) // 2])


def _student_t(freedom: int) -> float:
    return _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.372 / freedom + 3.1 / freedom**2
