"""KernelBench's format: problems such as level1/19_ReLU.py, and the folders of samples from its runs."""

import re
from pathlib import Path

from harness.core import kernelbench
from harness.core.records import Problem
from harness.formats import answers
from harness.formats.base import Format, Options, Sample
from harness.formats.problem_file import read_problem
from harness.formats.tree import name_of, numbered_file

_SAMPLE_FILE = re.compile(kernelbench.SAMPLE_FILE.pattern + r"(?:_kernel|_response|_answer)?", re.I)
_WITHOUT_LEVEL = re.compile(r"problem_(\d{1,9})_kernel|(\d{1,9}_.*)")


class _KernelBench(Format):
    def find_reference(self, path: Path) -> Path | None:
        return path if path.suffix == ".py" and numbered_file(path) else None

    def problem_name(self, reference: Path) -> str:
        return name_of(reference)

    def read_problem(self, reference: Path, options: Options) -> Problem:
        name = self.problem_name(reference)
        return read_problem(name, reference, options.config, options.flags, options.axes)

    def samples(self, path: Path) -> list[Sample] | None:
        if path.is_dir():
            return _in_folder(path) or None
        sample = _named(path, (".py", *answers.SUFFIXES))
        return [sample] if sample else None


FORMAT = _KernelBench()


def _in_folder(folder: Path) -> list[Sample]:
    """Where a sample has both, its code is taken and its raw answer left."""
    paths = sorted(folder.rglob("*"))
    code, raw = (
        [sample for path in paths if (sample := _named(path, suffixes))]
        for suffixes in ((".py",), answers.SUFFIXES)
    )
    have = {(sample.problem, sample.number) for sample in code}
    return code + [each for each in raw if (each.problem, each.number) not in have]


def _named(path: Path, suffixes: tuple[str, ...]) -> Sample | None:
    if path.suffix.lower() not in suffixes:
        return None
    if found := _SAMPLE_FILE.fullmatch(path.stem):
        return Sample(kernelbench.problem_name(int(found[1]), int(found[2])), int(found[3]), path, str(path))
    if place := numbered_file(path):
        return Sample(kernelbench.problem_name(*place), 0, path, str(path))
    found = _WITHOUT_LEVEL.fullmatch(path.stem) if path.suffix == ".py" else None
    return Sample(found[1] or found[2], 0, path, str(path)) if found else None
