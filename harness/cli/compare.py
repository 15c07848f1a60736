"""kernelgauge compare"""

import json
import re
from pathlib import Path

import click
from rich.console import Console

from harness.cli.output import emit, warn
from harness.core.errors import MachineError, UsageError
from harness.core.text import printable
from harness.core.unjudged import unjudged_exit_code

_PERCENT = re.compile(r"\s*\+?(\d{1,9}(?:\.\d*)?|\.\d+)\s*%?\s*")


def _percent(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := _PERCENT.fullmatch(text)):
        message = f"{option.opts[0]} cannot be '{printable(text, 40)}'."
        raise UsageError(message, "Give a percentage of 0 or more, such as 5, 2.5 or 5%.")
    return float(match[1])


_FIELDS = """\
With --json, each row has these fields. What is unknown is null.

\b
problem, solution, case  the row's key
change                   newly_failing, fixed, status_changed, added, removed or same_status
time_ratio               B's time over A's, from time_ratio_low to time_ratio_high
verdict                  faster, slower or tie
regression               true or false, where --fail-on-regression checked the row

It also has status, time_us, speedup, device_name, versions and method, each with _a and with _b.
"""


@click.command(epilog=_FIELDS)
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option(
    "--fail-on-regression",
    metavar="PERCENT",
    callback=_percent,
    help="Exit with 1 when the whole interval of a scored row is more than this much slower, "
    "and with 2 or 3 when rows could not be judged or timed.",
)
@click.option(
    "--drift",
    metavar="PERCENT",
    callback=_percent,
    help="How far unchanged code moves between runs. Default: 2% plus 0.2 us on a GPU, 20% on a CPU.",
)
@click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown, warnings included.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a row, and no table.")
def compare(
    a: Path, b: Path, fail_on_regression: float | None, drift: float | None, as_markdown: bool, as_json: bool
) -> None:
    """Show what changed from run A to run B.

    Each is a run folder, a CSV, a .jsonl or an eval_results.json. Exits with 1 when a row fails in B, and is
    in A without failing. A row that only one of them has does not count. A PERCENT of 5 is the same as 5%.
    """
    from harness.report.compare import COLUMNS, compare_results
    from harness.report.compare_markdown import markdown
    from harness.report.compare_table import render_comparison
    from harness.report.compare_warnings import warnings
    from harness.results.load import require_frame

    if as_json and as_markdown:
        raise UsageError("--json and --markdown both print to stdout.", "Give one of them.")
    before, after = (require_frame(run, COLUMNS) for run in (a, b))
    comparison = compare_results(before, after, fail_on_regression, drift)
    if as_json:
        emit("".join(json.dumps(row) + "\n" for row in comparison.to_dicts()))
    elif as_markdown:
        emit(markdown(comparison))
    else:
        render_comparison(comparison, Console())
    warn(warnings(comparison))
    if comparison.changes.fails.any():
        click.get_current_context().exit(1)
    if fail_on_regression is None:
        return
    if statuses := comparison.unjudged():
        click.get_current_context().exit(unjudged_exit_code(statuses))
    if comparison.lacks_times():
        click.get_current_context().exit(MachineError.exit_code)
    if comparison.shares_no_row():
        click.get_current_context().exit(UsageError.exit_code)
