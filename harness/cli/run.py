"""The `run` command."""

from typing import Any

import click

from harness.cli.options import evaluation_options, tree_options


@click.command()
@click.argument("targets", nargs=-1, metavar="[NAME or PATH]...")
@tree_options
@click.option(
    "--solutions",
    metavar="PATH",
    multiple=True,
    help="A folder of samples, or a .jsonl of answers. Repeatable.",
)
@evaluation_options
def run(targets: tuple[str, ...], **options: Any) -> None:
    """Evaluate a workspace's solutions (the default).

    A target is a problem (softmax), one of its solutions (softmax/NAME), or a solution file or folder.
    With none, everything is evaluated. Results go to results/<time>/ unless -o names a folder.
    The word `run` may be left out, except before a problem that has a command's name.
    """
    from harness.cli.evaluation import evaluate_and_show

    click.get_current_context().exit(evaluate_and_show("run", None, targets, options))
