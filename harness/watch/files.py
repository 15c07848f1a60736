"""Notices saves. It polls, which works on network and container mounts too, however an editor saves."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.core.text import MAX_SOURCE_BYTES, decode, parse_python
from harness.discover.helpers import MAX_HELPERS, possible_helpers

_POLL_S = 0.02
_QUIET_S = 0.03  # an editor's writes for one save come closer together than this
_PATIENCE_S = 0.4  # for a file that looks half written

Contents = dict[Path, bytes]
_Marks = dict[Path, tuple[int, ...] | None]


@dataclass(frozen=True)
class Snapshot:
    """The files that are watched. `source` is None while the file is missing or unreadable."""

    source: bytes | None
    helpers: Contents
    problem: Contents


class Files:
    """A solution, a reference, and what lies beside them and belongs to them."""

    def __init__(self, solution: Path, reference: Path) -> None:
        self._solution = solution
        self._problem = [reference, reference.with_name("problem.yaml"), reference.with_name("problem.yml")]
        self._marks: _Marks = {}

    def read(self) -> Snapshot:
        return self._read({})

    def follow(self, on_save: Callable[[Snapshot], None], stop: threading.Event) -> None:
        """Reports the files as they are, then after each write, until `stop` is set."""
        on_save(self._read(self._marks))
        while not stop.wait(_POLL_S):
            if self._is_touched():
                on_save(self._settled(stop))

    def _settled(self, stop: threading.Event) -> Snapshot:
        while True:
            self._marks = {}
            snapshot = self._read(self._marks)
            until = time.monotonic() + (_QUIET_S if self._looks_whole(snapshot) else _PATIENCE_S)
            while not self._is_touched():
                if time.monotonic() >= until:
                    if self.read() == snapshot:  # two writes in one tick of the clock leave one mark
                        return snapshot
                    break
                stop.wait(min(_POLL_S, until - time.monotonic()))
            if stop.wait(_POLL_S / 2):
                return snapshot

    def _looks_whole(self, snapshot: Snapshot) -> bool:
        files = {self._solution: snapshot.source, self._problem[0]: snapshot.problem.get(self._problem[0])}
        return all(data and (path.suffix != ".py" or _parses(data)) for path, data in files.items())

    def _is_touched(self) -> bool:
        return any(_mark(path) != mark for path, mark in self._marks.items())

    def _read(self, marks: _Marks) -> Snapshot:
        helpers = _with_named([self._solution], marks)
        return Snapshot(helpers.pop(self._solution, None), helpers, _with_named(self._problem, marks))


def _with_named(paths: list[Path], marks: _Marks) -> Contents:
    """Files that are named but absent get a mark too, so that making one counts as a save."""
    found: Contents = {}
    folder, pending = paths[0].parent, list(paths)
    for path in pending:  # it grows as helpers name helpers
        marks.setdefault(path, _mark(path))  # before reading, so that no write is missed
        with contextlib.suppress(OSError):
            if len(found) <= MAX_HELPERS and path.is_file():
                with path.open("rb") as file:
                    found[path] = file.read(MAX_SOURCE_BYTES + 1)
                named = possible_helpers(folder, path, decode(found[path]))
                pending += [each for each in named if each not in pending]
    return found


def _mark(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _parses(source: bytes) -> bool:
    with warnings.catch_warnings(action="ignore"):
        return parse_python(source) is not None
