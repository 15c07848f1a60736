"""From files to candidates with names, and back to their code, in whichever format they are."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.records import Candidate, Problem
from harness.formats import FORMATS
from harness.formats.base import MODEL_NEW, Code
from harness.formats.folders import is_note, visible_files


def is_candidate(path: Path) -> bool:
    return any(each.is_candidate(path) for each in FORMATS)


def solution_files(folder: Path) -> list[Path]:
    """Python files come first. Notes and prompts that lie among the candidates are left out."""
    files = (path for path in visible_files(folder) if not is_note(path) and is_candidate(path))
    return sorted(files, key=lambda path: path.suffix.lower() != ".py")


def read_code(
    path: Path, offset: int | None = None, draft: int | None = None, function: str | None = None
) -> Code:
    """The workspace's format takes any file for Python."""
    return next(
        code for each in FORMATS if (code := each.read_code(path, offset, draft, function or MODEL_NEW))
    )


def candidate_at(problem: Problem, name: str, path: Path, offset: int | None = None) -> Candidate:
    return Candidate(problem, name, path, offset=offset, function=problem.entry_point)


def named(problem: Problem, files: Sequence[Path]) -> list[Candidate]:
    """Each file goes by its stem, or by a longer path where stems repeat."""
    paths = list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))
    stems = Counter(path.stem for path in paths)
    common = os.path.commonpath(paths) if paths else ""
    return [
        candidate_at(problem, path.stem if stems[path.stem] == 1 else str(path.relative_to(common)), path)
        for path in paths
    ]


def with_other_drafts(candidate: Candidate) -> list[Candidate]:
    """The default draft keeps the answer's name, and so still counts as its sample."""
    name = candidate.function or MODEL_NEW
    try:
        numbers = [n for each in FORMATS for n in each.other_drafts(candidate.path, candidate.offset, name)]
    except UsageError:
        numbers = []  # its one row says why
    return [*(replace(candidate, name=f"{candidate.name}#{n}", draft=n) for n in numbers), candidate]
