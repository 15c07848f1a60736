"""kernelgauge compare"""

import json
from pathlib import Path

import click
from rich.console import Console

from harness.core.errors import UsageError
from harness.core.result import Result
from harness.report.compare import Change, pair_up, render_comparison, warnings
from harness.store.csv_file import read_results


@click.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a row, and no table.")
def compare(a: Path, b: Path, as_json: bool) -> None:
    """Show what changed from run A to run B.

    Each is a run folder, a results.csv or a results.jsonl. Exits with 1 when a row fails in B that did
    not fail in A.
    """
    pairs = pair_up(_read(a), _read(b))
    if as_json:
        for pair in pairs:
            click.echo(json.dumps(pair.to_dict()))
    else:
        render_comparison(pairs, Console())
    for warning in warnings(pairs):
        click.echo(f"warning: {warning}", err=True)
    if any(pair.change is Change.NEWLY_FAILING for pair in pairs):
        click.get_current_context().exit(1)


def _read(path: Path) -> list[Result]:
    if not (results := read_results(path)):
        raise UsageError(f"{path} holds no results.", "Name a run that finished at least one row.")
    return results
