"""Notices saves. It polls, which works on network and container mounts too, however an editor saves."""

import os
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.core.reads import Reads, stamp
from harness.core.text import MAX_SOURCE_BYTES, parse_python
from harness.formats.problem_file import settings_files

_POLL_S = 0.02
_QUIET_S = 0.03  # an editor's writes for one save come closer together than this
_PATIENCE_S = 0.4  # for a file that looks half written

_Mark = tuple[int, ...] | None


@dataclass(frozen=True)
class Snapshot:
    """The files that are watched. `source` is None while the file is missing or unreadable.

    Which files those are changes from save to save, so two snapshots are compared on those that both have.
    """

    source: bytes | None
    helpers: Reads
    problem: Reads

    def agrees_with(self, other: "Snapshot") -> bool:
        return (
            self.source == other.source and _agree(self.helpers, other.helpers) and self.same_problem(other)
        )

    def same_problem(self, other: "Snapshot") -> bool:
        return _agree(self.problem, other.problem)


class Files:
    """A solution, its problem, and the files that they read when they were last judged. Thread-safe."""

    def __init__(self, solution: Path, reference: Path) -> None:
        self._solution = solution
        self._reference = reference
        problem = list(map(str, (reference, *settings_files(reference))))
        self._own = [str(solution), *problem]
        self._lock = threading.Lock()
        self._marks: dict[str, _Mark] = {}
        self._last = Snapshot(None, {}, dict.fromkeys(problem, ""))  # as last reported

    def read(self) -> Snapshot:
        last = self._last
        helpers, problem = ({path: stamp(path) for path in each} for each in (last.helpers, last.problem))
        return Snapshot(_contents(self._solution), helpers, problem)

    def confirm(self, snapshot: Snapshot) -> Snapshot | None:
        """The files as they are now, unless there has been a later save, which will be reported."""
        with self._lock:
            if not (now := self.read()).agrees_with(snapshot):
                return None
            self._last = now
            return now

    def track(self, helpers: Reads, problem: Reads) -> None:
        """Follows these from now on. A new one that is not as its stamp says counts as a save."""
        with self._lock:
            last = self._last
            problem = problem | {path: last.problem[path] for path in self._own[1:]}
            self._last = Snapshot(
                last.source,
                {path: last.helpers.get(path, seen) for path, seen in helpers.items()},
                {path: last.problem.get(path, seen) for path, seen in problem.items()},
            )
            self._marks = {path: self._marks[path] for path in self._own if path in self._marks}

    def follow(self, on_save: Callable[[Snapshot], None], stop: threading.Event) -> None:
        """Reports the files as they are, then after each save, until `stop` is set.

        Any write to the solution or the problem is a save. One to another file must have changed it.
        """
        while not stop.is_set():
            with self._lock:
                if self._is_touched():
                    before = self._marks
                    snapshot = self._settled(stop)
                    is_saved = any(before.get(path, ()) != self._marks[path] for path in self._own)
                    if is_saved or not snapshot.agrees_with(self._last):
                        self._last = snapshot
                        on_save(snapshot)
            stop.wait(_POLL_S)

    def _settled(self, stop: threading.Event) -> Snapshot:
        while True:
            self._marks = {path: _mark(path) for path in self._paths()}  # first, so that no write is missed
            snapshot = self.read()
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
        files = {self._solution: snapshot.source, self._reference: _contents(self._reference)}
        return all(data and (path.suffix != ".py" or _parses(data)) for path, data in files.items())

    def _paths(self) -> list[str]:
        return [str(self._solution), *self._last.helpers, *self._last.problem]

    def _is_touched(self) -> bool:
        return any(_mark(path) != self._marks.get(path, ()) for path in self._paths())


def _agree(one: Reads, other: Reads) -> bool:
    return all(other.get(path, seen) == seen for path, seen in one.items())


def _contents(path: Path) -> bytes | None:
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return file.read(MAX_SOURCE_BYTES + 1)
    except OSError:
        return None


def _mark(path: str) -> _Mark:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _parses(source: bytes) -> bool:
    with warnings.catch_warnings(action="ignore"):
        return parse_python(source) is not None
