"""Finds the samples in a folder whose files or subfolders are named after their problems."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.text import read_source
from harness.formats.answers import SUFFIXES
from harness.formats.base import Sample
from harness.formats.folders import in_order, is_note, python_files, visible_files
from harness.formats.helpers import helpers_of

_NUMBER = re.compile(r"(?<![a-z])sample_?(\d{1,9})(?![a-z\d])", re.I)


def named_files(folder: Path, problems: Iterable[str]) -> dict[str, list[Path]]:
    """PROBLEM.py is a problem's only sample, and PROBLEM/ holds several. KernelBench has its own layouts."""
    alone = {path.stem.lower(): path for path in _solution_files(folder)}
    return {
        name: [*filter(None, [alone.get(name.lower())]), *_without_helpers(_solution_files(folder / name))]
        for name in problems
        if not kernelbench.level_and_number(name)
    }


def numbered(problem: str, files: list[Path]) -> list[Sample]:
    files = in_order(files)
    stated = [int(found[1]) for path in files if (found := _NUMBER.search(_own_name(path, problem)))]
    numbers = stated if len(stated) == len(files) else range(len(files))
    return [Sample(problem, number, path, str(path)) for number, path in zip(numbers, files, strict=True)]


def _own_name(path: Path, problem: str) -> str:
    """Without the problem's, which may be grid_sample_2. A sample may have a folder in the problem's."""
    name = f"{path.stem} {path.parent.name}" if path.parent.parent.name == problem else path.stem
    return name.lower().replace(problem.lower(), "") if _NUMBER.search(problem) else name


def _solution_files(folder: Path) -> list[Path]:
    """Where a sample has both, its code is taken and its raw answer left."""
    answers = (
        path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES and not is_note(path)
    )
    by_stem = {path.stem: path for path in (*answers, *python_files(folder))}
    return [path for stem, path in by_stem.items() if stem != "reference"]


def _without_helpers(files: list[Path]) -> list[Path]:
    helpers: set[Path] = set()
    for path in files:
        with contextlib.suppress(UsageError):  # its row says why
            helpers.update(helpers_of(path, read_source(path)))
    return [path for path in files if path not in helpers]
