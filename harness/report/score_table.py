"""Prints the lenient and the strict scores side by side, and the rows that set them apart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from harness.report.cells import count, figure, one_line, say
from harness.report.scores import STRICT, Group

_MAX_DIFFERENCES = 30


def render_scores(groups: Iterable[Group], console: Console) -> None:
    for group in groups:
        samples = count(group.sample_count, "sample")
        say(console)
        say(console, f"{one_line(group.title)}: {count(len(group.problems), 'problem')}, {samples}", "bold")
        scores = {rules: group.scores(rules) for rules in group.rules}
        columns = [dict(_cells(each)) for each in scores.values()]
        say(console, " " * 16 + "".join(f"{rules:>9}" for rules in group.rules), "bold")
        for name in columns[0]:
            say(console, f"{name:<16}" + "".join(f"{column[name]:>9}" for column in columns))
        if group.unjudged and group.rules != (STRICT,):
            say(
                console,
                f"{count(group.unjudged, 'sample')} could not be judged here, and count as wrong.",
                "yellow",
            )
        for rules, each in scores.items():
            if each["untimed"] and each["geometric_mean"]:
                untimed = count(each["untimed"], "right sample")
                say(console, f"The {rules} fast_p and mean leave out {untimed} with no speedup.", "yellow")
        if group.is_timed_on_cpu:
            say(console, "These speedups are from the CPU.", "yellow")
        _show_differences(group, console)


def _cells(scores: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "correct", f"{scores['correct']:.1%}"
    for p, share in scores["fast_p"].items():
        yield f"fast_{p}", "-" if share is None else f"{share:.1%}"
    yield "geometric mean", f"{figure(mean)}x" if (mean := scores["geometric_mean"]) else "-"
    for k, share in scores["pass_at_k"].items():
        yield f"pass@{k}", f"{share:.1%}"


def _show_differences(group: Group, console: Console) -> None:
    if not (differences := list(group.differences())):
        return
    causes = Counter(sample.why for _, sample in differences).most_common()
    say(console, "They differ on: " + ", ".join(f"{number} {one_line(why)}" for why, number in causes))
    for name, sample in differences[:_MAX_DIFFERENCES]:
        verdicts = f" lenient {one_line(sample.verdict or '')}, strict {one_line(sample.why)}"
        detail = f": {one_line(sample.message, 160)}" if sample.message else ""
        say(console, Text.assemble(f"  {one_line(name)}", verdicts, (detail, "dim")))
    if hidden := len(differences[_MAX_DIFFERENCES:]):
        say(console, f"  ... and {hidden} more; results.csv has `status` and `lenient` for each.")
