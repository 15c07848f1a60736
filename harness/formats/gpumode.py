"""GPU MODE's tasks: a folder with task.yml and reference.py, solved by a file with custom_kernel."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from harness.config import read_yaml
from harness.core.errors import UsageError
from harness.core.records import Case, Problem
from harness.core.text import read_source, shown
from harness.formats.base import Format, Options
from harness.formats.generated import checked, distinct, files_below, generate, inside, missing_package
from harness.formats.outline import Outline

_TASK, _REFERENCE, _SUBMISSION = "task.yml", "reference.py", "@SUBMISSION@"
_FUNCTIONS = ("generate_input", "ref_kernel", "check_implementation")
_Number = bool | Annotated[int, Meta(ge=-(2**62), le=2**62)] | Annotated[float, Meta(ge=-1e300, le=1e300)]
_Arguments = dict[str, _Number | str | list[_Number] | None]


class _File(Struct):
    name: str
    source: str


class _Task(Struct):
    files: list[_File] = []
    lang: str = "py"
    multi_gpu: bool = False
    config: dict[str, object] = {}
    tests: list[_Arguments] = []
    benchmarks: list[_Arguments] = []


class _GpuMode(Format):
    def find_reference(self, path: Path) -> Path | None:
        folder = path.parent if path.name in (_TASK, _REFERENCE) else path
        return folder / _REFERENCE if (folder / _TASK).is_file() else None

    def collection(self, folder: Path) -> Iterable[Path]:
        return (path.with_name(_REFERENCE) for path in files_below(folder, _TASK))

    def problem_name(self, reference: Path) -> str:
        return reference.parent.name

    def read_problem(self, reference: Path, options: Options) -> Problem:
        path = reference.with_name(_TASK)
        task = checked(read_yaml(path), _Task, path)
        modules = _modules(task, path) if task.lang == "py" else {}
        unmet = _unmet_need(task, modules)
        listed = [("test", each) for each in task.tests] + [("benchmark", each) for each in task.benchmarks]
        if not listed and not (unmet and task.files):
            raise UsageError(f"{path} has no tests and no benchmarks.", "List at least one.")
        names = distinct([f"{kind}-{_sizes(each)}".rstrip("-") for kind, each in listed])
        cases = [Case(name, each, unmet=unmet) for name, (_, each) in zip(names, listed, strict=True)]
        name = self.problem_name(reference)
        problem = generate(name, reference, "gpumode", modules, cases or [Case(unmet=unmet)], options)
        return replace(problem, entry_point="custom_kernel")

    def candidates_beside(self, problem: Problem) -> list[Path]:
        folder = problem.reference.parent
        return [*folder.glob("submission*.py"), *files_below(folder / "solutions", "[!._]*.py")]


FORMAT = _GpuMode()


def _sizes(arguments: _Arguments) -> str:
    values = (value for key, value in arguments.items() if key != "seed")
    return "x".join("+".join(map(str, each)) if isinstance(each, list) else str(each) for each in values)


def _modules(task: _Task, path: Path) -> dict[str, str]:
    """The text of the files that the task's own harness lays side by side, with the reference last."""
    beside = {name: name for name in ("task.py", "utils.py") if path.with_name(name).is_file()}
    listed = {each.name: each.source for each in task.files if each.source != _SUBMISSION}
    modules = {}
    for name, source in (listed or beside).items():
        if name.endswith(".py") and name not in (task.config.get("main", "eval.py"), _REFERENCE):
            modules[name.removesuffix(".py")] = read_source(_shared_file(path, name, source))
    return modules | {"reference": read_source(path.with_name(_REFERENCE))}


def _shared_file(task: Path, name: str, source: str) -> Path:
    """Candidates get to see it, so it may be no more than another competition's Python file."""
    file = task.parent / source
    is_plain = "\0" not in source and not any(part[0] == "." for part in Path(source).parts if part != "..")
    is_python = (
        is_plain and name.removesuffix(".py").isidentifier() and os.path.realpath(file).endswith(".py")
    )
    if os.path.isabs(source) or not (is_python and inside(task.parent.parent.parent, file)):
        hint = "Give a module's name, and the relative path of a .py file at most two folders up."
        raise UsageError(f"{task}: `files` cannot take {shown(name)} from {shown(source)}.", hint)
    if not os.path.isfile(file):
        raise UsageError(f"{task}: `files` names {shown(source)}, which is not a file.", "Check its path.")
    return file


def _unmet_need(task: _Task, modules: dict[str, str]) -> str | None:
    if task.multi_gpu:
        return "it needs several GPUs for one call, and kernelgauge gives it one"
    if task.lang != "py":
        return f"its language is {shown(task.lang)}, and only tasks in Python can be judged"
    outline = Outline(modules["reference"])
    if missing := [name for name in _FUNCTIONS if not outline.may_define(name)]:
        return f"it needs its own eval.py, as its reference.py has no {missing[0]}"
    return next(filter(None, (missing_package(source, modules) for source in modules.values())), None)
