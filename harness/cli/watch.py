"""The `watch` command."""

import shlex
from pathlib import Path
from typing import Any

import click

from harness.cli.options import json_option, judging_options, read_flags
from harness.cli.output import INTERRUPTED, program, say, shorten

_FIELDS = """\
With --json, a save's rows are printed together. Each has a result's fields, and these:

\b
save, save_file       the save's number, and the copy of its file
save_rows             how many rows the save has
vs_last, vs_best      null, or the earlier `save`, the `verdict`, and the `speedup` over it
                      with `speedup_low` and `speedup_high`
best_save, best_file  the best save now, this one included, or null
prepare_s, total_s    seconds until the save was built, and until its last row
"""


@click.command(epilog=_FIELDS)
@click.argument("paths", nargs=-1, required=True, metavar="[REFERENCE] SOLUTION")
@judging_options
@json_option
def watch(paths: tuple[str, ...], **options: Any) -> None:
    """Judge a solution each time it is saved.

    SOLUTION is a workspace's file, or PROBLEM/NAME. Any other file needs its REFERENCE, as for `check`.
    Each case is compared with the last save and the best one. Every save's source and results are kept
    in results/watch/<time>/, unless -o names a folder. Ctrl-C ends it.
    """
    from harness.cli.watch_view import Screen
    from harness.formats.workspace import results_folder
    from harness.results.run_folder import new_dated_folder
    from harness.watch.loop import Watch
    from harness.watch.target import find_target

    if len(paths) > 2:
        raise click.UsageError("Name one solution, or a reference and one solution.")
    reference = paths[0] if len(paths) == 2 else None
    target = find_target(
        paths[-1],
        reference,
        options["cases"],
        options["variables"],
        options["root"],
        options["config"],
        read_flags(options),
    )
    output: Path = options["output"] or new_dated_folder(results_folder(target.workspace.root) / "watch")
    output = output.absolute()
    watching = Watch(target, output, Screen(output, options["as_json"]), is_new=not options["output"])
    try:
        say(f"Watching {shorten(target.candidate.path)}. Saves are kept in {shorten(output)}. Ctrl-C ends.")
        watching.run()
    except KeyboardInterrupt:
        click.get_current_context().exit(INTERRUPTED)
    finally:
        if best := watching.best:
            say(f"The best is save {best.number}: {shorten(best.copy)}")
        if (output / "saves").is_dir():
            say(f"For a page of all saves: {program()} report {shlex.quote(shorten(output))}")
