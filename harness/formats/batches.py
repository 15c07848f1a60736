"""Turns what --solutions names into candidates."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.records import Candidate, Problem
from harness.core.text import natural
from harness.formats import FORMATS, solution_json
from harness.formats.base import Sample
from harness.formats.files import candidate_at
from harness.formats.named_samples import named_files, numbered

# Takes a problem's name and where it stands. None is for one that was not selected.
FindProblem = Callable[[str, str], Problem | None]


def read_batches(paths: Sequence[Path], problems: Sequence[str], find: FindProblem) -> list[Candidate]:
    """A problem's samples come together, so that its reference is run once for them all."""
    candidates: dict[tuple[str, str], Candidate] = {}
    for path, run in zip(paths, _run_names(paths), strict=True):
        if not path.exists():
            raise UsageError(f"--solutions {path} does not exist.", "Check the path.")
        for sample in _samples(path, problems):
            if problem := find(sample.problem, sample.where):
                name = kernelbench.sample_name(sample.number, run)
                if (problem.name, name) in candidates:
                    hint = "Give each run its own --solutions, and each sample its own number."
                    raise UsageError(f"{sample.where} is a second {name} of {problem.name}.", hint)
                candidates[problem.name, name] = candidate_at(problem, name, sample.path, sample.offset)
    return [candidates[key] for key in sorted(candidates, key=lambda key: tuple(map(natural, key)))]


def _samples(path: Path, problems: Sequence[str]) -> Iterable[Sample]:
    """The format of answers takes any file. In a folder, a format's samples come before named ones."""
    found = next((found for each in FORMATS if (found := each.samples(path)) is not None), ())
    if not path.is_dir():
        return found
    named = named_files(path, problems)
    taken = set(chain(*named.values()))
    by_problem = defaultdict(list)
    for sample in (each for each in found if each.path not in taken):
        by_problem[sample.problem].append(sample)
    parts = {part for each in chain(*by_problem.values()) for part in solution_json.files_of(each.path)}
    for name, files in named.items():
        if files := [file for file in files if file not in parts]:
            by_problem[name] = numbered(name, [*(each.path for each in by_problem[name]), *files])
    samples = list(chain(*by_problem.values()))
    if not samples:
        hint = "Name a folder of level_1_problem_19_sample_0_kernel.py or PROBLEM.py, or a .jsonl file."
        raise UsageError(f"--solutions {path} holds no samples.", hint)
    return samples


def _run_names(paths: Sequence[Path]) -> list[str]:
    if len(paths) == 1:
        return [""]
    names = [path.name if path.is_dir() else path.stem for path in paths]
    if len(set(names)) == len(names):
        return names
    return [str(path.relative_to(os.path.commonpath(paths))) for path in paths]
