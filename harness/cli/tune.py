"""The `tune` command."""

from typing import TYPE_CHECKING, Any

import click

from harness.cli.options import (
    gate_options,
    json_option,
    judging_options,
    positive_number,
    ray_option,
    read_flags,
    resume_option,
)
from harness.cli.output import INTERRUPTED, say, shorten, warn

if TYPE_CHECKING:
    from harness.tuning.tuner import Tuner

_FIELDS = """\
With --json, each point has these fields, and the winner comes first.

\b
problem, solution        as in its rows, such as mine[BLOCK=128,WARPS=4]
point                    its values
status, reason, message  those of its first row that failed or was not scored and timed
time_us, speedup         geometric means over the cases, or null if it cannot win
winner                   whether it won
remeasured               whether all its rows come from the second measurement
best_for                 the cases for which it is the best
results                  its rows
"""


@click.command(epilog=_FIELDS)
@click.argument("targets", nargs=-1, metavar="[REFERENCE] SOLUTION")
@click.option(
    "--grid",
    metavar="NAME=VALUES",
    multiple=True,
    help="A constant and its values, such as BLOCK=128,256 or BLOCK=32:1024:x2. Repeatable.",
)
@click.option(
    "--budget",
    metavar="SECONDS",
    callback=positive_number("s"),
    help="End after about this long, and drop clear losers early.",
)
@click.option("--write", is_flag=True, help="Save the winner beside the solution, as NAME_tuned.py.")
@judging_options
@ray_option
@gate_options
@resume_option
@json_option
def tune(
    targets: tuple[str, ...], grid: tuple[str, ...], budget: float | None, write: bool, **options: Any
) -> None:
    """Find the fastest values of a solution's constants.

    SOLUTION is PROBLEM/NAME or a file. A loose file comes after its REFERENCE, as in `check`. The file is
    not edited. Each point is checked in full, and the fastest are measured again to pick the winner.
    Results go to results/tune/<time>/ unless -o names a folder.

    A constant may stand in the solution, or in a helper file in its folder.
    """
    from harness.api import Request, open_run
    from harness.cli.evaluation import say_how_to_resume, write_report
    from harness.cli.gates import Gates
    from harness.cli.progress import Display
    from harness.cli.tune_view import print_points, show_standings
    from harness.tuning.saving import require_room_beside
    from harness.tuning.tuner import Tuner

    if len(targets) > 2 or not (targets or options["resume"]):
        raise click.UsageError("Name one solution, or a reference and one candidate.")
    request = Request(
        command="tune",
        reference=targets[0] if len(targets) == 2 else None,
        targets=targets[-1:],
        root=options["root"],
        config=options["config"],
        flags=read_flags(options),
        output=options["output"],
        resume=options["resume"],
        cases=options["cases"],
        variables=options["variables"],
        grid=grid,
    )
    run, gates, saved = open_run(request), Gates.of(options), None
    try:
        with run.closing(), Display(as_json=False) as display:
            tuner = Tuner(run, budget)
            if write:
                require_room_beside(tuner.candidate.path)
            tuner.run(display)
            if (winner := tuner.standings.best()) and write:
                saved = tuner.save(winner)
    except KeyboardInterrupt:
        write_report(run.folder)
        say_how_to_resume("tune", run.folder, gates.options() + (["--write"] if write else []))
        click.get_current_context().exit(INTERRUPTED)
    (print_points if options["as_json"] else show_standings)(tuner)
    say(f"Results: {shorten(run.folder.path)}")
    write_report(run.folder)
    if saved:
        say(f"Saved: {shorten(saved)}")
        if any(run.folder.record["command"][option] for option in ("cases", "set")):
            warn([f"{saved.name} has been judged only on the cases of --case and --set."])
    unmet = gates.report(run.folder.results(), timed=tuner.standings.rows.get(winner or "", {}).values())
    click.get_current_context().exit(max(_exit_code(tuner), unmet))


def _exit_code(tuner: "Tuner") -> int:
    """Most grids hold points that fail, so those count only if none is left to win."""
    from harness.cli.evaluation import exit_code
    from harness.core.errors import MachineError, UsageError

    points = [list(rows.values()) for rows in tuner.standings.rows.values()]
    if tuner.standings.best():
        return exit_code(row for rows in points for row in rows if not row.failed)
    unfailed = [row for rows in points if not any(each.failed for each in rows) for row in rows]
    if not unfailed:
        why, code = "each one that was tried failed on some case", 1
    elif flawed := next((row for row in unfailed if row.problem_flaw), None):
        why, code = f"{flawed.case} cannot judge: {flawed.problem_flaw}", UsageError.exit_code
    elif code := exit_code(unfailed):
        why = "the reference or the machine is at fault"
    elif tuner.standings.disturbed():
        why, code = "other work kept the machine too busy to time them", MachineError.exit_code
    else:
        why = "none was timed on every case. With no GPU, only code for the CPU is timed"
        code = MachineError.exit_code
    say(f"No point wins: {why}.")
    return max(code, *map(exit_code, points))
