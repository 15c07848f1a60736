"""What the harness needs to know of a format. docs/extending.md shows how to add one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.records import Problem

MODEL_NEW = "ModelNew"


@dataclass(frozen=True)
class Options:
    """What a run asks of each problem. `flags` override a problem's own settings, and those `config`."""

    config: Mapping[str, Any]
    flags: Mapping[str, Any]
    axes: Mapping[str, list[int]] | None = None  # if given, even empty, the cases are a sweep's points


@dataclass(frozen=True)
class Code:
    """A candidate as Python. It runs as if it were the candidate's file, so it finds what lies beside."""

    source: str
    warning: str | None = None  # for its rows
    backend: str | None = None  # for listings, where `source` does not show it


@dataclass(frozen=True, slots=True)
class Sample:
    """A candidate in a batch, which names its own problem."""

    problem: str
    number: int
    path: Path
    where: str  # for messages
    offset: int | None = None  # where it starts, in a file of many


class Format:
    """A format has problems, candidates or both, and leaves the other methods as they are.

    It runs in the supervisor, so it never imports torch or runs what it reads.
    A file that it cannot read is a UsageError.
    """

    # Problems

    def find_reference(self, path: Path) -> Path | None:
        """The file that defines the problem at `path`, a file or a folder. None for another format."""
        return None

    def references(self, folder: Path) -> Iterable[Path]:
        """Those in a workspace's problems/."""
        return filter(None, map(self.find_reference, folder.glob("*")))

    def collection(self, folder: Path) -> Iterable[Path]:
        """Those in a set that --problems names."""
        return ()

    def problem_name(self, reference: Path) -> str:
        return reference.stem

    def read_problem(self, reference: Path, options: Options) -> Problem:
        """`problem_file.make_problem` makes one from generated Python and the keys of a problem.yaml."""
        raise NotImplementedError

    def candidates_beside(self, problem: Problem) -> list[Path]:
        """The candidates that one of its problems brings along, besides those in solutions/."""
        return []

    # Candidates

    def is_candidate(self, path: Path) -> bool:
        """Whether this file is one, when it lies among a problem's solutions."""
        return False

    def read_code(self, path: Path, offset: int | None, draft: int | None, name: str) -> Code | None:
        """The code that should define `name`, or None for another format. Raises Finding if there is none."""
        return None

    def other_drafts(self, path: Path, offset: int | None, name: str) -> list[int]:
        """The numbers that `read_code` takes as `draft`, without that of the default."""
        return []

    def samples(self, path: Path) -> Iterable[Sample] | None:
        """The candidates in what --solutions names. None if it is not of this format."""
        return None
