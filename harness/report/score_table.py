"""Prints the lenient and the strict scores side by side, and the rows that set them apart."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from harness.core import kernelbench
from harness.core.unjudged import causes
from harness.report.cells import count, figure, one_line, say
from harness.report.leaderboard import make_boards, on_the_same_problems
from harness.report.leaderboard_table import render_boards, some
from harness.report.scores import Group, first_line
from harness.report.table import MAX_TABLE_ROWS

_MAX_DIFFERENCES = 30


def render_scores(groups: Sequence[Group], console: Console) -> None:
    """Several runs are ranked at the end."""
    is_contest = len({group.run for group in groups}) > 1
    for group in on_the_same_problems(groups):
        samples = count(len(group.samples), "sample")
        say(console)
        say(console, f"{one_line(group.title)}: {count(len(group.problems), 'problem')}, {samples}", "bold")
        if partial := group.partial:
            say(console, f"Not judged in full: {some(partial)}.", "yellow")
        if not group.is_judged:
            say(console, f"Nothing was judged ({causes(group.unjudged)}), so there are no scores.", "yellow")
            continue
        scores = {rules: group.scores(rules) for rules in group.rules}
        columns = [dict(_cells(*group.bounds(rules))) for rules in group.rules]
        width = 17 if group.unjudged else 9
        say(console, " " * 16 + "".join(f"{rules:>{width}}" for rules in group.rules), "bold")
        if any(each["sol_score"] is not None for each in scores.values()):
            for column, each in zip(columns, scores.values(), strict=True):
                column["SOL score"] = "-" if each["sol_score"] is None else f"{each['sol_score']:.3f}"
        for name in columns[0]:
            say(console, f"{name:<16}" + "".join(f"{column[name]:>{width}}" for column in columns))
        if group.unjudged:
            which = f"{count(len(group.unjudged), 'sample')} could not be judged ({causes(group.unjudged)})"
            say(console, f"{which}. A range runs from all of those wrong to all right.", "yellow")
        for rules, each in scores.items():
            if each["untimed"] and each["geometric_mean"]:
                untimed = count(each["untimed"], "right sample")
                note = f"The {rules} mean leaves out {untimed} with no speedup, which is not fast in fast_p."
                say(console, note, "yellow")
            if each["no_limit"] and each["sol_score"] is not None:
                left_out = count(each["no_limit"], "right sample")
                say(console, f"The {rules} SOL score leaves out {left_out} with no known limit.", "yellow")
        if not is_contest and (missing := group.missing):  # or else the leaderboard names them
            say(console, f"Missing, and counted as failed: {some(missing)}.")
        if group.is_timed_on_cpu:
            say(console, "These speedups are from the CPU.", "yellow")
        if group.is_best_of:
            say(console, "Each problem counts with its best solution.")
        if group.against:
            _show_speedups(group, console)
        _show_differences(group, console)
    if is_contest:
        render_boards(make_boards(groups), console)


def _show_speedups(group: Group, console: Console) -> None:
    say(console, f"Speedups are over {one_line(group.against)}.")
    outcomes = [group.outcomes(rules) for rules in group.rules]
    right = outcomes[0].index[outcomes[0].correct | outcomes[-1].correct]
    names = {name: one_line(name) for name in right[:MAX_TABLE_ROWS]}
    width = max(map(len, names.values()), default=0)
    for name, shown in names.items():
        speedups = (each.speedup[name] for each in outcomes)
        cells = (f"{figure(speedup)}x" if speedup > 0 else "-" for speedup in speedups)
        say(console, f"  {shown:<{width}}" + "".join(f"{cell:>9}" for cell in cells))
    if len(right) > len(names):
        say(console, f"  ... and {len(right) - len(names)} more; --json has them all.")


def _cells(low: dict[str, Any], high: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "correct", _share(low["correct"], high["correct"])
    for p, share in low["fast_p"].items():
        yield f"fast_{p}", "-" if share is None else _share(share, high["fast_p"][p])
    yield "geometric mean", f"{figure(mean)}x" if (mean := low["geometric_mean"]) else "-"
    for k, share in low["pass_at_k"].items():
        yield f"pass@{k}", _share(share, high["pass_at_k"][k])


def _share(low: float, high: float) -> str:
    return f"{low:.1%}" if low == high else f"{low:.1%} to {high:.1%}"


def _show_differences(group: Group, console: Console) -> None:
    if not (differences := group.differences()):
        return
    causes = Counter(sample.why for sample in differences).most_common()
    say(console, "They differ on: " + ", ".join(f"{number} {one_line(why)}" for why, number in causes))
    for sample in differences[:_MAX_DIFFERENCES]:
        name = f"{group.name(sample.problem_id)}/{kernelbench.sample_name(sample.sample_id)}"
        verdicts = f" lenient {sample.lenient}, strict {one_line(sample.why)}"
        detail = f": {one_line(message, 160)}" if (message := first_line(sample.message)) else ""
        say(console, Text.assemble(f"  {one_line(name)}", verdicts, (detail, "dim")))
    if hidden := len(differences[_MAX_DIFFERENCES:]):
        say(console, f"  ... and {hidden} more; results.csv has `status` and `lenient` for each.")
