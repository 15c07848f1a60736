"""The workspace's format: a folder with reference.py and problem.yaml, and candidates in Python files."""

from collections.abc import Iterable
from pathlib import Path

from harness.core.records import Problem
from harness.core.text import read_source
from harness.formats.base import Code, Format, Options
from harness.formats.folders import defines_model_new, python_files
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


FORMAT = _WorkspaceFiles()
