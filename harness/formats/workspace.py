"""Finds the problems and solutions of a workspace, or of loose files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.config import read_config
from harness.core import kernelbench
from harness.core.errors import UsageError, suggest
from harness.core.records import Candidate, Problem
from harness.core.settings import Settings
from harness.core.text import printable
from harness.formats import FORMATS, locate
from harness.formats.base import Options
from harness.formats.batches import read_batches
from harness.formats.files import candidate_at, is_candidate, named, solution_files, with_other_drafts
from harness.formats.folders import python_files
from harness.formats.strays import find_strays
from harness.formats.tree import Tree
from harness.system.paths import PACKAGE, bundled_root


class Workspace:
    """A folder with problems/, solutions/ and configs/, and the settings that apply in it.

    With no `root` it is the current folder if that has problems/, else the bundled one.
    With `axes`, a problem's cases are the points of its sweep. With `tree`, the problems are that set's.
    """

    def __init__(
        self,
        root: Path | None,
        config: Mapping[str, Any],
        flags: Mapping[str, Any],
        axes: Mapping[str, list[int]] | None = None,
        tree: Tree | None = None,
    ) -> None:
        self.axes = axes
        self.tree = tree
        self.root = find_root(root)
        self.config = dict(config)
        self.flags = dict(flags)
        self.settings = Settings(**{**config, **flags})
        self._problems: dict[Path, Problem] = {}

    def problem_names(self) -> list[str]:
        return list(self._references)

    @cached_property
    def _references(self) -> dict[str, Path]:
        if self.tree:
            return self.tree.references
        found: dict[str, Path] = {}
        for each in FORMATS:
            for path in each.references(self.root / "problems"):
                # One folder may have the files of two formats. It belongs to the first.
                first = found.setdefault(name := each.problem_name(path), path)
                if first != path and not first.parent.name == path.parent.name == name:
                    raise UsageError(f"{first} and {path} are both the problem '{name}'.", "Rename one.")
        return dict(sorted(found.items(), key=lambda item: item[1]))

    @cached_property
    def _names(self) -> dict[Path, str]:
        return {path: name for name, path in self._references.items()}

    def problem(self, name: str) -> Problem:
        return self.problem_at(self._references[name])

    def problem_at(self, path: Path) -> Problem:
        its_format, reference = locate(Path(os.path.abspath(path)))
        if reference not in self._problems:
            problem = its_format.read_problem(reference, Options(self.config, self.flags, self.axes))
            root = None if self.root == bundled_root() else self.root
            lenient = problem.lenient or (bool(self.tree) and self.settings.lenient)
            name = self._names.get(reference, problem.name) if self.tree else problem.name
            self._problems[reference] = replace(problem, name=name, lenient=lenient, root=root)
        return self._problems[reference]

    def solutions(self, problem: Problem) -> list[Candidate]:
        files = solution_files(self.root / "solutions" / problem.name)
        its_format, _ = locate(problem.reference)
        return named(problem, files + its_format.candidates_beside(problem))

    def baselines(self, problem: Problem, general_too: bool = False) -> list[Candidate]:
        """The general ones fit any problem. One of its own with the same name takes their place."""
        folders = [bundled_root(), problem.reference.parent] if general_too else [problem.reference.parent]
        files = {path.stem: path for folder in folders for path in python_files(folder / "baselines")}
        return [Candidate(problem, f"baseline:{stem}", path, "baseline") for stem, path in files.items()]

    def left_out(self, targets: Sequence[str]) -> list[str]:
        """A sentence for each thing in solutions/ that is not judged with these targets."""
        if self.tree:
            return []
        strays = find_strays(self.root / "solutions", self._references, self._named_by(targets))
        return [f"{path.relative_to(self.root)} is left out: {why}." for path, why in strays]

    def _named_by(self, targets: Sequence[str]) -> list[str]:
        """The problems that the targets take whole, by name or by folder."""
        folders = {Path(target).name.lower() for target in targets}
        everything = not targets or bool(folders & {"problems", "solutions"})
        return [name for name in self.problem_names() if everything or name.lower() in folders]

    def select(self, targets: Sequence[str]) -> list[Candidate]:
        """Everything, or what the targets name: problems, problem/solution, files or folders."""
        if not self.problem_names():
            hint = "Run `kernelgauge init` there, or use `kernelgauge check REFERENCE CANDIDATE`."
            raise UsageError(f"{self.root} has no problems/<name>/reference.py.", hint)
        found = [each for target in targets or self.problem_names() for each in self._resolve(target)]
        if not found:
            hint = "Name a run with --solutions." if self.tree else "Put one in solutions/<problem>/."
            strays = self.left_out(targets)
            raise UsageError("\n".join(["There are no solutions to evaluate.", *strays]), hint)
        return self._completed(list({(each.problem.name, each.name): each for each in found}.values()))

    def problems_named(self, targets: Sequence[str]) -> list[str]:
        """All of them, for no targets."""
        names = {name.lower(): name for name in self.problem_names()}
        for target in (each for each in targets if each.lower() not in names):
            message = f"Beside --solutions only problems can be named, and '{target}' is none."
            raise UsageError(message, suggest(target, names.values()))
        return [names[each] for each in dict.fromkeys(map(str.lower, targets))] or self.problem_names()

    def batches(self, paths: Sequence[Path], targets: Sequence[str] = ()) -> list[Candidate]:
        """The samples in run folders and JSON Lines files, for the problems in `targets` or all."""
        names, chosen = {name.lower(): name for name in self.problem_names()}, self.problems_named(targets)

        def find(name: str, where: str) -> Problem | None:
            place = kernelbench.level_and_number(name) or (self.tree and self.tree.place_of(name, where))
            if self.tree and place and not self.tree.selects(place):
                return None
            if self.tree and place and place in self.tree.chosen:
                name = self._names[self.tree.chosen[place]]
            if name.lower() in names:
                return self.problem(known) if (known := names[name.lower()]) in chosen else None
            if targets and not (self.tree and set(self.tree.namesakes(name)) & set(chosen)):
                return None
            if place and self.tree:
                message = (
                    f"{where} solves problem {place[1]} of level {place[0]}, which {self.tree.path} lacks."
                )
                raise UsageError(message, "Check --problems, or leave it out with --level or --problem-ids.")
            if self.tree and (several := self.tree.namesakes(name)):
                message = f"{where} solves '{printable(name, 80)}', which may be any of {', '.join(several)}."
                raise UsageError(message, "Give --problems a folder that holds only one of them.")
            hint = "Name KernelBench's checkout with --problems." if place else suggest(name, names)
            hint += " To judge a part of a run, name the problems."
            raise UsageError(f"{where} solves '{printable(name, 80)}', and there is no such problem.", hint)

        if not (found := read_batches(paths, self.problem_names(), find)):
            hint = "Check the problems that you named." if targets else "Check --level and --problem-ids."
            raise UsageError("No sample solves one of the chosen problems.", hint)
        return self._completed(found)

    def loose(self, reference: Path, paths: Sequence[Path]) -> list[Candidate]:
        """Candidates for one reference, from files and folders anywhere."""
        problem = self.problem_at(reference)
        files, functions = [], []
        for path in paths:
            file, _, function = str(path).rpartition(":")
            if not path.exists() and function.isidentifier() and os.path.isfile(file):
                functions.append(
                    Candidate(problem, f"{Path(file).stem}:{function}", Path(file), function=function)
                )
                continue
            if not path.exists():
                raise UsageError(f"{path} does not exist.", "Check the path.")
            if path.is_file() and path.suffix.lower() == ".jsonl":
                raise UsageError(
                    f"{path} is a batch of answers.", "Give it to `kernelgauge run --solutions`."
                )
            inside = (file for file in solution_files(path) if not file.samefile(problem.reference))
            files += list(inside) if path.is_dir() else [path]
        if not files and not functions:
            raise UsageError("There are no solutions to evaluate.", "Name .py files, or a folder of them.")
        return self._completed(named(problem, files) + functions)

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
        if path in self._references.values():
            return self.solutions(self.problem_at(path))
        if path.is_file() and not is_candidate(path):
            hint = "Name a problem, a .py, .md or .txt file, or a folder. A .jsonl goes after --solutions."
            raise UsageError(f"{target} is not a solution file.", hint)
        folder = path if path.is_dir() else path.parent
        if folder.name not in self.problem_names():
            hint = f"Move it to solutions/<problem>/, or run `kernelgauge check REFERENCE {target}`."
            raise UsageError(f"Cannot tell which problem {target} solves.", hint)
        problem = self.problem(folder.name)
        if path == problem.reference.parent:
            return self.solutions(problem)
        registered = {each.path: each for each in self.solutions(problem)}
        files = solution_files(path) if path.is_dir() else [path]
        return [
            registered.get(file) or candidate_at(problem, os.path.relpath(file.with_suffix("")), file)
            for file in files
        ]

    def _completed(self, candidates: list[Candidate]) -> list[Candidate]:
        """With the drafts and the baselines that the settings ask for."""
        if self.settings.all_drafts:
            candidates = [draft for each in candidates for draft in with_other_drafts(each)]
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
    if choice is not None and os.path.isfile(choice):
        return read_config(Path(choice))
    name = str(choice or "default").removeprefix("configs/").removesuffix(".yaml")
    for folder in folders:
        if os.path.isfile(folder / f"{name}.yaml"):
            return read_config(folder / f"{name}.yaml")
    known = {path.stem for folder in folders for path in folder.glob("*.yaml")}
    raise UsageError(f"--config {choice}: no such file or config.", suggest(name, known))
