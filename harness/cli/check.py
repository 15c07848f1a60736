"""The `check` command."""

from typing import Any

import click

from harness.cli.options import evaluation_options


@click.command()
@click.argument("reference", required=False, metavar="REFERENCE")
@click.argument("candidates", nargs=-1, metavar="CANDIDATE...")
@evaluation_options
def check(reference: str | None, candidates: tuple[str, ...], **options: Any) -> None:
    """Evaluate loose files, with no workspace.

    REFERENCE is a file that defines Model, or a problem's name or folder. Each CANDIDATE is a file that
    defines ModelNew, or a folder of them. Results go to the cache folder unless -o names another.
    """
    if not candidates and (reference or not options["resume"]):
        raise click.UsageError("Name a reference and at least one candidate.")
    from harness.cli.evaluation import evaluate_and_show

    click.get_current_context().exit(evaluate_and_show("check", reference, candidates, options))
