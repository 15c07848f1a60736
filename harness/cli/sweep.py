"""The `sweep` command."""

from typing import Any

import click

from harness.cli.options import evaluation_options


@click.command()
@click.argument("targets", nargs=-1, metavar="PROBLEM or SOLUTION...")
@click.option(
    "--axis",
    "axis_options",
    metavar="NAME=VALUES",
    multiple=True,
    help="Such as cols=256:12672:128, cols=256:16384:x2, cols=64,300 or rows=4096. Repeatable.",
)
@evaluation_options
def sweep(targets: tuple[str, ...], axis_options: tuple[str, ...], **options: Any) -> None:
    """Check and time a problem's solutions along an axis, and plot them.

    The axis comes from `sweep` in problem.yaml, or from --axis. Each point is a case with every check, in
    the problem's first dtype. The reference's line is the median of its times beside the solutions.

    Naming a problem takes its solutions and all its baselines, or those of --baseline. With a GPU, C++ that
    runs on the CPU is left out unless it is named.
    """
    from harness.cli.evaluation import evaluate_and_show
    from harness.formats.axis import read_option

    axes = {name: values for text in axis_options for name, values in read_option(text).items()}
    click.get_current_context().exit(evaluate_and_show("sweep", None, targets, options | {"axes": axes}))
