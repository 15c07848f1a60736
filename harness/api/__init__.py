"""From a request to a finished run folder: the one path that `evaluate` and the command line share."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from harness.api.request import Request, anchored, default_parent, select
from harness.api.resuming import describe, reopen
from harness.api.run import Run
from harness.config import check_settings
from harness.core.errors import UsageError
from harness.core.records import Candidate
from harness.core.result import Result
from harness.formats.workspace import Workspace, load_config
from harness.results.run_folder import (
    SWEEP_FILES,
    RunFolder,
    log_folder,
    new_dated_folder,
    prune,
    safe_name,
    stored_record,
)

__all__ = ["POINTS", "Request", "Run", "evaluate", "open_run"]

PathLike = str | os.PathLike[str]
Code = PathLike | Callable[..., Any]

KEPT_CHECKS = 50
POINTS = "points"  # in a run of `tune`, the files of the points that change a helper


def evaluate(
    reference: Code,
    candidates: Code | Iterable[Code] | None = None,
    *,
    inputs: Callable[[], Any] | None = None,
    config: PathLike | None = None,
    output: PathLike | None = None,
    **settings: Any,
) -> list[Result]:
    """Builds, checks and times candidates, and returns one Result for each candidate and case.

    `reference` is a reference file, its folder, or the name of a problem. `candidates` is one path or
    several, each a file or a folder; with a problem's name it defaults to that problem's solutions.
    Either may also be a function or an nn.Module. Such a reference needs `inputs`, which draws arguments.
    `config` is a config's name or path, and `settings` override it. `output` is the run folder.
    With `ray="HOST:PORT"`, `"auto"` or `"local"`, the work is done on a Ray cluster.

    A candidate's fault is a Result. Bad arguments raise UsageError, and a broken machine MachineError.
    Prints nothing.
    """
    is_one = callable(candidates) or isinstance(candidates, str) or not isinstance(candidates, Iterable)
    given: list[Any] = [] if candidates is None else [candidates] if is_one else [*candidates]  # type: ignore[misc]
    if candidates is not None and not given:
        raise UsageError("evaluate() was given an empty list of candidates.", "Name at least one .py file.")
    if inputs is not None or not all(isinstance(each, str | os.PathLike) for each in (reference, *given)):
        from harness.live.files import judge_live  # needs torch, which a caller with such objects has loaded

        return judge_live(
            partial(evaluate, config=config, output=output, **settings), reference, given, inputs
        )
    request = Request(
        command="check",
        reference=os.fspath(reference),  # type: ignore[arg-type]
        targets=tuple(map(os.fspath, given)),
        config=None if config is None else os.fspath(config),
        flags=check_settings(settings, "evaluate()"),
        output=None if output is None else Path(output),
    )
    run = open_run(request)
    run.execute(lambda event: None)
    return run.results()


def open_run(request: Request) -> Run:
    """Checks the request in full before anything is written."""
    if request.resume:
        return reopen(request)
    workspace = Workspace(
        request.root, load_config(request.root, request.config), request.flags, request.axes, request.tree
    )
    request = anchored(request, workspace)
    candidates = select(request, workspace)
    if request.command == "profile" and request.output and stored_record(request.output):
        raise UsageError(f"{request.output} already holds a run.", "Name another folder with -o.")
    path = request.output or new_dated_folder(default_parent(request))
    command = describe(request, workspace, candidates)
    settings, outputs = asdict(workspace.settings), _outputs(request, candidates)
    folder = RunFolder.create(path.absolute(), command, settings, outputs, is_new=request.output is None)
    if request.output is None and request.command == "check":
        prune(path.parent, KEPT_CHECKS)
    return Run(workspace, candidates, folder)


def _outputs(request: Request, candidates: list[Candidate]) -> Iterator[str]:
    """What the command may write into its folder, besides the files of every run."""
    problem = candidates[0].problem
    yield from map(log_folder, {each.problem.name for each in candidates})
    if problem.axis:
        yield from SWEEP_FILES
    if request.tree:
        yield "kernelbench"
    if request.command == "tune":
        yield POINTS
    if request.command == "profile":
        yield "profile.jsonl"
        yield from (
            safe_name(case.name) + end for case in problem.cases for end in (".trace.json", ".ncu-rep")
        )
