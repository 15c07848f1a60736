"""Ranks the points by their rows, and says which of them must be measured again."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

from harness.core.result import Result
from harness.report.time_change import time_change

FINALISTS = 4
_CLEAR_LOSS = 1.5

Rows = Mapping[str, Result]  # one point's, by case


class Standings:
    """Points go by their rows' solution. A row is fresh if it was measured after its point was picked."""

    def __init__(self, cases: Sequence[str], min_effect_percent: float) -> None:
        self.cases = cases
        self.rows: defaultdict[str, dict[str, Result]] = defaultdict(dict)
        self.fresh: set[tuple[str, str]] = set()
        self._margin = 1 + min_effect_percent / 100

    def add(self, rows: Iterable[Result], are_fresh: bool = False) -> None:
        for row in rows:
            self.rows[row.solution][row.case] = row
            if are_fresh:
                self.fresh.add((row.solution, row.case))

    def time_us(self, name: str, cases: Sequence[str] = ()) -> float | None:
        """The geometric mean over these cases, or all. None unless every case is scored and timed."""
        rows = self.rows.get(name, {})
        if len(rows) < len(self.cases) or not all(map(counts, rows.values())):
            return None
        return _mean_us(rows, cases or self.cases)

    def ranked(self, cases: Sequence[str] = ()) -> list[str]:
        times = {name: time for name in self.rows if (time := self.time_us(name, cases))}
        return sorted(times, key=times.__getitem__)

    def best(self, cases: Sequence[str] = ()) -> str | None:
        """Only fresh rows count: among many first times, the lowest is as likely the luckiest."""
        return next((name for name in self.ranked(cases) if self.is_fresh(name, cases)), None)

    def is_fresh(self, name: str, cases: Sequence[str] = ()) -> bool:
        return all((name, case) in self.fresh for case in cases or self.cases)

    def is_surely_slower(self, name: str, other: str, cases: Sequence[str] = ()) -> bool:
        return _least_ratio(self.rows[name], self.rows[other], cases or self.cases) > 1

    def contenders(self, own: str | None = None) -> dict[str, list[str]]:
        """The points to measure again, each with its cases. `own` is what the winner is compared with."""
        wanted: defaultdict[str, set[str]] = defaultdict(set)
        for cases, most in ((self.cases, FINALISTS), *(([case], 1) for case in self.cases)):
            for name in self._may_be_best(cases, most):
                wanted[name].update(cases)
        if own and self.time_us(own):
            wanted[own].update(self.cases)
        stale = {
            name: [c for c in self.cases if c in wanted[name] and (name, c) not in self.fresh]
            for name in wanted
        }
        return {name: cases for name, cases in stale.items() if cases}

    def disturbed(self) -> dict[str, list[str]]:
        """The points that lack only times that other work has spoilt, each with those cases."""
        return {
            name: spoilt
            for name, rows in self.rows.items()
            if len(rows) == len(self.cases) and all(map(_may_count, rows.values()))
            if (spoilt := [case for case, row in rows.items() if not counts(row)])
        }

    def _may_be_best(self, cases: Sequence[str], most: int) -> list[str]:
        ranked, best = self.ranked(cases)[:most], self.best(cases)
        if best:
            to_beat = _mean_us(self.rows[best], cases) / self._margin
            ranked = [name for name in ranked if _mean_us(self.rows[name], cases) < to_beat]
        return [name for name in ranked if not self.is_surely_slower(name, ranked[0], cases)]


def counts(row: Result) -> bool:
    return row.scored and bool(row.time_us)


def _may_count(row: Result) -> bool:
    return counts(row) or (row.scored and row.was_disturbed)


def why_hopeless(rows: Rows, leader: Rows) -> str | None:
    """For a point that has only some of its rows. `leader` may be empty."""
    if lost := next((row for row in rows.values() if not _may_count(row)), None):
        return f"it cannot win after its row for {lost.case}"
    timed = [case for case, row in rows.items() if counts(row)]
    if timed and leader and _least_ratio(rows, leader, timed) > _CLEAR_LOSS:
        ratio = _mean_us(rows, timed) / _mean_us(leader, timed)
        return f"so far it takes {ratio:.1f} times as long as the fastest point"
    return None


def _least_ratio(rows: Rows, others: Rows, cases: Iterable[str]) -> float:
    """Of their times, by the intervals of `compare`, which allow for the drift between two processes."""
    changes = (time_change(others[case], rows[case], None) for case in cases)
    return geometric_mean(change.low if change else 1 for change in changes)


def _mean_us(rows: Rows, cases: Iterable[str]) -> float:
    return geometric_mean(rows[case].time_us or 0 for case in cases)
