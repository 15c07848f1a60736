"""The `report` command."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from harness.cli.options import read_tree, root_option, scoring_options
from harness.cli.output import emit, say, shorten, warn
from harness.core.errors import UsageError
from harness.core.text import printable


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="The file to write.")
@click.option(
    "--traces", is_flag=True, help="Print the rows as traces of SOL-ExecBench and FlashInfer Trace."
)
@root_option
@scoring_options
def report(
    runs: tuple[Path, ...], output: Path | None, traces: bool, root: Path | None, **scoring: Any
) -> None:
    """Write a run as one offline HTML file.

    A RUN is a run folder, a CSV or a .jsonl; the default is the newest run in results/. Each gets its own
    file: report.html in a run folder, and NAME.html beside NAME.csv. Prints the paths.

    With -o, several runs get one page that ranks them. The options that `score` has too are for that page.

    --traces prints JSON Lines in place of writing a page. --problems says where the problems are now.
    """
    runs = runs or (_newest(root),)
    if traces:
        if output or scoring["baseline_times"] or scoring["against"]:
            hint = "Leave them out, and redirect stdout to a file."
            raise UsageError("-o, --baseline-times and --against do not apply to --traces.", hint)
        _print_traces(runs, scoring)
        return
    is_scoring = any(value not in (None, ()) for value in scoring.values())
    if output and (len(runs) > 1 or is_scoring):
        emit(printable(shorten(_write_leaderboard(runs, output, scoring))) + "\n")
        return
    if is_scoring:
        message = "--problems, --baseline-times and --against are for a page that ranks runs."
        raise UsageError(message, "Name that page with -o FILE.")
    for run in runs:
        emit(printable(shorten(_write(run, output))) + "\n")


def _newest(root: Path | None) -> Path:
    from harness.formats.workspace import results_folder
    from harness.results.run_folder import newest_run

    parent = results_folder(root)
    if (run := newest_run(parent)) is None:
        raise UsageError(f"{parent} holds no run.", "Name a run folder, a CSV or a .jsonl.")
    return run


def _print_traces(runs: Sequence[Path], scoring: Mapping[str, Any]) -> None:
    from harness.report.cells import count
    from harness.report.set_traces import traces_of

    tree, traces = read_tree(scoring), []
    for run in runs:
        found = traces_of(run, tree)
        traces += found.traces
        warn(f"{run}: left out {count(rows, 'row')}: {why}." for why, rows in found.left_out.items())
    if not traces:
        raise UsageError("No row can be given as a trace.", "A trace needs a failure, or a right row's time.")
    emit("".join(json.dumps(trace) + "\n" for trace in traces))


def _write(run: Path, output: Path | None) -> Path:
    from harness.report.html.page import write_page
    from harness.results.load import require_results
    from harness.results.run_folder import REPORT, RESULT_FILES

    results = require_results(run)
    folder = run if run.is_dir() else run.parent
    # Another CSV that lies in a run folder is not described by that folder's run.json.
    whole_run = run.is_dir() or run.name in RESULT_FILES
    record = _record(folder) if whole_run else {}
    is_run = run.is_dir() or bool(record)
    is_named = output is not None
    output = output or (folder / REPORT if is_run else run.with_suffix(".html"))
    _refuse_to_replace(output, [run], is_named)
    write_page(output, lambda: results, record, folder, folder.resolve().name if is_run else run.name)
    return output


def _write_leaderboard(runs: Sequence[Path], output: Path, scoring: Mapping[str, Any]) -> Path:
    from harness.report.html.leaderboard import boards_of_groups
    from harness.report.html.page import write_leaderboard
    from harness.report.stored_runs import gaps, read_runs, scored_groups

    _refuse_to_replace(output, runs, is_named=True)
    stored = read_runs(runs, read_tree(scoring), scoring["baseline_times"])
    if not (boards := boards_of_groups(scored_groups(stored, scoring["against"]))):
        raise UsageError("Nothing was judged in these runs.", "`feedback RUN` says what each sample lacked.")
    warn(gaps(stored))
    write_leaderboard(output, boards)
    return output


def _refuse_to_replace(output: Path, runs: Sequence[Path], is_named: bool) -> None:
    from harness.results.ownership import is_report
    from harness.results.run_folder import RUN_FILES

    folders = [run if run.is_dir() else run.parent for run in runs]
    inputs = [*runs, *(folder / name for folder in folders for name in RUN_FILES)]
    if output.resolve() in [path.resolve() for path in inputs]:
        raise UsageError(f"The report would overwrite {output}.", "Name an .html file with -o.")
    is_placeholder = is_named and output.is_file() and output.stat().st_size == 0  # as `mktemp` leaves it
    if os.path.lexists(output) and not (is_placeholder or is_report(output)):
        what = "a kernelgauge report" if output.is_file() else "a plain file"
        hint = "Move it away, or name another file with -o."
        raise UsageError(f"Cannot write {output}: it exists, and is not {what}.", hint)


def _record(folder: Path) -> dict[str, Any]:
    from harness.results.run_folder import stored_record

    try:
        return stored_record(folder)
    except UsageError as error:
        say(f"warning: {error.message} The report goes without it.")
        return {}
