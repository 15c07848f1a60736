"""The `profile` command."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.options import json_option, judging_options, read_flags
from harness.cli.output import emit, make_console, say, shorten

if TYPE_CHECKING:
    from harness.core.profile import Profile

_FIELDS = """\
With --json, and in profile.jsonl, each case has a result's fields and these. What is not known is null.

\b
kernels            for each launch: name, kind, symbol, own, start_us, time_us, stream, grid,
                   block, registers, local_bytes, static_shared_bytes, dynamic_shared_bytes,
                   and a copy's moved_bytes
busy_us            how long the GPU worked; what overlaps counts once
diagnosis          bound, near_ceiling, why and hints; it knows more than the result's `bound`
counters           for each launch under --ncu: name, symbol, time_us, memory_percent,
                   compute_percent, dram_percent, dram_bytes, l1_hit_percent, l2_hit_percent,
                   occupancy_percent, occupancy_limit_percent and main_stall
trace, ncu_report  paths
notes              what is missing, and why
"""


@click.command(epilog=_FIELDS)
@click.argument("targets", nargs=-1, required=True, metavar="[REFERENCE] SOLUTION")
@click.option("--ncu", is_flag=True, help="Add Nsight Compute's main counters, and keep its report.")
@judging_options
@json_option
def profile(targets: tuple[str, ...], ncu: bool, **options: Any) -> None:
    """List a solution's kernels, say what bounds it, and write a trace.

    SOLUTION is PROBLEM/NAME or a file. A loose file comes after its REFERENCE, as in `check`. The trace,
    which ui.perfetto.dev opens, goes to results/profiles/<time>/ unless -o names a folder.
    """
    from harness.api import Request, open_run
    from harness.cli.evaluation import exit_code
    from harness.cli.progress import Display

    if len(targets) > 2:
        raise click.UsageError("Name one solution, or a reference and one candidate.")
    request = Request(
        command="profile",
        reference=targets[0] if len(targets) == 2 else None,
        targets=targets[-1:],
        root=options["root"],
        config=options["config"],
        flags=read_flags(options),
        output=options["output"],
        cases=options["cases"],
        variables=options["variables"],
    )
    run = open_run(request)
    with Display(as_json=False) as display:
        profiles, ncu_failure = run.profile(display.on_event, ncu)
    _write_traces(profiles, run.folder.path)
    _show(profiles, run.folder.path, options["as_json"])
    if ncu_failure:
        raise ncu_failure
    click.get_current_context().exit(exit_code(each.result for each in profiles))


def _write_traces(profiles: "list[Profile]", folder: Path) -> None:
    from harness.report.trace import chrome_trace
    from harness.results.run_folder import safe_name

    for each in profiles:
        if each.recording:
            each.trace = folder / f"{safe_name(each.result.case)}.trace.json"
            title = "{}/{} [{}]".format(*each.result.key)
            each.trace.write_text(json.dumps(chrome_trace(each.recording, title)))


def _show(profiles: "list[Profile]", folder: Path, as_json: bool) -> None:
    from harness.report.profile import profile_record, render_profiles
    from harness.report.table import render_results

    lines = "".join(json.dumps(profile_record(each)) + "\n" for each in profiles)
    (folder / "profile.jsonl").write_text(lines)
    if as_json:
        emit(lines)
    else:
        console = make_console()
        with console.capture() as text:
            render_profiles(profiles, console)
            render_results(
                [each.result for each in profiles], console, Path(shorten(folder)), table_too=False
            )
        emit(text.get())
    for each in profiles:
        for what, path in (("Trace", each.trace), ("Nsight Compute's report", each.ncu_report)):
            if path:
                say(f"{what}: {shorten(path)}")
    say(f"Results: {shorten(folder)}")
