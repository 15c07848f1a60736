"""Turns what --solutions names into candidates."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.records import Candidate, Problem
from harness.formats import FORMATS
from harness.formats.base import Sample
from harness.formats.files import candidate_at

# Takes a problem's name and where it stands. None is for one that was not selected.
FindProblem = Callable[[str, str], Problem | None]


def read_batches(paths: Sequence[Path], find: FindProblem) -> list[Candidate]:
    """A problem's samples come together, so that its reference is run once for them all."""
    candidates: dict[tuple[str, str], Candidate] = {}
    for path, run in zip(paths, _run_names(paths), strict=True):
        if not path.exists():
            raise UsageError(f"--solutions {path} does not exist.", "Check the path.")
        for sample in _samples(path):
            if problem := find(sample.problem, sample.where):
                name = kernelbench.sample_name(sample.number, run)
                if (problem.name, name) in candidates:
                    hint = "Give each run its own --solutions, and each sample its own number."
                    raise UsageError(f"{sample.where} is a second {name} of {problem.name}.", hint)
                candidates[problem.name, name] = candidate_at(problem, name, sample.path, sample.offset)
    return [candidates[key] for key in sorted(candidates, key=lambda key: tuple(map(_natural, key)))]


def _samples(path: Path) -> Iterable[Sample]:
    """The workspace's format takes any folder, and that of answers any file."""
    return next(found for each in FORMATS if (found := each.samples(path)) is not None)


def _run_names(paths: Sequence[Path]) -> list[str]:
    if len(paths) == 1:
        return [""]
    names = [path.name if path.is_dir() else path.stem for path in paths]
    if len(set(names)) == len(names):
        return names
    return [str(path.relative_to(os.path.commonpath(paths))) for path in paths]


def _natural(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", name))]
