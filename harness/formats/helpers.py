"""Reads a solution, and looks through the helpers that it names for hints that are needed before it runs.

What it really depends on is known only afterwards: see harness/core/reads.py.
"""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.records import digest
from harness.core.result import Finding, Status
from harness.core.text import read_source
from harness.formats.files import read_code
from harness.formats.outline import Outline, without_native_comments

_NAMED_SOURCE = re.compile(r"""["'<]/?([\w./-]{1,200}\.(?:cu|cuh|cpp|cc|cxx|h|hpp))["'>]""")
_MAX_HELPERS = 100
_MAX_PATH_PARTS = 16


@dataclass(frozen=True)
class Solution:
    """`source` is the file's own text. The rest cover its helpers as well."""

    source: str
    source_hash: str
    imports: frozenset[str]  # modules, as a hint at what is worth warming up
    warning: str | None


@dataclass(frozen=True)
class _File:
    """A Python file's strings may hold more code, of either kind."""

    path: Path
    text: str
    python: list[Outline]
    native: list[str]  # without comments


def read_solution(
    path: Path, offset: int | None = None, draft: int | None = None, function: str | None = None
) -> Solution:
    """Raises UsageError if the file cannot be read, and Finding if it holds nothing to run."""
    code = read_code(path, offset, draft, function)
    source = code.source
    if function:
        if not Outline(source).may_define(function):
            raise Finding(
                Status.COMPILE_ERROR,
                "no_model_new",
                f"the file defines no function called {function}",
                phase="import",
            )
        source += f"\nModelNew = {function}\n"
    return solution_of(path, source, code.warning)


def solution_of(path: Path, source: str, warning: str | None = None) -> Solution:
    """As if the file at `path` held `source`."""
    files = _with_helpers(_python_file(Path(os.path.abspath(path)), source))
    imports = frozenset(module for file in files for outline in file.python for module in outline.imports)
    return Solution(source, digest(*(file.text for file in files)), imports, warning)


def helpers_of(path: Path, source: str) -> list[Path]:
    return [file.path for file in _with_helpers(_python_file(path, source))[1:]]


def _python_file(path: Path, text: str) -> _File:
    outline = Outline(text)
    native = [without_native_comments(each) for each in outline.strings]
    return _File(path, text, [outline, *outline.embedded], native)


def _helper_file(path: Path) -> _File:
    text = read_source(path)
    if path.suffix == ".py":
        return _python_file(path, text)
    return _File(path, text, [], [without_native_comments(text)])


def _with_helpers(solution: _File) -> list[_File]:
    found, seen = [solution], {solution.path}
    for naming in found:  # it grows as helpers name helpers
        for path in _possible_helpers(solution.path.parent, naming):
            with contextlib.suppress(UsageError, OSError):
                if path not in seen and len(seen) <= _MAX_HELPERS and path.is_file():
                    seen.add(path)
                    found.append(_helper_file(path))
    return found


def _possible_helpers(folder: Path, file: _File) -> list[Path]:
    """Where the files that `file` names would be, for a solution in `folder`. Most do not exist.

    Nothing is run, so a name that is computed is missed.
    """
    texts = file.native + [path for outline in file.python for path in _joined_paths(outline)]
    sources = [name for text in texts for name in _NAMED_SOURCE.findall(f"'{text}'")]
    modules = [module for outline in file.python for module in outline.imports]
    paths = [
        *(path for module in modules for path in _module_files(folder, file.path, module)),
        *(top / name for name in sources for top in (folder, file.path.parent)),
    ]
    return list(dict.fromkeys(Path(os.path.normpath(path)) for path in paths))


def _module_files(folder: Path, importer: Path, module: str) -> Iterator[Path]:
    name = module.lstrip(".")
    levels = len(module) - len(name)
    place = importer.parent.joinpath(*[".."] * (levels - 1)) if levels else folder
    for part in name.split("."):
        yield from (place / f"{part}.py", place / part / "__init__.py")
        if not os.path.isdir(place := place / part):
            break


def _joined_paths(outline: Outline) -> Iterator[str]:
    """csrc/a.cu, for `HERE / "csrc" / "a.cu"` and for `join(HERE, "csrc", "a.cu")`."""
    for node in outline.nodes:
        parts = node.args if isinstance(node, ast.Call) else _divided(node)
        texts = [part.value if isinstance(part, ast.Constant) else None for part in parts]
        for is_text, run in groupby(texts, key=lambda text: isinstance(text, str)):
            if is_text:
                yield "/".join(map(str, run))


def _divided(node: ast.AST) -> list[ast.expr]:
    parts: list[ast.expr] = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and len(parts) < _MAX_PATH_PARTS:
        parts.insert(0, node.right)
        node = node.left
    if parts and isinstance(node, ast.Call):  # Path("csrc") / "a.cu"
        return [*node.args, *parts]
    return parts
