"""What changed from one set of results to another."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from rich.console import Console
from rich.text import Text

from harness.core.result import Result, Status
from harness.core.settings import Settings
from harness.report.cells import (
    VERDICT_STYLES,
    GeometricMean,
    count,
    device_label,
    duration,
    figure,
    one_line,
    say,
    show_table,
    status_text,
)
from harness.report.table import MAX_TABLE_ROWS

_MIN_EFFECT = 1 + Settings().min_effect_percent / 100


class Change(StrEnum):
    """In the order of how much each matters."""

    NEWLY_FAILING = "newly_failing"
    FIXED = "fixed"
    STATUS_CHANGED = "status_changed"
    ADDED = "added"
    REMOVED = "removed"
    SAME_STATUS = "same_status"

    @property
    def label(self) -> str:
        return self.value.replace("_", " ")


@dataclass(frozen=True)
class Pair:
    """One (problem, solution, case) in A and in B. At most one of them is missing."""

    key: tuple[str, str, str]
    a: Result | None
    b: Result | None

    @property
    def change(self) -> Change:
        if self.a is None or self.b is None:
            return Change.ADDED if self.a is None else Change.REMOVED
        if self.b.failed and not self.a.failed:
            return Change.NEWLY_FAILING
        # `built` shows that a file compiles, and no more than that.
        compiles = self.a.status is Status.COMPILE_ERROR and self.b.status is Status.BUILT
        if self.a.failed and (self.b.status is Status.PASS or compiles):
            return Change.FIXED
        return Change.SAME_STATUS if self.a.status is self.b.status else Change.STATUS_CHANGED

    @property
    def time_ratio(self) -> float | None:
        """B's time over A's."""
        if self.a and self.b and self.a.time_us and self.b.time_us:
            return self.b.time_us / self.a.time_us
        return None

    @property
    def verdict(self) -> str | None:
        """B against A, where both have an interval."""
        a, b, ratio = _time_interval(self.a), _time_interval(self.b), self.time_ratio
        if a is None or b is None or ratio is None:
            return None
        if b[0] > a[1] and ratio > _MIN_EFFECT:
            return "slower"
        return "faster" if b[1] < a[0] and ratio < 1 / _MIN_EFFECT else "tie"

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = dict(zip(("problem", "solution", "case"), self.key, strict=True))
        values["change"] = self.change.value
        for name in ("status", "time_us", "speedup", "device_name"):
            values |= {f"{name}_a": getattr(self.a, name, None), f"{name}_b": getattr(self.b, name, None)}
        ratio = self.time_ratio
        return values | {"time_ratio": ratio and float(f"{ratio:.6g}"), "verdict": self.verdict}


def pair_up(a: Iterable[Result], b: Iterable[Result]) -> list[Pair]:
    """Rows are matched by key, and listed by problem, case and solution."""
    before, after = ({result.key: result for result in results} for results in (a, b))
    keys = sorted(before.keys() | after.keys(), key=lambda key: (key[0], key[2], key[1]))
    return [Pair(key, before.get(key), after.get(key)) for key in keys]


def mean_time_ratio(pairs: Iterable[Pair]) -> GeometricMean:
    """Over the rows that are scored and timed on both sides."""
    mean = GeometricMean()
    for pair in pairs:
        if pair.a and pair.b and pair.a.scored and pair.b.scored:
            mean.add(pair.time_ratio)
    return mean


def warnings(pairs: list[Pair]) -> list[str]:
    """Reasons to doubt that a change is the solution's doing."""
    both = [(pair.a, pair.b) for pair in pairs if pair.a and pair.b]
    if not both:
        return ["A and B have no row in common. Rows are matched by problem, solution and case."]
    devices = {(device_label(a), device_label(b)) for a, b in both if _on_different_devices(a, b)}
    return [f"A ran on {a} and B on {b}, so times differ with the hardware." for a, b in sorted(devices)]


def render_comparison(pairs: list[Pair], console: Console) -> None:
    shown = pairs
    if len(pairs) > MAX_TABLE_ROWS:
        notable = set(sorted(pairs, key=_importance)[:MAX_TABLE_ROWS])
        shown = [pair for pair in pairs if pair in notable]
    header = ("problem", "case", "  solution", "A", "B", "change")
    show_table(console, header, [_cells(pair) for pair in shown], right=("A", "B"))
    if len(shown) < len(pairs):
        say(console, f"These are the {len(shown)} rows that changed most; --json prints all.", "dim")
    changes = Counter(pair.change for pair in pairs)
    verdicts = Counter(pair.verdict for pair in pairs)
    counts = [f"{changes[change]} {change.label}" for change in Change if changes[change]]
    say(console)
    say(console, f"{count(len(pairs), 'row')}: {', '.join(counts)}")
    if timed := [f"{verdicts[name]} {name}" for name in ("faster", "slower", "tie") if verdicts[name]]:
        say(console, f"B against A: {', '.join(timed)}")
    mean = mean_time_ratio(pairs)
    if mean.value is None:
        say(console, "No row is scored and timed in both.")
    else:
        rows = count(mean.count, "scored row")
        say(console, f"Geometric mean change in time: {_percent(mean.value)} over {rows}")


def _time_interval(result: Result | None) -> tuple[float, float] | None:
    """The time with the relative uncertainty of the speedup, which is the interval that a result stores."""
    if result and result.time_us and result.speedup and result.speedup_low and result.speedup_high:
        reference = result.time_us * result.speedup
        return reference / result.speedup_high, reference / result.speedup_low
    return None


def _on_different_devices(a: Result, b: Result) -> bool:
    if a.device_name and b.device_name:
        return a.device_name != b.device_name
    return (a.device == "cpu") != (b.device == "cpu")


def _importance(pair: Pair) -> tuple[int, float]:
    ratio = pair.time_ratio or 1.0
    return list(Change).index(pair.change), -max(ratio, 1 / ratio)


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"{figure(ratio)}x"


def _cells(pair: Pair) -> list[Text]:
    problem, solution, case = map(one_line, pair.key)
    if pair.change is not Change.SAME_STATUS:
        style = {Change.NEWLY_FAILING: "bold red", Change.FIXED: "green"}.get(pair.change, "")
        change = Text(pair.change.label, style)
    elif pair.time_ratio is not None:
        text = f"{_percent(pair.time_ratio)} {pair.verdict or ''}".rstrip()
        change = Text(text, VERDICT_STYLES.get(pair.verdict, ""))
    else:
        change = Text()
    return [Text(problem), Text(case), Text(f"  {solution}"), _side(pair.a), _side(pair.b), change]


def _side(result: Result | None) -> Text:
    """A bare time means that the row passed."""
    if result is None:
        return Text("-")
    if result.time_us is None:
        return status_text(result.status)
    if result.status is Status.PASS:
        return Text(duration(result.time_us))
    return Text.assemble(status_text(result.status), f" {duration(result.time_us)}")
