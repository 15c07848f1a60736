"""The `feedback` command."""

import json
from collections.abc import Iterable
from pathlib import Path

import click

from harness.cli.options import json_option
from harness.cli.output import emit
from harness.core.result import Result, key_fields
from harness.core.text import printable


@click.command("feedback")
@click.argument("run", type=click.Path(path_type=Path))
@json_option
def feedback_command(run: Path, as_json: bool) -> None:
    """Say for each result of a run what to fix next.

    RUN is a run folder, a CSV or a .jsonl. With --json, each result has problem, solution, case, status and
    feedback. The wording of the feedback can change.
    """
    from harness.results.load import require_results

    print_feedback(require_results(run), as_json)


def print_feedback(results: Iterable[Result], as_json: bool = False) -> None:
    from harness.report.feedback import feedback

    for result in (each for each in results if each.role == "candidate"):
        if as_json:
            key = key_fields(result.key)
            emit(json.dumps(key | {"status": result.status.value, "feedback": feedback(result)}) + "\n")
        else:
            emit(printable(f"{result.problem}/{result.solution}") + f"\n{feedback(result)}\n\n")
