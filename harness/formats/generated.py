"""What the formats of other problem sets share: checked reading, and a reference that stands for theirs."""

import ast
import importlib.util
import json
import keyword
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from harness.core.errors import UsageError
from harness.core.records import Case, Problem, digest
from harness.core.text import parse_python, printable, shown
from harness.formats.base import Options
from harness.formats.problem_file import MAX_CASES, make_problem

T = TypeVar("T")

_DEEPEST = 4  # folders below --problems
_STUB = """\
{variables}
from harness.runtime.sets.{module} import define as _define
_names = _define({argument!r}, __setup__)
globals().update(_names)
Model, get_inputs = _names["Model"], _names["get_inputs"]
"""


def checked(value: Any, kind: type[T], where: object) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        message = printable(_with_key(str(error), value, kind).replace("`$.", "`"), 300)
        raise UsageError(f"{where}: {message}.", "Correct that field.") from None


def _with_key(message: str, value: Any, kind: type) -> str:
    """msgspec writes `$.inputs[...]`, and not which input it means."""
    if found := re.search(r"`\$\.(\w+)\[\.\.\.\]", message):
        for key, item in value[found[1]].items():
            try:
                msgspec.convert(value | {found[1]: {key: item}}, kind)
            except (msgspec.ValidationError, UnicodeError) as error:
                if str(error) == message:
                    return message.replace("[...]", f"[{shown(key)}]", 1)
    return message


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON: {error}.", "Correct it.") from None


def files_below(folder: Path, pattern: str) -> Iterator[Path]:
    """Hidden folders are left out."""
    for depth in range(_DEEPEST + 1):
        yield from sorted(folder.glob("[!.]*/" * depth + pattern))


def inside(folder: Path, path: Path) -> bool:
    """Also once links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def missing_package(source: str, own: Collection[str] = ()) -> str | None:
    """What a reference lacks that it is sure to import."""
    tree = parse_python(source)
    names = (
        [alias.name for each in tree.body if isinstance(each, ast.Import) for alias in each.names]
        if tree
        else []
    )
    names += [each.module or "" for each in (tree.body if tree else ()) if isinstance(each, ast.ImportFrom)]
    packages = (name.partition(".")[0] for name in names)
    wanted = (each for each in packages if each not in ("", "__main__", *own))
    missing = next((each for each in wanted if not importlib.util.find_spec(each)), None)
    return missing and f"its reference needs the package {missing}, which is not installed"


def distinct(names: Sequence[str]) -> list[str]:
    """Case names that suit a file's name too. A repeated one gets .2, .3 and so on."""
    seen: Counter[str] = Counter()
    found = []
    for name in (re.sub(r"[^\w+-]+", "_", name).strip("_")[:100] or "default" for name in names):
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name}.{seen[name]}")
    return found


def generate(
    name: str, reference: Path, module: str, argument: object, cases: Sequence[Case], options: Options
) -> Problem:
    """`define(argument, setup)` in harness/runtime/sets/MODULE.py gives the reference's names."""
    if len(cases) > MAX_CASES:
        raise UsageError(f"{reference.parent} has more than {MAX_CASES} cases.", "Split the problem.")
    if options.axes is not None or options.flags.get("dtype"):
        hint = "Leave out `sweep` and --dtype. --set tries another size."
        raise UsageError(f"{name} states its own sizes and dtypes.", hint)
    # Only so that --set knows them. The values come from the case.
    variables = {key: value for case in reversed(cases) for key, value in case.variables.items()}
    declared = (f"{key} = {value!r}" for key, value in variables.items() if _is_name(key))
    source = _STUB.format(variables="\n".join(declared), module=module, argument=argument)
    problem = make_problem(name, reference, source, {}, options)
    content_hash = digest(source, [case.variables for case in cases])
    return replace(problem, cases=tuple(cases), content_hash=content_hash, lenient=problem.settings.lenient)


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text) and text[0] != "_" and text != "globals"
