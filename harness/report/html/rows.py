"""Results as the page's script reads them, with the source lines and logs that are still on disk."""

import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness.core.errors import UsageError
from harness.core.result import Finding, Result
from harness.core.text import printable
from harness.formats.helpers import read_solution
from harness.report.cells import device_label, needs_explaining

_HIDDEN = ("source_hash", "problem_hash", "format_version")
_CONTEXT_LINES = 2
_MAX_LINE_CHARS = 240

FIELDS = tuple(field.name for field in fields(Result) if field.name not in _HIDDEN)


def page_rows(results: Iterable[Result], folder: Path, page_folder: Path) -> Iterator[list[Any]]:
    """For each result, what is derived from it and then its FIELDS: names would double the file's size."""
    unchanged_lines = functools.lru_cache(maxsize=4)(_unchanged_lines)  # a solution's rows come together
    for result in results:
        derived: dict[str, Any] = {
            "on": device_label(result),
            "scored": result.scored,
            "failed": result.failed,
            "explain": needs_explaining(result),
            "log_url": result.log and _log_url(folder, result.log, page_folder),
        }
        if result.file and result.line:
            derived["excerpt"] = _excerpt(unchanged_lines(result.file, result.source_hash), result.line)
        values = (getattr(result, name) for name in FIELDS)
        yield [
            {name: value for name, value in derived.items() if value},
            *(printable(value) if isinstance(value, str) else value for value in values),
        ]


def _unchanged_lines(file: str, source_hash: str | None) -> list[str]:
    """The hash also keeps a CSV from elsewhere from copying this machine's files into the page.

    A point of `tune` gets no lines, since no file holds its text.
    """
    if not os.path.isfile(file):
        return []
    try:
        solution = read_solution(Path(file))
    except (UsageError, Finding):
        return []
    if solution.source_hash != source_hash:
        return []
    return solution.source.removesuffix("\n").split("\n")


def _excerpt(lines: list[str], line: int) -> list[tuple[int, str]]:
    if not 1 <= line <= len(lines):
        return []
    numbers = range(max(1, line - _CONTEXT_LINES), min(len(lines), line + _CONTEXT_LINES) + 1)
    return [(number, printable(lines[number - 1], _MAX_LINE_CHARS)) for number in numbers]


def _log_url(folder: Path, log: str, page_folder: Path) -> str | None:
    """Relative, so that it survives copying the run folder, and never to a file outside that folder."""
    path = Path(os.path.normpath(folder / log))
    if not path.is_relative_to(folder) or not os.path.isfile(path):
        return None
    return "./" + quote(os.fsencode(os.path.relpath(path, page_folder)))
