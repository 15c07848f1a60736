"""A watch's run folder: the rows of every save, and the sources that gave them."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.reads import Reads, merge, stamp
from harness.core.records import Candidate
from harness.core.result import Result
from harness.core.text import MAX_SOURCE_BYTES
from harness.results.run_folder import RunFolder
from harness.watch.history import Save

SAVES = "saves"
_ELSEWHERE = "_elsewhere"


class Journal:
    """A pipeline's Store. The rows of save N are stored as those of a solution NAME@N.

    `reads` and `problem_reads` are the record of the latest save, so far.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.reads: Reads = {}
        self.problem_reads: Reads = {}
        self._save = Save(0, folder.path)

    def begin(self, path: Path, source: bytes) -> Save:
        number = self._save.number + 1
        self._save = Save(number, self._saves / str(number) / path.name)
        self._save.copy.parent.mkdir(parents=True)
        self._save.copy.write_bytes(source)
        self.reads, self.problem_reads = {}, {}
        return self._save

    def mark_best(self, save: Save | None) -> None:
        link = self._saves / "best"
        try:
            if link.is_symlink():
                link.unlink()
            if save:
                link.symlink_to(str(save.number))
        except OSError:
            pass  # not every file system has links, and the save's own folder is named on the screen

    def append(self, result: Result) -> None:
        name = self._numbered(result.solution)
        self.folder.append(replace(result, solution=name, file=str(self._save.copy)))

    def append_reads(self, candidate: Candidate, result: Result, reads: Reads, problem_reads: Reads) -> None:
        folder = os.path.realpath(candidate.path.parent)
        for path in reads.keys() - self.reads.keys():
            self._copy(path, reads[path], folder)
        self.reads, self.problem_reads = merge(self.reads, reads), merge(self.problem_reads, problem_reads)

    def append_samples(self, key: tuple[str, str, str], samples: Mapping[str, Any]) -> None:
        self.folder.append_samples((key[0], self._numbered(key[1]), key[2]), samples)

    def write_log(self, problem: str, solution: str, text: str) -> str:
        return self.folder.write_log(problem, f"save-{self._save.number}", text)

    def _copy(self, path: str, seen: str, folder: str) -> None:
        """Only a file that is as the save read it. A refused one never is, by its stamp."""
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) <= MAX_SOURCE_BYTES and stamp(path) == seen:
                file = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
                is_beside = file.is_relative_to(folder)
                name = file.relative_to(folder) if is_beside else _ELSEWHERE / file.relative_to("/")
                if not (copy := self._save.copy.parent / name).exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy)

    @property
    def _saves(self) -> Path:
        return self.folder.path / SAVES

    def _numbered(self, solution: str) -> str:
        return f"{solution}@{self._save.number}"
