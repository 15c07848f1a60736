"""What `run`, `check` and `sweep` share: carrying out a request, showing it, and choosing the exit code."""

import importlib
import os
import shlex
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.api import Request, open_run
from harness.cli.feedback import print_feedback
from harness.cli.gates import Gates
from harness.cli.options import read_flags, read_tree
from harness.cli.output import INTERRUPTED, emit, make_console, program, say, shorten, warn
from harness.cli.progress import Display
from harness.cli.sweep_files import write_sweep_files
from harness.core.errors import KernelgaugeError, MachineError, UsageError
from harness.core.result import Result, Status
from harness.formats.problem_file import unused_settings
from harness.report.sweep import render_sweep
from harness.report.table import render_results
from harness.results.ownership import is_report
from harness.results.run_folder import REPORT, RunFolder, chosen_problems


def evaluate_and_show(
    command: str, reference: str | None, targets: tuple[str, ...], options: Mapping[str, Any]
) -> int:
    request = Request(
        command=command,
        reference=reference,
        targets=targets,
        root=options["root"],
        config=options["config"],
        flags=read_flags(options),
        output=options["output"],
        resume=options["resume"],
        axes=options.get("axes"),
        tree=read_tree(options),
        solutions=options.get("solutions", ()),
        is_script=options.get("is_script", False),
        cases=options["cases"],
        variables=options["variables"],
    )
    if options["as_json"] and options["feedback"]:
        hint = "Give one of them. `feedback RUN --json` prints the texts as JSON."
        raise UsageError("--json and --feedback both print to stdout.", hint)
    run = open_run(request)
    if command == "run" and not run.folder.record["command"]["solutions"]:
        warn(run.workspace.left_out(run.folder.record["command"]["targets"]))
    if request.reference:
        warn(unused_settings(run.candidates[0].problem.reference))
    if chosen_problems(run.folder.record):  # pandas takes a second, which the run spends waiting for torch
        threading.Thread(target=importlib.import_module, args=("pandas",)).start()
    display, gates = Display(options["as_json"]), Gates.of(options)
    try:
        with display:
            run.execute(display.on_event)
    except KeyboardInterrupt:
        _show(run.folder, display)
        write_report(run.folder)
        say_how_to_resume(command, run.folder, gates.options())
        return INTERRUPTED
    except KernelgaugeError:
        if display.started:
            _show(run.folder, display)
        if len(run.folder):  # else the folder may have been discarded
            write_report(run.folder)
        raise
    _show(run.folder, display, options["feedback"])
    write_report(run.folder)
    return max(exit_code(run.folder.results()), gates.report(run.folder.results(), run.folder.results()))


def say_how_to_resume(command: str, folder: RunFolder, options: Iterable[str]) -> None:
    """`options` are those that a run does not record."""
    words = shlex.join([command, "--resume", "-o", shorten(folder.path), *options])
    say(f"Interrupted. Finished results are kept; to do the rest: {program()} {words}")


def exit_code(results: Iterable[Result]) -> int:
    """The gravest of the rows: a fault of the machine, then of a problem, then of a candidate."""
    codes = {Status.HARNESS_ERROR: MachineError.exit_code, Status.PROBLEM_ERROR: UsageError.exit_code}
    return max((codes.get(result.status, int(result.failed)) for result in results), default=0)


def write_report(folder: RunFolder) -> None:
    """The results are safe by now, so nothing that goes wrong here may change how the run ends."""
    path = folder.path / REPORT
    try:
        from harness.report.html.page import write_page

        if os.path.lexists(path) and not is_report(path):  # it has come since the run began
            raise UsageError(f"{path} is not kernelgauge's.")
        write_page(path, folder.results, folder.record, folder.path, folder.path.resolve().name)
    except (Exception, KeyboardInterrupt) as error:
        cause = error.message if isinstance(error, KernelgaugeError) else f"{error!r}."
        again = f"{program()} report {shlex.quote(shorten(folder.path))}"
        say(f"warning: {REPORT} was not written: {cause} The results are kept; to try again: {again}")
    else:
        say(f"Report: {shorten(path)}")


def _show(folder: RunFolder, display: Display, as_feedback: bool = False) -> None:
    if len(folder) == 0:
        return
    sweep = folder.record["command"].get("sweep")
    if as_feedback:
        print_feedback(folder.results())
    elif display.as_json:
        for result in folder.results():  # adds the rows that a resumed run already had
            display.print_json(result)
    else:
        console = make_console()
        with console.capture() as table:
            if sweep:
                render_sweep(folder.results(), sweep, console)
            render_results(folder.results(), console, Path(shorten(folder.path)), table_too=not sweep)
        emit(table.get())
    if chosen_problems(folder.record):
        _show_scores(folder, as_table=not (as_feedback or display.as_json))
    else:
        say(f"Results: {shorten(folder.path)}")
    if sweep:
        write_sweep_files(folder, sweep)


def _show_scores(folder: RunFolder, as_table: bool) -> None:
    """Only a run with --problems has scores, so no other waits for pandas to load."""
    from harness.report.export import can_export, export
    from harness.report.score_table import render_scores
    from harness.report.stored_runs import groups_of
    from harness.results.frame import to_frame, with_sample_ids

    groups = groups_of(with_sample_ids(to_frame(folder.results())), folder.record)
    if as_table:
        console = make_console()
        with console.capture() as table:
            render_scores(groups, console)
        emit(table.get())
    say(f"Results: {shorten(folder.path)}")
    for group in filter(can_export, groups):
        try:
            say(f"For KernelBench: {shorten(export(group, folder.path / 'kernelbench'))}")
        except UsageError as error:  # the results are safe, so this must not change how the run ends
            warn([f"{error.message} {error.hint}"])
