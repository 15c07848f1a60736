"""A comparison as a table and a summary, and those on a terminal."""

from collections import Counter

from rich.console import Console
from rich.text import Text

from harness.core.result import Result, Status
from harness.report.cells import (
    VERDICT_STYLES,
    count,
    duration,
    figure,
    one_line,
    say,
    show_table,
    status_text,
)
from harness.report.compare import Change, Pair, mean_time_ratio
from harness.report.table import MAX_TABLE_ROWS

FINDING_COLUMNS = ("A", "B", "change", "interval")
_CHANGE_STYLES = {Change.NEWLY_FAILING: "bold red", Change.FIXED: "green"}


def render_comparison(pairs: list[Pair], console: Console) -> None:
    rows = []
    for pair in shown_pairs(pairs):
        problem, solution, case = map(one_line, pair.key)
        rows.append([Text(problem), Text(case), Text(f"  {solution}"), *finding_cells(pair)])
    show_table(console, ("problem", "case", "  solution", *FINDING_COLUMNS), rows, right=("A", "B"))
    say(console)
    for line in summary(pairs):
        say(console, line)


def shown_pairs(pairs: list[Pair]) -> list[Pair]:
    """The rows that matter most, in their first order."""
    notable = {pair.key for pair in sorted(pairs, key=_importance)[:MAX_TABLE_ROWS]}
    return [pair for pair in pairs if pair.key in notable]


def finding_cells(pair: Pair) -> list[Text]:
    """The cells under FINDING_COLUMNS. They hold no text from the files."""
    parts = []
    if pair.change is not Change.SAME_STATUS:
        parts.append(Text(pair.change.label, _CHANGE_STYLES.get(pair.change, "")))
    if (ratio := pair.time_ratio) is not None:
        word = "regression" if pair.regression else pair.verdict or ""
        style = "bold red" if pair.regression else VERDICT_STYLES.get(pair.verdict, "")
        parts.append(Text(f"{_percent(ratio)} {word}".rstrip(), style))
    interval = " to ".join(map(_percent, pair.interval or ()))
    return [_side(pair.a), _side(pair.b), Text(", ").join(parts), Text(interval)]


def summary(pairs: list[Pair]) -> list[str]:
    """The lines under the table. They hold no text from the files."""
    changes = Counter(pair.change for pair in pairs)
    verdicts = Counter(pair.verdict for pair in pairs)
    counts = [f"{changes[change]} {change.label}" for change in Change if changes[change]]
    lines = [f"{count(len(pairs), 'row')}: {', '.join(counts)}"]
    if len(pairs) > MAX_TABLE_ROWS:
        lines.append(f"The table has the {MAX_TABLE_ROWS} rows that changed most; --json prints all.")
    if timed := [f"{verdicts[name]} {name}" for name in ("faster", "slower", "tie") if verdicts[name]]:
        lines.append(f"B against A: {', '.join(timed)}")
    mean = mean_time_ratio(pairs)
    if mean.value is None:
        lines.append("No row is scored and timed in both.")
    else:
        rows = count(mean.count, "scored row")
        lines.append(f"Geometric mean change in time: {_percent(mean.value)} over {rows}")
    if checked := [pair for pair in pairs if pair.regression is not None]:
        found = f"{sum(bool(pair.regression) for pair in checked)} of {count(len(checked), 'scored row')}"
        lines.append(f"Surely slower by more than {checked[0].limits.regression_percent:g}%: {found}")
    return lines


def _importance(pair: Pair) -> tuple[bool, int, bool, float]:
    ratio = pair.time_ratio or 1.0
    unclear = pair.verdict not in ("faster", "slower")
    return not pair.fails, list(Change).index(pair.change), unclear, -max(ratio, 1 / ratio)


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}" if ratio < 10 else f"{figure(ratio)}x"


def _side(result: Result | None) -> Text:
    """A bare time means that the row passed."""
    if result is None:
        return Text("-")
    if result.time_us is None:
        return status_text(result.status)
    if result.status is Status.PASS:
        return Text(duration(result.time_us))
    return Text.assemble(status_text(result.status), f" {duration(result.time_us)}")
