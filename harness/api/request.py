"""What the user asked for, and the candidates that this comes to."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError, suggest
from harness.core.records import Candidate
from harness.formats.backend import guess_file_backend
from harness.formats.cases import choose_cases
from harness.formats.scripts import script_candidate
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace, results_folder
from harness.system.gpus import choose_gpu
from harness.system.paths import cache_root

OF_ONE_SOLUTION = {"profile": "profiles", "tune": "tune"}  # commands, and their folders in results/


@dataclass(frozen=True)
class Request:
    """What the user asked for.

    With a `reference`, the targets are loose files that solve it, or else the arguments of that script.
    """

    command: str
    reference: str | None = None
    targets: tuple[str, ...] = ()
    root: Path | None = None
    config: str | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    output: Path | None = None
    resume: bool = False
    is_script: bool = False
    axes: Mapping[str, list[int]] | None = None  # only for a sweep
    tree: Tree | None = None
    solutions: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # of --set
    grid: tuple[str, ...] = ()  # only for tuning


def default_parent(request: Request) -> Path:
    if request.command in OF_ONE_SOLUTION:  # apart, or `report` would take it for the newest run
        return results_folder(request.root) / OF_ONE_SOLUTION[request.command]
    return cache_root() / "checks" if request.command == "check" else results_folder(request.root)


def anchored(request: Request, workspace: Workspace) -> Request:
    """The request with absolute paths, so that it can be resumed from any folder."""
    names = workspace.problem_names()

    def anchor(target: str) -> str:
        is_name = target.partition("/")[0].lower() in map(str.lower, names)
        return os.path.abspath(target) if os.path.exists(target) and not is_name else target

    if request.reference is None:
        targets = tuple(map(anchor, request.targets))
        return replace(request, targets=targets, solutions=absolute(request.solutions))
    if request.is_script:
        return replace(request, reference=os.path.abspath(request.reference))
    if request.reference in names and not os.path.isfile(request.reference):
        if not request.targets:
            return replace(request, reference=None, targets=(request.reference,))
        reference = workspace.problem(request.reference).reference
    elif os.path.exists(request.reference):
        reference = workspace.problem_at(Path(request.reference)).reference
    else:
        hint = "Check the path." if Path(request.reference).suffix else suggest(request.reference, names)
        raise UsageError(f"The reference '{request.reference}' is neither a problem nor a path.", hint)
    return replace(request, reference=str(reference), targets=tuple(map(os.path.abspath, request.targets)))


def absolute(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(os.path.abspath, paths)))


def select(request: Request, workspace: Workspace) -> list[Candidate]:
    candidates = _find(request, workspace)
    if request.command in OF_ONE_SOLUTION:
        candidates = [_only_one(request, candidates)]
    return choose_cases(candidates, request.cases, request.variables)


def _find(request: Request, workspace: Workspace) -> list[Candidate]:
    if workspace.axes is not None:
        return _select_for_sweep(request.targets, workspace)
    if request.solutions:
        return workspace.batches([Path(path) for path in request.solutions], request.targets)
    if request.reference is None:
        return workspace.select(request.targets)
    if request.is_script:
        return [script_candidate(Path(request.reference), request.targets, workspace.settings)]
    return workspace.loose(Path(request.reference), [Path(target) for target in request.targets])


def _select_for_sweep(targets: tuple[str, ...], workspace: Workspace) -> list[Candidate]:
    """A whole problem brings its baselines, and on a GPU leaves out the solutions that run on the CPU."""
    if not targets:
        raise UsageError("A sweep needs a problem.", f"Name one of: {', '.join(workspace.problem_names())}.")
    candidates = workspace.select(targets)
    problem = candidates[0].problem
    if any(each.problem is not problem for each in candidates):
        raise UsageError("A sweep covers one problem.", "Name it, or some of its solutions.")
    if problem.name.lower() not in (target.rstrip("/").lower() for target in targets):
        return candidates
    device, elsewhere = workspace.settings.device, workspace.settings.ray not in (None, "local")
    if device.startswith("cuda") if elsewhere else choose_gpu(device):
        candidates = [each for each in candidates if guess_file_backend(each.path) != "cpp"] or candidates
    return candidates + ([] if workspace.settings.baselines else workspace.baselines(problem))


def _only_one(request: Request, candidates: list[Candidate]) -> Candidate:
    candidates = [each for each in candidates if each.role == "candidate"]
    if len(candidates) > 1:
        prefix = "" if request.reference else f"{candidates[0].problem.name}/"
        hint = f"Name one, such as {', '.join(prefix + each.name for each in candidates[:4])}."
        message = (
            f"'{request.targets[0]}' holds {len(candidates)} solutions, and `{request.command}` takes one."
        )
        raise UsageError(message, hint)
    return candidates[0]
