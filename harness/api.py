"""From a request to a finished run folder: the one path that `evaluate` and the command line share."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.config import check_settings
from harness.core.errors import KernelgaugeError, MachineError, UsageError, suggest
from harness.core.profile import Profile
from harness.core.records import Candidate
from harness.core.result import Result
from harness.core.settings import Settings
from harness.evaluator import pipeline, profiling
from harness.evaluator.events import Event
from harness.formats.axis import read_variables
from harness.formats.backend import guess_file_backend
from harness.formats.cases import choose_cases
from harness.formats.scripts import script_candidate
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace, load_config, results_folder
from harness.results.run_folder import (
    SWEEP_FILES,
    RunFolder,
    dated_runs,
    log_folder,
    new_dated_folder,
    prune,
    safe_name,
    stored_record,
)
from harness.system.gpus import choose_gpu
from harness.system.paths import cache_root

PathLike = str | os.PathLike[str]
Code = PathLike | Callable[..., Any]

KEPT_CHECKS = 50
POINTS = "points"  # in a run of `tune`, the files of the points that change a helper
# A resumed run may change these. No stored row depends on them, but for a refused read, which is tried again.
_FREE_ON_RESUME = ("ray", "jobs", "gpu_jobs", "cache_limit_gb", "baselines", "readable")
_OF_ONE_SOLUTION = {"profile": "profiles", "tune": "tune"}  # commands, and their folders in results/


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


@dataclass(frozen=True)
class Run:
    """Candidates, and the locked folder that their results go to."""

    workspace: Workspace
    candidates: list[Candidate]
    folder: RunFolder
    resumed: bool = False

    def results(self) -> list[Result]:
        """With logs that open from any folder."""
        return [
            replace(row, log=row.log and str(self.folder.path / row.log)) for row in self.folder.results()
        ]

    def execute(self, on_event: Callable[[Event], None], warm: pipeline.Warm | None = None) -> None:
        with self.closing():
            pipeline.run(self.candidates, self.workspace.settings, self.folder, on_event, warm)

    def profile(
        self, on_event: Callable[[Event], None], ncu: bool
    ) -> tuple[list[Profile], MachineError | None]:
        with self.closing():
            return profiling.run(self.candidates[0], self.workspace.settings, self.folder, on_event, ncu)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """However the block ends, the finished rows are kept and the folder is unlocked."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, KernelgaugeError) and not self.resumed and len(self.folder) == 0:
                self.folder.discard()
            else:
                with contextlib.suppress(KernelgaugeError):  # the first error is the one to tell
                    self.folder.close("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        self.folder.close("finished")


def open_run(request: Request) -> Run:
    """Checks the request in full before anything is written."""
    if request.resume:
        return _reopen(request)
    workspace = Workspace(
        request.root, load_config(request.root, request.config), request.flags, request.axes, request.tree
    )
    request = _anchored(request, workspace)
    candidates = _select(request, workspace)
    if request.command == "profile" and request.output and stored_record(request.output):
        raise UsageError(f"{request.output} already holds a run.", "Name another folder with -o.")
    path = request.output or new_dated_folder(_default_parent(request))
    command = _describe(request, workspace, candidates)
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


def _default_parent(request: Request) -> Path:
    if request.command in _OF_ONE_SOLUTION:  # apart, or `report` would take it for the newest run
        return results_folder(request.root) / _OF_ONE_SOLUTION[request.command]
    return cache_root() / "checks" if request.command == "check" else results_folder(request.root)


def _anchored(request: Request, workspace: Workspace) -> Request:
    """The request with absolute paths, so that it can be resumed from any folder."""
    names = workspace.problem_names()

    def anchor(target: str) -> str:
        is_name = target.partition("/")[0].lower() in map(str.lower, names)
        return os.path.abspath(target) if os.path.exists(target) and not is_name else target

    if request.reference is None:
        targets = tuple(map(anchor, request.targets))
        return replace(request, targets=targets, solutions=_absolute(request.solutions))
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


def _absolute(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(os.path.abspath, paths)))


def _select(request: Request, workspace: Workspace) -> list[Candidate]:
    candidates = _find(request, workspace)
    if request.command in _OF_ONE_SOLUTION:
        candidates = [_only_one(request, candidates)]
    return choose_cases(candidates, request.cases, request.variables)


def _find(request: Request, workspace: Workspace) -> list[Candidate]:
    if workspace.axes is not None:
        return _select_for_sweep(request.targets, workspace)
    if request.solutions and request.targets:
        raise UsageError("--solutions already says what to judge.", "Choose with --level and --problem-ids.")
    if request.solutions:
        return workspace.batches([Path(path) for path in request.solutions])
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


def _describe(request: Request, workspace: Workspace, candidates: list[Candidate]) -> dict[str, Any]:
    """The `command` entry of run.json: all that --resume needs."""
    problem, sweep = candidates[0].problem, None
    if problem.axis:
        points = {case.name: case.variables[problem.axis] for case in problem.cases}
        sweep = {"axis": problem.axis, "points": points, "options": workspace.axes}
    tree = workspace.tree and {
        **asdict(workspace.tree),
        "path": os.path.abspath(workspace.tree.path),
        "chosen": workspace.problem_names(),
    }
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
    }


def _recall(folder: RunFolder, root: Path | None) -> tuple[Request, Workspace]:
    """The inverse of `_describe`."""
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


def _reopen(request: Request) -> Run:
    folder = RunFolder.resume((request.output or _newest(_default_parent(request))).absolute())
    try:
        recorded, before = _recall(folder, request.root)
        config = before.config if request.config is None else load_config(before.root, request.config)
        if (request.axes is None) != (before.axes is None) or (request.axes and request.axes != before.axes):
            hint = f"Resume it with `{recorded.command} --resume`, and no --axis."
            raise UsageError(f"{folder.path} was run on other cases.", hint)
        _refuse_other_samples(request, recorded, before, folder)
        _refuse_other_choices(request, recorded, folder)
        request = replace(request, cases=recorded.cases, variables=recorded.variables)
        flags = {**before.flags, **request.flags}
        workspace = Workspace(before.root, config, flags, before.axes, before.tree)
        asked = _anchored(request, workspace) if request.targets or request.reference else recorded
        if asked.reference != recorded.reference:
            what = recorded.reference or "a workspace's problems"
            raise UsageError(f"{folder.path} is a run of {what}.", "Name no files to resume it as it was.")
        if request.command == "tune" and asked.targets != recorded.targets:
            hint = "Name no files to resume it as it was."
            raise UsageError(f"{folder.path} tunes {recorded.targets[0]}.", hint)
        candidates = _select(asked, workspace)
        problems = {each.problem.name: each.problem for each in candidates}
        _refuse_changes(before.settings, workspace.settings, folder)
        for problem in problems.values():  # a new flag can outrank a problem.yaml
            _refuse_changes(before.problem_at(problem.reference).settings, problem.settings, folder)
        cases = {name: {case.name for case in problem.cases} for name, problem in problems.items()}
        folder.forget(lambda key: key[0] in cases and key[2] not in cases[key[0]])
        if recorded.targets:  # none means everything, which holds the new ones too
            recorded = replace(recorded, targets=tuple(dict.fromkeys(recorded.targets + asked.targets)))
        command, settings = _describe(recorded, workspace, candidates), asdict(workspace.settings)
        folder.update(state="running", ended=None, command=command, settings=settings)
    except BaseException:
        folder.release()
        raise
    return Run(workspace, candidates, folder, resumed=True)


def _refuse_other_samples(request: Request, recorded: Request, before: Workspace, folder: RunFolder) -> None:
    """Files that have been added to the same folders since are picked up."""
    other_tree = request.tree and not (before.tree and request.tree.references == before.tree.references)
    if other_tree or _absolute(request.solutions) not in ((), recorded.solutions):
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
