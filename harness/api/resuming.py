"""What run.json keeps of a request, and how a run is opened again from that."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.api.request import Request, absolute, anchored, default_parent, select
from harness.api.run import Run
from harness.config import check_settings
from harness.core.errors import UsageError
from harness.core.records import Candidate, Case
from harness.core.settings import Settings
from harness.formats.axis import read_variables
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace, load_config
from harness.results.run_folder import RunFolder, dated_runs, planned_cases

# A resumed run may change these. No stored row depends on them, but for a refused read, which is tried again.
_FREE_ON_RESUME = ("ray", "jobs", "gpu_jobs", "cache_limit_gb", "baselines", "readable")


def describe(request: Request, workspace: Workspace, candidates: list[Candidate]) -> dict[str, Any]:
    """The `command` entry of run.json: all that --resume needs."""
    problem, sweep = candidates[0].problem, None
    if problem.axis:
        points = {case.name: case.variables[problem.axis] for case in problem.cases}
        sweep = {"axis": problem.axis, "points": points, "options": workspace.axes}
    tree = workspace.tree and {
        **asdict(workspace.tree),
        "path": os.path.abspath(workspace.tree.path),
        "chosen": workspace.problems_named(request.targets if request.solutions else ()),
    }
    planned = {each.problem.name: [case.name for case in each.problem.cases] for each in candidates}
    return {
        "name": request.command,
        "root": str(workspace.root),
        "reference": request.reference,
        "targets": list(request.targets),
        "config": workspace.config,
        "flags": workspace.flags,
        "sweep": sweep,
        "tree": tree,
        "solutions": list(request.solutions),
        "is_script": request.is_script,
        "cases": list(request.cases),
        "set": dict(request.variables),
        "grid": list(request.grid),
        "planned": {name: cases for name, cases in planned.items() if cases != [Case().name]},
    }


def _recall(folder: RunFolder, root: Path | None) -> tuple[Request, Workspace]:
    """The inverse of `describe`."""
    origin = str(folder.path / "run.json")
    try:
        command = folder.record["command"]
        reference = command["reference"] and str(command["reference"])
        request = Request(command["name"], reference, tuple(map(str, command["targets"])))
        solutions, cases, grid = (
            tuple(map(str, command.get(key, ()))) for key in ("solutions", "cases", "grid")
        )
        request = replace(request, cases=cases, variables=dict(command.get("set", {})), grid=grid)
        request = replace(request, solutions=solutions, is_script=bool(command.get("is_script")))
        tree = (
            Tree(*(str(command["tree"][key]) for key in ("path", "levels", "ids")))
            if command.get("tree")
            else None
        )
        config, flags = check_settings(command["config"], origin), check_settings(command["flags"], origin)
        root = root or Path(command["root"])
        axes = read_variables(sweep["options"], origin) if (sweep := command.get("sweep")) else None
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{origin} does not say what was run.", "Start a new run.") from None
    if not root.is_dir():
        raise UsageError(f"The workspace {root} does not exist.", "Say where it is with --root.")
    return request, Workspace(root, config, flags, axes, tree)


def reopen(request: Request) -> Run:
    folder = RunFolder.resume((request.output or _newest(default_parent(request))).absolute())
    try:
        recorded, before = _recall(folder, request.root)
        config = before.config if request.config is None else load_config(before.root, request.config)
        if (request.axes is None) != (before.axes is None) or (request.axes and request.axes != before.axes):
            hint = f"Resume it with `{recorded.command} --resume`, and no --axis."
            raise UsageError(f"{folder.path} was run on other cases.", hint)
        _refuse_other_samples(request, recorded, before, folder)
        _refuse_other_choices(request, recorded, folder)
        request = replace(
            request, cases=recorded.cases, variables=recorded.variables, solutions=recorded.solutions
        )
        flags = {**before.flags, **request.flags}
        workspace = Workspace(before.root, config, flags, before.axes, before.tree)
        asked = anchored(request, workspace) if request.targets or request.reference else recorded
        if asked.reference != recorded.reference:
            what = recorded.reference or "a workspace's problems"
            raise UsageError(f"{folder.path} is a run of {what}.", "Name no files to resume it as it was.")
        if request.command == "tune" and asked.targets != recorded.targets:
            hint = "Name no files to resume it as it was."
            raise UsageError(f"{folder.path} tunes {recorded.targets[0]}.", hint)
        candidates = select(asked, workspace)
        problems = {each.problem.name: each.problem for each in candidates}
        _refuse_changes(before.settings, workspace.settings, folder)
        for problem in problems.values():  # a new flag can outrank a problem.yaml
            _refuse_changes(before.problem_at(problem.reference).settings, problem.settings, folder)
        cases = {name: {case.name for case in problem.cases} for name, problem in problems.items()}
        folder.forget(lambda key: key[0] in cases and key[2] not in cases[key[0]])
        if recorded.targets:  # none means everything, which holds the new ones too
            recorded = replace(recorded, targets=tuple(dict.fromkeys(recorded.targets + asked.targets)))
        command, settings = describe(recorded, workspace, candidates), asdict(workspace.settings)
        command["planned"] |= {
            name: old for name, old in planned_cases(folder.record).items() if name not in cases
        }
        folder.update(state="running", ended=None, command=command, settings=settings)
    except BaseException:
        folder.release()
        raise
    return Run(workspace, candidates, folder, resumed=True)


def _refuse_other_samples(request: Request, recorded: Request, before: Workspace, folder: RunFolder) -> None:
    """Files that have been added to the same folders since are picked up."""
    other_tree = request.tree and not (before.tree and request.tree.references == before.tree.references)
    if other_tree or absolute(request.solutions) not in ((), recorded.solutions):
        hint = "Leave out --problems and --solutions to resume it as it was."
        raise UsageError(f"{folder.path} was run on other problems or solutions.", hint)


def _refuse_other_choices(request: Request, recorded: Request, folder: RunFolder) -> None:
    """Rows that the new choice left out would be dropped."""
    if request.command != recorded.command and "tune" in (request.command, recorded.command):
        hint = f"Resume it with `{recorded.command} --resume`."
        raise UsageError(f"{folder.path} was made by `{recorded.command}`.", hint)
    for option, now, before in (
        ("--case", set(request.cases), set(recorded.cases)),
        ("--set", request.variables, recorded.variables),
        ("--grid", request.grid, recorded.grid),
    ):
        if now and now != before:
            hint = f"Leave {option} out to resume it as it was, or start a new run without --resume."
            raise UsageError(f"{folder.path} was run with {'another' if before else 'no'} {option}.", hint)


def _newest(parent: Path) -> Path:
    if not (runs := dated_runs(parent)):
        raise UsageError(f"{parent} holds no run to resume.", "Name the run's folder with -o.")
    return runs[-1]


def _refuse_changes(before: Settings, now: Settings, folder: RunFolder) -> None:
    for name, old in asdict(before).items():
        if name not in _FREE_ON_RESUME and (new := getattr(now, name)) != old:
            hint = "Leave that setting out to resume, or start a new run without --resume."
            raise UsageError(f"{folder.path} was run with {name} {old}, not {new}.", hint)
