"""SOL-ExecBench's problem folders, and the definitions in a FlashInfer Trace data set."""

import functools
import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from harness.core.definitions import Custom, Definition, Stored, Suite, Variable, Workload, shape_of
from harness.core.errors import UsageError, suggest
from harness.core.reads import stamp
from harness.core.records import Case, Problem, digest
from harness.core.text import parse_python, printable, read_text, shown
from harness.formats import solution_json
from harness.formats.base import Format, Options
from harness.formats.generated import (
    checked,
    distinct,
    files_below,
    generate,
    inside,
    missing_package,
    parse_json,
)
from harness.formats.outline import Outline
from harness.formats.problem_file import MAX_CASES

_DEFINITION, _WORKLOADS = "definition.json", "workload.jsonl"
_DATA_VARIABLE = "FLASHINFER_TRACE_DIR"
_WORKLOAD_BYTES = 16 * 2**20
_LFS_POINTER = b"version https://git-lfs"


class _Definitions(Format):
    def find_reference(self, path: Path) -> Path | None:
        if path.name == _DEFINITION or (path.suffix == ".json" and _data_set(path)):
            return path
        return path / _DEFINITION if (path / _DEFINITION).is_file() else None

    def collection(self, folder: Path) -> Iterable[Path]:
        definitions = folder if _data_set(folder / "any.json") else folder / "definitions"
        return list(files_below(definitions, "*.json")) or files_below(folder, _DEFINITION)

    def problem_name(self, reference: Path) -> str:
        """The one by which solutions know it."""
        return _read_definition(reference).name

    def read_problem(self, reference: Path, options: Options) -> Problem:
        definition, root = _read_definition(reference), _data_set(reference)
        file = _workload_file(reference)
        workloads = [_checked_workload(value, definition, where) for where, value in _workload_lines(file)]
        _check_reference(definition, reference)
        unmet = _unmet_need(definition)
        # Before the workloads' paths are made absolute, so that a moved data set keeps its hash.
        published = digest(msgspec.to_builtins([definition, workloads]), bool(root))
        needs = [unmet or _find_data(each, root or reference.parent, file) for each in workloads]
        axes = [
            {name: each.axes[name] for name, axis in definition.axes.items() if isinstance(axis, Variable)}
            for each in workloads
        ]
        names = distinct(["x".join(map(str, each.values())) for each in axes])
        cases = [
            Case(name, axes[index] | {"workload": index}, unmet=needs[index])
            for index, name in enumerate(names)
        ] or [Case(unmet=unmet or f"it has no workloads; they belong in {file}")]
        suite = json.dumps(msgspec.to_builtins(Suite(definition, workloads, is_flashinfer=bool(root))))
        problem = generate(definition.name, reference, "definition", suite, cases, options)
        paths = dict.fromkeys(each.path for workload in workloads for each in _stored(workload))
        data = [Path(path) for path in paths if os.path.isabs(path)]
        contents = [stamp(str(path), largest=math.inf) for path in data]  # a copy has another time
        problem = replace(problem, data=tuple(data), content_hash=digest(published, contents))
        return replace(problem, entry_point="run", has_own_rule=True, zeroes_outputs=not root)

    def candidates_beside(self, problem: Problem) -> list[Path]:
        name = self.problem_name(problem.reference)
        if root := _data_set(problem.reference):
            return solution_json.by_definition(root / "solutions").get(name, [])
        return sorted(filter(solution_json.FORMAT.is_candidate, problem.reference.parent.glob("*.json")))


FORMAT = _Definitions()


def published_workloads(reference: Path) -> list[Any]:
    """As the set's file has them, in the order of the problem's cases."""
    return [value for _, value in _workload_lines(_workload_file(reference))]


def _data_set(definition: Path) -> Path | None:
    """The root of a FlashInfer Trace, which has definitions/NAME.json or definitions/KIND/NAME.json."""
    is_own_folder = definition.name == _DEFINITION
    found = (each.parent for each in definition.parents[:2] if each.name == "definitions")
    return None if is_own_folder else next(found, None)


def _read_definition(path: Path) -> Definition:
    return _parsed(read_text(path), path)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str, path: Path) -> Definition:
    return checked(parse_json(text, path), Definition, path)


def _workload_file(definition: Path) -> Path:
    if root := _data_set(definition):
        return root / "workloads" / definition.relative_to(root / "definitions").with_suffix(".jsonl")
    return definition.with_name(_WORKLOADS)


def _workload_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with its file and line. FlashInfer Trace wraps a workload in a trace."""
    text = read_text(path, _WORKLOAD_BYTES) if path.exists() else ""
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if len(lines) > MAX_CASES:
        raise UsageError(f"{path} has more than {MAX_CASES} workloads.", "Split the problem.")
    for number, line in lines.items():
        value = parse_json(line, where := f"{path}:{number}")
        yield where, value.get("workload", value) if isinstance(value, dict) else value


def _checked_workload(value: Any, definition: Definition, where: str) -> Workload:
    workload = checked(value, Workload, where)
    try:
        sizes = definition.sizes(workload.axes)
        for tensor in (*definition.inputs.values(), *definition.outputs.values()):
            shape_of(tensor, sizes)
    except ValueError as error:
        raise UsageError(f"{where}: {error}.", "Check its `axes` against the definition's.") from None
    # Published workloads have spare inputs, and leave out random ones. Both at once are a misspelt name.
    unknown = [name for name in workload.inputs if name not in definition.inputs]
    if unknown and (lacking := definition.inputs.keys() - workload.inputs.keys()):
        hint = suggest(unknown[0], lacking)
        raise UsageError(f"{where}: `inputs` has {shown(unknown[0])}, which the definition lacks.", hint)
    is_custom = any(isinstance(each, Custom) for each in workload.inputs.values())
    if is_custom and not definition.custom_inputs_entrypoint:
        hint = "Name the function that makes it in the definition's `custom_inputs_entrypoint`."
        raise UsageError(f"{where}: an input is of the type `custom`.", hint)
    return workload


def _check_reference(definition: Definition, path: Path) -> None:
    if not parse_python(definition.reference):
        raise UsageError(f"{path}: `reference` is not valid Python.", "Correct its syntax.")
    outline = Outline(definition.reference)
    for name in filter(None, ("run", definition.custom_inputs_entrypoint)):
        if not outline.may_define(name):
            raise UsageError(f"{path}: `reference` defines no {printable(name, 80)}().", "Add that function.")


def _unmet_need(definition: Definition) -> str | None:
    if definition.op_type == "sampling":
        return "a sampler is judged by its distribution, for which kernelgauge has no check"
    if definition.name.startswith("dsa_topk_indexer"):
        return "its set has code of its own to pack its inputs and to compare its indices in any order"
    return missing_package(definition.reference)


def _stored(workload: Workload) -> list[Stored]:
    return [each for each in workload.inputs.values() if isinstance(each, Stored)]


def _find_data(workload: Workload, folder: Path, origin: Path) -> str | None:
    """Makes its paths absolute, or says which file is missing. A path may start above the data set."""
    bases = [folder, *map(Path, filter(None, [os.environ.get(_DATA_VARIABLE)]))]
    missing = None
    for stored in _stored(workload):
        path = Path(stored.path)
        if path.is_absolute() or ".." in path.parts or "\0" in stored.path or path.suffix != ".safetensors":
            hint = "Give the path of a .safetensors file inside the data set."
            raise UsageError(f"{origin}: `path` cannot be {shown(stored.path)}.", hint)
        places = (base.joinpath(*path.parts[skip:]) for base in bases for skip in range(len(path.parts)))
        files = list(filter(os.path.isfile, places))
        if found := next((file for file in files if any(inside(base, file) for base in bases)), None):
            stored.path = os.path.realpath(found)
            if _is_lfs_pointer(found):
                missing = f"it needs the data of {found}, which is a pointer; `git lfs pull` fetches it"
        elif files:  # as in Hugging Face's cache
            cause = f"{files[0]} is a link that leaves the data set"
            missing = f"{cause}; set {_DATA_VARIABLE} to a folder that holds its target"
        else:
            missing = f"it needs the file {stored.path}; set {_DATA_VARIABLE} to the data set that has it"
    return missing


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError:  # the judge says why
        return False
