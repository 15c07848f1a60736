"""Finds the problems and solutions of a workspace, or of loose files."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config import read_config
from harness.core.errors import UsageError, suggest
from harness.core.records import Candidate, Problem
from harness.core.settings import Settings
from harness.core.text import read_source
from harness.discover.problem_file import read_problem
from harness.system.paths import PACKAGE, bundled_root


class Workspace:
    """A folder with problems/, solutions/ and configs/, and the settings that apply in it.

    With no `root` it is the current folder if that has problems/, else the bundled one.
    With `axes`, a problem's cases are the points of its sweep.
    """

    def __init__(
        self,
        root: Path | None,
        config: Mapping[str, Any],
        flags: Mapping[str, Any],
        axes: Mapping[str, list[int]] | None = None,
    ) -> None:
        self.axes = axes
        self.root = find_root(root)
        self.config = dict(config)
        self.flags = dict(flags)
        self.settings = Settings(**{**config, **flags})
        self._problems: dict[Path, Problem] = {}

    def problem_names(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob("problems/*/reference.py"))

    def problem(self, name: str) -> Problem:
        return self.problem_at(self.root / "problems" / name / "reference.py")

    def problem_at(self, path: Path) -> Problem:
        reference = Path(os.path.abspath(path / "reference.py" if path.is_dir() else path))
        if reference not in self._problems:
            name = reference.parent.name if reference.name == "reference.py" else reference.stem
            self._problems[reference] = read_problem(name, reference, self.config, self.flags, self.axes)
        return self._problems[reference]

    def solutions(self, problem: Problem) -> list[Candidate]:
        files = _python_files(self.root / "solutions" / problem.name)
        beside = [path for path in _python_files(problem.reference.parent) if path != problem.reference]
        return _named(problem, files + [path for path in beside if _mentions_model_new(path)])

    def baselines(self, problem: Problem, general_too: bool = False) -> list[Candidate]:
        """The general ones fit any problem. One of its own with the same name takes their place."""
        folders = [bundled_root()] * general_too + [problem.reference.parent]
        files = {path.stem: path for folder in folders for path in _python_files(folder / "baselines")}
        return [Candidate(problem, f"baseline:{stem}", path, "baseline") for stem, path in files.items()]

    def orphans(self) -> list[Path]:
        """Solution folders whose problem does not exist, most likely by a typing mistake."""
        names = set(self.problem_names())
        folders = sorted(self.root.glob("solutions/*/"))
        return [folder for folder in folders if folder.name not in names and _python_files(folder)]

    def select(self, targets: Sequence[str]) -> list[Candidate]:
        """Everything, or what the targets name: problems, problem/solution, files or folders."""
        if not self.problem_names():
            hint = "Run `kernelgauge init` there, or use `kernelgauge check REFERENCE CANDIDATE`."
            raise UsageError(f"{self.root} has no problems/<name>/reference.py.", hint)
        found = [each for target in targets or self.problem_names() for each in self._resolve(target)]
        if not found:
            raise UsageError("There are no solutions to evaluate.", "Put one in solutions/<problem>/.")
        return self._with_baselines(list({(each.problem.name, each.name): each for each in found}.values()))

    def loose(self, reference: Path, paths: Sequence[Path]) -> list[Candidate]:
        """Candidates for one reference, from files and folders anywhere."""
        problem = self.problem_at(reference)
        files = []
        for path in paths:
            if not path.exists():
                raise UsageError(f"{path} does not exist.", "Check the path.")
            inside = (file for file in _python_files(path) if not file.samefile(problem.reference))
            files += list(inside) if path.is_dir() else [path]
        if not files:
            raise UsageError("There are no solutions to evaluate.", "Name .py files, or a folder of them.")
        return self._with_baselines(_named(problem, files))

    def _resolve(self, target: str) -> list[Candidate]:
        names = {name.lower(): name for name in self.problem_names()} | {n: n for n in self.problem_names()}
        name, _, solution = target.rstrip("/").partition("/")
        if known := names.get(name) or names.get(name.lower()):
            candidates = self.solutions(self.problem(known))
            if chosen := [each for each in candidates if solution in ("", each.name, each.path.name)]:
                return chosen
            if not solution:
                return []
            if not Path(target).exists():
                hint = suggest(solution, (each.name for each in candidates))
                raise UsageError(f"{known} has no solution '{solution}'.", hint)
        path = Path(os.path.abspath(target if Path(target).exists() else self.root / target))
        if not path.exists():
            raise UsageError(f"'{target}' is neither a problem nor a path.", suggest(name, names.values()))
        if path.is_dir() and path.name in ("problems", "solutions") and path.parent.samefile(self.root):
            return self.select([])
        if path.is_file() and path.suffix.lower() != ".py":
            raise UsageError(f"{target} is not a Python file.", "Name a problem, a .py file or a folder.")
        folder = path if path.is_dir() else path.parent
        if folder.name not in self.problem_names():
            hint = f"Move it to solutions/<problem>/, or run `kernelgauge check REFERENCE {target}`."
            raise UsageError(f"Cannot tell which problem {target} solves.", hint)
        problem = self.problem(folder.name)
        if path in (problem.reference, problem.reference.parent):
            return self.solutions(problem)
        registered = {each.path: each for each in self.solutions(problem)}
        files = _python_files(path) if path.is_dir() else [path]
        return [
            registered.get(file) or Candidate(problem, os.path.relpath(file.with_suffix("")), file)
            for file in files
        ]

    def _with_baselines(self, candidates: list[Candidate]) -> list[Candidate]:
        if not self.settings.baselines:
            return candidates
        problems = {each.problem.name: each.problem for each in candidates}
        offered = [baseline for problem in problems.values() for baseline in self.baselines(problem, True)]
        for name in self.settings.baselines:
            if name not in (stems := {each.path.stem for each in offered}):
                raise UsageError(f"These problems have no baseline '{name}'.", suggest(name, stems))
        chosen = [each for each in offered if each.path.stem in self.settings.baselines]
        everything = [each for each in candidates if each.role == "candidate"] + chosen
        return sorted(everything, key=lambda each: list(problems).index(each.problem.name))


def find_root(root: Path | None) -> Path:
    if root is None:
        return Path.cwd() if Path("problems").is_dir() else bundled_root()
    if not root.is_dir():
        raise UsageError(f"--root {root} is not a folder.", "Name the folder that holds problems/.")
    return Path(os.path.abspath(root))


def results_folder(root: Path | None) -> Path:
    """The workspace's results/, but never one inside the installed package."""
    workspace = find_root(root)
    return (Path.cwd() if workspace.is_relative_to(PACKAGE) else workspace) / "results"


def load_config(root: Path | None, choice: str | Path | None) -> dict[str, Any]:
    """The config that `choice` names, by path or by name; with none, the workspace's default.yaml."""
    folders = [find_root(root) / "configs", bundled_root() / "configs"]
    if choice is not None and Path(choice).is_file():
        return read_config(Path(choice))
    name = str(choice or "default").removeprefix("configs/").removesuffix(".yaml")
    for folder in folders:
        if (folder / f"{name}.yaml").is_file():
            return read_config(folder / f"{name}.yaml")
    known = {path.stem for folder in folders for path in folder.glob("*.yaml")}
    raise UsageError(f"--config {choice}: no such file or config.", suggest(name, known))


def _python_files(folder: Path) -> list[Path]:
    """Names that start with _ or . are helpers and editors' files."""
    try:
        files = folder.iterdir() if folder.is_dir() else ()
        return sorted(f for f in files if f.suffix.lower() == ".py" and f.name[0] not in "_." and f.is_file())
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}.", "Check the folder's permissions.") from None


def _mentions_model_new(path: Path) -> bool:
    try:
        return "ModelNew" in read_source(path)
    except UsageError:
        return True  # so that it gets a row that says why it cannot be read


def _named(problem: Problem, files: Sequence[Path]) -> list[Candidate]:
    """Each file goes by its stem, or by a longer path where stems repeat."""
    paths = list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))
    stems = Counter(path.stem for path in paths)
    common = os.path.commonpath(paths) if paths else ""
    return [
        Candidate(problem, path.stem if stems[path.stem] == 1 else str(path.relative_to(common)), path)
        for path in paths
    ]
