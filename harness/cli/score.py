"""The `score` command."""

import json
from pathlib import Path

import click

from harness.cli.options import json_option
from harness.cli.output import emit, make_console, say, shorten
from harness.core.errors import UsageError


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=click.Path(path_type=Path))
@click.option(
    "--export",
    "folder",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write eval_results.json there.",
)
@json_option
def score(runs: tuple[Path, ...], folder: Path | None, as_json: bool) -> None:
    """Give KernelBench's scores, lenient and strict.

    A RUN is a run folder, a CSV, a .jsonl or an eval_results.json. Each level of each run is scored.
    """
    from harness.report.export import export
    from harness.report.score_table import render_scores
    from harness.report.scores import LENIENT, group_results
    from harness.store.csv_file import require_results
    from harness.store.run_folder import RESULT_FILES, stored_record

    groups = []
    for run in runs:
        record = (
            stored_record(run if run.is_dir() else run.parent)
            if run.is_dir() or run.name in RESULT_FILES
            else {}
        )
        if not (found := group_results(require_results(run), record, str(run) if len(runs) > 1 else "")):
            hint = "Score a run that was made with --problems and --solutions."
            raise UsageError(f"{run} holds no samples of KernelBench's problems.", hint)
        groups += found
    if as_json:
        emit("".join(json.dumps(group.to_dict()) + "\n" for group in groups))
    else:
        render_scores(groups, make_console())
    for group in groups if folder else ():
        if folder and LENIENT in group.rules:
            say(f"For KernelBench: {shorten(export(group, folder.absolute()))}")
        else:
            say(f"warning: {group.title} has no lenient verdicts to export.")
