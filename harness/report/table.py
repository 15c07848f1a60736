"""The table at the end of a run, what went wrong, and the totals."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.core.result import Result, Status
from harness.core.text import printable
from harness.report.cells import (
    INTERPRETER,
    VERDICT_STYLES,
    GeometricMean,
    count,
    device_label,
    duration,
    figure,
    needs_explaining,
    one_line,
    say,
    show_table,
    status_text,
)

MAX_TABLE_ROWS = 300
MAX_FAILURES = 20
_MAX_MESSAGE_LINES = 12
_MAX_CASES_NAMED = 4
_HEADER = (
    "problem",
    "case",
    "  solution",
    "back end",
    "status",
    "time",
    "reference",
    "speedup",
    "lowered",
    "GB/s",
    "TFLOP/s",
    "ceiling",
    "wall",
)
_INTERPRETED = f"interpreted: checked in {INTERPRETER}; not timed, not yet run on a GPU."
_BUILT = "built: compiled, but not run on this machine."
_LAUNCH_BOUND = "wall: the speedup of calls back to back, shown where a call is bound by its launch."
_LOWERED = "lowered: the speedup over the reference when it uses the allowed precision too."
_CEILING = "ceiling: the share of a copy's bandwidth, or of a matrix product's rate where that is nearer."
_ON_CPU = "cpu: timed against the reference on the CPU, which says nothing about a GPU."


def render_results(
    results: Iterable[Result], console: Console, folder: Path | None = None, table_too: bool = True
) -> None:
    """Reads `results` once, in bounded memory. `folder` is the run's, to complete the paths of logs."""
    tally = _Tally()
    for result in results:
        tally.add(result)
    total = tally.statuses.total()
    if not total:
        say(console, "No results.")
        return
    if table_too and total <= MAX_TABLE_ROWS:
        _show_rows(tally.rows, console)
    elif table_too:
        say(console, f"The table is left out past {MAX_TABLE_ROWS} rows; results.csv has all {total}.")
    for note in tally.notes:
        console.print(Text(note, "dim"))
    failures = list(tally.failures.values())[: None if total <= MAX_TABLE_ROWS else MAX_FAILURES]
    for failure in failures:
        failure.show(console, folder)
    say(console)
    if hidden := tally.failure_rows - sum(failure.rows for failure in failures):
        say(console, f"... and {count(hidden, 'more row')} with a message in results.csv.")
    counts = (
        Text.assemble(f"{tally.statuses[status]} ", status_text(status))
        for status in Status
        if tally.statuses[status]
    )
    baselines = f" ({count(tally.baselines, 'baseline row')} included)" if tally.baselines else ""
    say(console, Text.assemble(f"{count(total, 'row')}: ", Text(", ").join(counts), baselines))
    for device, mean in tally.means.items():
        rows = count(mean.count, "scored row")
        say(console, f"Geometric mean speedup on {device}: {figure(mean.value)}x over {rows}")


def plain_line(result: Result) -> str:
    """One row on one line, for progress where there is no terminal."""
    parts = [f"{_name(result)} [{one_line(result.case)}] {result.status.value}"]
    if result.reason:
        parts.append(f"({one_line(result.reason)})")
    if result.time_us is not None:
        parts.append(f"{duration(result.time_us)} on {one_line(result.device)}")
    if result.speedup is not None:
        parts.append(_speedup(result).plain)
    if result.message and result.status is not Status.PASS:
        parts.append("- " + one_line(result.message.strip().partition("\n")[0]))
    if result.warning:
        parts.append(f"- warning: {one_line(result.warning)}")
    return " ".join(parts)


class _Failure:
    """The rows of one solution that say the same thing, as a compile error does for every case."""

    def __init__(self, first: Result) -> None:
        self.first = first
        self.rows = 0
        self.cases: list[str] = []

    def add(self, result: Result) -> None:
        self.rows += 1
        if self.rows <= _MAX_CASES_NAMED:
            self.cases.append(one_line(result.case))

    def show(self, console: Console, folder: Path | None) -> None:
        result = self.first
        cases = ", ".join(self.cases) + (", ..." if self.rows > len(self.cases) else "")
        detail = one_line(", ".join(filter(None, (result.reason, result.phase and f"phase {result.phase}"))))
        title = Text.assemble((_name(result), "bold"), f" [{cases}] ", status_text(result.status))
        say(console)
        say(console, title.append(f" ({detail})" if detail else ""))
        if result.file:
            say(console, f"  {one_line(result.file, 4096)}{f':{result.line}' if result.line else ''}")
        lines = printable(result.message or "").strip("\n").splitlines()
        for line in lines[:_MAX_MESSAGE_LINES]:
            say(console, f"  {line}")
        if len(lines) > _MAX_MESSAGE_LINES:
            say(console, f"  ... {count(len(lines) - _MAX_MESSAGE_LINES, 'more line')}", "dim")
        if result.log:
            say(console, f"  log: {one_line(str((folder or Path()) / result.log), 4096)}", "dim")


class _Tally:
    def __init__(self) -> None:
        self.rows: list[Result] = []
        self.statuses: Counter[Status] = Counter()
        self.baselines = 0
        self.means: dict[str, GeometricMean] = {}
        self.notes: dict[str, None] = {}
        self.failures: dict[tuple[object, ...], _Failure] = {}
        self.failure_rows = 0

    def add(self, result: Result) -> None:
        self.statuses[result.status] += 1
        self.baselines += result.role == "baseline"
        if len(self.rows) < MAX_TABLE_ROWS:
            self.rows.append(result)
        if result.scored and (result.speedup or 0) > 0:
            self.means.setdefault(device_label(result), GeometricMean()).add(result.speedup)
        if result.status is Status.BUILT:
            self.notes[_BUILT] = None
        elif result.status is Status.SELF_CHECKED:
            self.notes[one_line(f"self_checked: {result.message}.")] = None
        elif result.reason == "interpreted":
            self.notes[_INTERPRETED] = None
        elif result.device == "cpu" and result.time_us is not None:
            self.notes[_ON_CPU] = None
        if _launch_bound_speedup(result):
            self.notes[_LAUNCH_BOUND] = None
        if result.lowered_speedup:
            self.notes[_LOWERED] = None
        if result.ceiling_share:
            self.notes[_CEILING] = None
        if result.warning and len(self.notes) < MAX_FAILURES:
            of_the_gpu = result.warning.startswith(("the GPU", "another process"))  # said once for all rows
            whose = "" if of_the_gpu else f" {_name(result)}:"
            self.notes[one_line(f"warning:{whose} {result.warning}.", 400)] = None
        if result.problem_flaw and len(self.notes) < MAX_FAILURES:
            flaw = (
                f"{result.problem} [{result.case}] cannot judge, so it is not scored: {result.problem_flaw}."
            )
            self.notes[one_line(flaw, 400)] = None
        if needs_explaining(result):
            self.failure_rows += 1
            key = (result.problem, result.solution, result.status, result.message, result.line)
            if key in self.failures or len(self.failures) < MAX_TABLE_ROWS:
                self.failures.setdefault(key, _Failure(result)).add(result)


def _show_rows(results: list[Result], console: Console) -> None:
    cases: dict[tuple[str, str], list[Result]] = {}
    for result in sorted(results, key=lambda each: each.problem):
        cases.setdefault((result.problem, result.case), []).append(result)
    rows = []
    for group in cases.values():
        group.sort(key=lambda each: (not each.scored, -(each.speedup or 0), each.solution))
        marked: set[str] = set()
        for result in group:
            # The mark recommends a solution, and one that loses to the reference is of no use.
            best = result.scored and (result.speedup or 0) >= 1 and device_label(result) not in marked
            if best:
                marked.add(device_label(result))
            rows.append(_cells(result, best))
    show_table(
        console, _HEADER, rows, right=("time", "reference", "lowered", "GB/s", "TFLOP/s", "ceiling", "wall")
    )
    if any(result.scored and (result.speedup or 0) >= 1 for result in results):
        say(console, "* the best scored solution of its case", "dim")


def _cells(result: Result, best: bool) -> list[Text]:
    return [
        Text(one_line(result.problem)),
        Text(one_line(result.case)),
        Text(f"{'*' if best else ' '} {one_line(result.solution)}", "bold" if best else ""),
        Text(one_line(result.backend)),
        status_text(result.status),
        Text(duration(result.time_us)),
        Text(duration(result.reference_time_us)),
        _speedup(result),
        Text(f"{figure(result.lowered_speedup)}x" if result.lowered_speedup else ""),
        Text(figure(result.gbps)),
        Text(figure(result.tflops)),
        Text(f"{result.ceiling_share:.0%}" if result.ceiling_share else ""),
        Text(f"{figure(wall)}x" if (wall := _launch_bound_speedup(result)) else ""),
    ]


def _launch_bound_speedup(result: Result) -> float | None:
    """The speedup on the wall clock, for a call that leaves the GPU idle most of that time."""
    if result.bound != "launch" or not (result.wall_us and result.reference_wall_us):
        return None
    return result.reference_wall_us / result.wall_us


def _speedup(result: Result) -> Text:
    """The speedup, or why a row that did not fail has none."""
    if result.speedup is not None:
        text = f"{figure(result.speedup)}x {one_line(result.verdict or '')}".rstrip()
        return Text(text, VERDICT_STYLES.get(result.verdict, "") if result.scored else "dim")
    if result.status in (Status.BUILT, Status.SKIPPED):
        return Text("not run", "dim")
    if result.reason == "interpreted":
        return Text("interpreted", "dim")
    if result.ruled_out and result.status.may_be_timed:
        return Text("ruled out", "yellow")
    return Text("not timed" if result.status.may_be_timed else "", "dim")


def _name(result: Result) -> str:
    return f"{one_line(result.problem)}/{one_line(result.solution)}"
