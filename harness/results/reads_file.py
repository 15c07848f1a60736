"""reads.jsonl: the files that each row of a run came from, so that --resume knows which rows still stand.

Most rows read the same files, so each file and each set of files is written once, and is known afterwards
by its number in order of appearance. After the header, a line describes one row:

    {"row": ID, "origin": ORIGIN, "uses": [SET, ...], "files": [[PATH, STAMP], ...], "sets": [[FILE, ...]]}

`files` and `sets` hold only those that are new.
"""

import fnmatch
import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness import languages
from harness.core.reads import Reads, stamp
from harness.core.records import Candidate, digest
from harness.core.result import FORMAT_VERSION, Result
from harness.system.confinement import allowed_environment

HEADER = json.dumps({"format_version": FORMAT_VERSION, "holds": "kernelgauge reads"}) + "\n"
# With other values, the same import or #include may find another file.
_SEARCH_VARIABLES = ("PYTHONPATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
# Beside a language's own, these steer how kernels are compiled or run.
_KERNEL_VARIABLES = (
    *("CC", "CXX", "NVCC_*", "CUDA_*", "CUDNN_*", "CUBLAS*", "NVIDIA_TF32_OVERRIDE"),
    *("TORCH_CUDA_ARCH_LIST", "TORCHINDUCTOR_*", "TORCH_COMPILE_DISABLE"),
    *("TORCH_ALLOW_*", "TORCH_BLAS_*", "TORCH_CUDNN_*", "TORCH_LINALG_*"),
)
# A scheduler sets these for each job, and torch the last when it starts CUDA. A run records its device.
_INCIDENTAL_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MPS_*_DIRECTORY", "CUDA_CACHE_*"),
    "CUDA_MODULE_LOADING",
)


def row_id(result: Result) -> str:
    """Of the whole row, so that a kill between two writes cannot pair an old row with a new record."""
    return digest(vars(result))[:16]


def origin_of(candidate: Candidate) -> str:
    """A digest of where the search for its files began, and of the variables that steer its kernels.

    The record says nothing about a copy in another folder.
    """
    searched = [os.environ.get(name, "") for name in _SEARCH_VARIABLES]
    steering = sorted((name, os.environ[name]) for name in filter(_steers_kernels, os.environ))
    return digest(candidate.path, candidate.problem.reference, searched, steering)[:16]


@functools.cache
def _steers_kernels(variable: str) -> bool:
    """Any language's variable counts for every row, since a reference or another language may use it."""

    def is_among(patterns: Iterable[str]) -> bool:
        return any(fnmatch.fnmatchcase(variable, pattern) for pattern in patterns)

    own = languages.worker_variables()
    is_forwarded = variable in allowed_environment({variable: ""}, own)
    has_no_effect = is_among([*_INCIDENTAL_VARIABLES, *languages.cache_environment(None)])
    return is_forwarded and is_among([*own, *_KERNEL_VARIABLES]) and not has_no_effect


class ReadsFile:
    """`append` adds text to the file, whole or not at all."""

    def __init__(self, path: Path, append: Callable[[str], None]) -> None:
        self._path = path
        self._append = append
        self._files: dict[tuple[str, str], int] = {}
        self._sets: dict[str, int] = {}  # by digest
        self.changed: dict[str, str] = {}  # after `load`: by a row's id, a file that is not as it was

    def add(self, candidate: Candidate, result: Result, records: Iterable[Reads]) -> None:
        files: dict[tuple[str, str], int] = {}
        sets: dict[str, list[int]] = {}
        uses = []
        for reads in filter(None, records):
            for file in reads.items():
                if file not in self._files:
                    files.setdefault(file, len(self._files) + len(files))
            numbers = sorted(files[file] if file in files else self._files[file] for file in reads.items())
            uses.append(name := digest(numbers))
            if name not in self._sets:
                sets[name] = numbers
        numbered = {name: number for number, name in enumerate(sets, len(self._sets))}
        entry = {
            "row": row_id(result),
            "origin": origin_of(candidate),
            "uses": [numbered[name] if name in numbered else self._sets[name] for name in uses],
            "files": list(files),
            "sets": list(sets.values()),
        }
        self._append(json.dumps({key: each for key, each in entry.items() if each}, separators=(",", ":")))
        self._files |= files
        self._sets |= numbered

    def load(self) -> dict[str, str]:
        """The origin of each row, by its id, whose files are as they were.

        The file is cut at a torn or damaged line, since the numbers after it would mean other files.
        """
        rows: dict[str, str] = {}
        files: list[str | None] = []  # the path of each that has changed
        sets: list[str | None] = []
        stamp_once = functools.cache(stamp)
        with self._path.open("r+b") as file:
            end = len(file.readline())
            for line in file:
                try:
                    entry = _read_entry(line, len(files), len(sets))
                except (ValueError, TypeError, KeyError, RecursionError):
                    break
                for path, seen in entry["files"]:
                    self._files[path, seen] = len(files)
                    files.append(None if stamp_once(path) == seen else path)
                for numbers in entry["sets"]:
                    self._sets[digest(numbers)] = len(sets)
                    sets.append(next(filter(None, (files[number] for number in numbers)), None))
                if changed := next(filter(None, (sets[number] for number in entry["uses"])), None):
                    self.changed[entry["row"]] = changed
                else:
                    rows[entry["row"]] = entry["origin"]
                end += len(line)
            file.truncate(end)
        return rows


def _read_entry(line: bytes, files: int, sets: int) -> dict[str, Any]:
    """`files` and `sets` count those on earlier lines."""
    entry: dict[str, Any] = {"uses": [], "files": [], "sets": []} | json.loads(line)
    texts = [entry["row"], entry["origin"], *(text for path, seen in entry["files"] for text in (path, seen))]
    numbers = [(number, files + len(entry["files"])) for each in entry["sets"] for number in each]
    numbers += [(number, sets + len(entry["sets"])) for number in entry["uses"]]
    if not line.endswith(b"\n") or not all(type(text) is str for text in texts):
        raise ValueError("torn or damaged")
    if not all(type(number) is int and 0 <= number < count for number, count in numbers):
        raise ValueError("damaged")
    return entry
