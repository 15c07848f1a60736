"""The `score` command."""

import json
from pathlib import Path
from typing import Any

import click

from harness.cli.options import json_option, read_tree, scoring_options
from harness.cli.output import emit, make_console, say, shorten, warn
from harness.core.errors import UsageError

_FIELDS = """\
With --json, each level of each run has these fields.

\b
run, level, case             what is scored
problems, samples, unjudged  how many there are
missing                      the problems that have no sample 0
against                      the baseline of the speedups
differences                  how often the two rules disagree, by cause
lenient, strict              the scores under that rule

A rule has `compiled`, `correct`, `fast_p`, `pass_at_k`, `geometric_mean`, and `speedups` by problem.
Where samples were not judged, a rule's shares are the low ends and `at_most` has the high ends. Its
`leaderboard` and `all_levels` give the run's `rank`, `ranked_by`, `problems` and `scores`, each of which has
a `value`, a `low` and a `high`. Their `versus` has each paired test: `run`, `score`, `wins`, `losses`,
`p_value` and `differs`. A rule's `sol_score` leaves out `no_limit` right samples, whose limit is unknown.
"""


@click.command(epilog=_FIELDS)
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=click.Path(path_type=Path))
@click.option(
    "--export",
    "folder",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write eval_results.json there.",
)
@scoring_options
@click.option("--markdown", "as_markdown", is_flag=True, help="Print the leaderboard as Markdown.")
@click.option("--latex", "as_latex", is_flag=True, help="Print the leaderboard as LaTeX.")
@json_option
def score(
    runs: tuple[Path, ...],
    folder: Path | None,
    baseline_times: Path | None,
    against: str | None,
    **options: Any,
) -> None:
    """Give KernelBench's scores, lenient and strict, and rank runs by them.

    A RUN is a run folder, a CSV, a .jsonl or an eval_results.json. Each level of each run is scored.
    Several runs, or one that was made with several --solutions, also get a leaderboard.
    """
    from harness.core.unjudged import causes, unjudged_exit_code
    from harness.report.export import can_export, export
    from harness.report.leaderboard import make_boards, to_dicts
    from harness.report.leaderboard_table import latex, markdown
    from harness.report.score_table import render_scores
    from harness.report.stored_runs import gaps, read_runs, scored_groups
    from harness.results.load import results_file

    if len(forms := [f"--{form}" for form in ("json", "markdown", "latex") if options[f"as_{form}"]]) > 1:
        raise UsageError(f"{forms[0]} and {forms[1]} both print to stdout.", "Give one of them.")
    stored = read_runs(runs, read_tree(options), baseline_times)
    groups = scored_groups(stored)
    shown = groups if against is None else scored_groups(stored, against)
    warn(gaps(stored))
    if options["as_json"]:
        emit("".join(json.dumps(line) + "\n" for line in to_dicts(shown)))
    elif forms:
        emit((markdown if options["as_markdown"] else latex)(make_boards(shown)))
    else:
        render_scores(shown, make_console())
    inputs = [*map(results_file, runs), *filter(None, [baseline_times])]
    for group in groups if folder else ():
        if folder and can_export(group):
            say(f"For KernelBench: {shorten(export(group, folder.absolute(), inputs))}")
        else:
            say(f"warning: {group.title} has no lenient verdicts on KernelBench's problems to export.")
    unscored = [group for group in groups if not group.is_judged]
    for group in unscored:
        say(f"error: Nothing was judged in {group.title} ({causes(group.unjudged)}).")
    if unscored:
        say("fix: `feedback RUN` says what each sample lacked. Mend that, and run it again.")
        click.get_current_context().exit(max(unjudged_exit_code(group.unjudged) for group in unscored))
