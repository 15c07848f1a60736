"""The workspace's format: a folder with reference.py and problem.yaml, and candidates in Python files."""

from collections.abc import Iterable
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.records import Problem
from harness.core.text import read_source
from harness.formats.answers import SUFFIXES
from harness.formats.base import Code, Format, Options, Sample
from harness.formats.folders import defines_model_new, is_note, python_files, visible_files
from harness.formats.problem_file import read_problem
from harness.formats.tree import name_of


class _WorkspaceFiles(Format):
    def find_reference(self, path: Path) -> Path | None:
        reference = path / "reference.py" if path.is_dir() else path
        return reference if reference.name == "reference.py" and reference.exists() else None

    def references(self, folder: Path) -> Iterable[Path]:
        return folder.glob("*/reference.py")

    def problem_name(self, reference: Path) -> str:
        return name_of(reference)

    def read_problem(self, reference: Path, options: Options) -> Problem:
        name = self.problem_name(reference)
        return read_problem(name, reference, options.config, options.flags, options.axes)

    def candidates_beside(self, problem: Problem) -> list[Path]:
        files = python_files(problem.reference.parent)
        return [path for path in files if path != problem.reference and defines_model_new(path)]

    def is_candidate(self, path: Path) -> bool:
        return path.suffix.lower() == ".py"

    def read_code(self, path: Path, offset: int | None, draft: int | None, name: str) -> Code:
        return Code(read_source(path))

    def samples(self, path: Path) -> list[Sample]:
        """PROBLEM.py is a problem's only sample, and a folder PROBLEM/ holds several."""
        files = {file.stem: [file] for file in _code_files(path)}
        for folder in sorted(path.glob("[!._]*/")):
            files.setdefault(folder.name, []).extend(_code_files(folder))
        numbered = [(name, *each) for name in files for each in enumerate(files[name])]
        if not numbered:
            hint = "Name a folder of level_1_problem_19_sample_0_kernel.py or PROBLEM.py, or a .jsonl file."
            raise UsageError(f"--solutions {path} holds no samples.", hint)
        return [Sample(name, number, file, str(file)) for name, number, file in numbered]


FORMAT = _WorkspaceFiles()


def _code_files(folder: Path) -> list[Path]:
    """Where a sample has both, its code is taken and its raw answer left."""
    answers = [
        path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES and not is_note(path)
    ]
    code = python_files(folder)
    return code + [path for path in answers if path.stem not in {each.stem for each in code}]
