"""A run's folder: run.json, results.jsonl, results.csv, samples.jsonl, reads.jsonl, report.html, logs/.

results.jsonl is the record. results.csv follows it, and is made again from it on resuming.
The folder may hold the user's files too, and those are never removed or replaced.
"""

import contextlib
import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.errors import MachineError, UsageError
from harness.core.reads import Reads
from harness.core.records import Candidate, digest
from harness.core.result import FORMAT_VERSION, Result, Status, key_fields
from harness.languages import LANGUAGES
from harness.results.csv_file import csv_header, csv_line
from harness.results.files import (
    LOCK,
    appending,
    ends_a_line,
    lock_folder,
    make_folder,
    replace_file,
    writing,
)
from harness.results.ownership import command_of, head_of, is_report
from harness.results.reads_file import HEADER, ReadsFile, origin_of, row_id

Key = tuple[str, str, str]

_RECORD, _JSONL, _CSV = "run.json", "results.jsonl", "results.csv"
REPORT, _SAMPLES, _READS, _LOGS = "report.html", "samples.jsonl", "reads.jsonl", "logs"
SWEEP_FILES = ("sweep.csv", "sweep.png")
RESULT_FILES = (_JSONL, _CSV)
RUN_FILES = (_RECORD, *RESULT_FILES, _SAMPLES, _READS)
_DATED_NAME = re.compile(r"(\d{4}-\d\d-\d\d_\d{6})(?:-(\d+))?")
_START_AGAIN = "Start a new run, without --resume."


class _Row(NamedTuple):
    """All that is kept in memory of a result."""

    line: int
    source_hash: str | None
    problem_hash: str | None
    is_final: bool  # the machine has not kept it from a verdict or a time
    origin: str | None  # only if it was found on resuming, with the files that it read unchanged


class RunFolder:
    """Made by `create` or `resume`, and locked until `close` or `discard`. Thread-safe."""

    def __init__(self, path: Path, is_new: bool = False) -> None:
        self.path = path
        self._name = path.resolve().name
        self._is_new = is_new
        self._reads = ReadsFile(path / _READS, self._append_to_reads)
        self.record: dict[str, Any] = {}
        self._rows: dict[Key, _Row] = {}
        self._lines = 0
        self._mutex = threading.RLock()
        self._lock = lock_folder(path)

    @classmethod
    def create(
        cls,
        path: Path,
        command: Mapping[str, Any],
        settings: Mapping[str, Any],
        outputs: Iterable[str] = (),
        is_new: bool = False,
    ) -> "RunFolder":
        """`outputs` are the other names that the command will write. `is_new` if it has made the folder."""
        is_new = make_folder(path, exist_ok=True) or is_new
        folder = cls(path, is_new)
        try:
            if command_of(path / _RECORD):
                hint = "Name another output folder, or continue the run with --resume on the command line."
                raise UsageError(f"{path} already holds a run.", hint)
            folder._refuse(name for name in (*RUN_FILES, *outputs) if os.path.lexists(path / name))
            folder._refuse_foreign_files()
        except BaseException:
            folder.release()
            raise
        try:
            folder.update(
                format_version=FORMAT_VERSION,
                state="running",
                started=_now(),
                ended=None,
                command=dict(command),
                settings=dict(settings),
                environment=None,
            )
            folder._rewrite()
        except BaseException:
            folder.discard()
            raise
        return folder

    @classmethod
    def resume(cls, path: Path) -> "RunFolder":
        if not (path / _RECORD).is_file():
            raise UsageError(f"{path} holds no run to resume.", _START_AGAIN)
        folder = cls(path)
        try:
            folder.record = _read_record(path / _RECORD)
            if not command_of(path / _RECORD):
                raise UsageError(f"{path / _RECORD} was not written by kernelgauge.", _START_AGAIN)
            written = (*RUN_FILES, *(SWEEP_FILES if folder.record["command"].get("sweep") else ()))
            folder._refuse(name for name in written if (path / name).is_symlink())
            folder._refuse_foreign_files()
            with writing(path / _READS):
                origins = folder._reads.load() if (path / _READS).exists() else {}
            for number, result in folder._stored():
                folder._index(number, result, origins.get(row_id(result)))
            folder._rewrite()
        except BaseException:
            folder.release()
            raise
        return folder

    def __len__(self) -> int:
        return len(self._rows)

    def is_done(self, candidate: Candidate, case: str, source_hash: str | None) -> bool:
        """Whether a stored row still stands: the same files, and no fault of the machine."""
        row = self._rows.get((candidate.problem.name, candidate.name, case))
        if row is None or not row.is_final:
            return False
        now = (source_hash, candidate.problem.content_hash, origin_of(candidate))
        return (row.source_hash, row.problem_hash, row.origin) == now

    def results(self) -> Iterator[Result]:
        """The newest row of each key, read from the disk one at a time."""
        for number, result in self._stored():
            if (row := self._rows.get(result.key)) and row.line == number:
                yield result

    def append(self, result: Result) -> None:
        """Adds a row to both files or to neither. It supersedes an earlier row with its key."""
        with (
            self._mutex,
            appending(self.path / _JSONL, json_line(result)),
            appending(self.path / _CSV, csv_line(result, self._name)),
        ):
            self._index(self._lines + 1, result)

    def append_samples(self, key: Key, samples: Mapping[str, Any]) -> None:
        """A row's single times. The line starts afresh, even after one that a kill has torn."""
        path = self.path / _SAMPLES
        record = {**key_fields(key), **samples}
        line = json.dumps(record | {"format_version": FORMAT_VERSION}, separators=(",", ":")) + "\n"
        with self._mutex, appending(path, line if ends_a_line(path) else "\n" + line):
            pass

    def append_reads(self, candidate: Candidate, result: Result, reads: Reads, problem_reads: Reads) -> None:
        with self._mutex:
            self._reads.add(candidate, result, (reads, problem_reads))

    def forget(self, obsolete: Callable[[Key], bool]) -> None:
        with self._mutex:
            self._rows = {key: row for key, row in self._rows.items() if not obsolete(key)}

    def write_log(self, problem: str, solution: str, text: str) -> str:
        """Appends to a solution's log; returns the log's path relative to the run."""
        name = _log_name(problem, solution)
        with self._mutex, appending(self.path / name, text):
            return name

    def write_environment(self, environment: Mapping[str, Any]) -> None:
        """Refuses to add rows that could not be compared with the stored ones."""
        if self._rows and (recorded := self.record.get("environment")):
            before, now = _measured_on(recorded), _measured_on(environment)
            if changed := next((name for name in before if now.get(name) != before[name]), None):
                then, found = before[changed], now.get(changed)
                message = f"{self.path} was run with {changed} {then}, and this is {found}."
                raise UsageError(message, _START_AGAIN)
        self.update(environment=dict(environment))

    def update(self, **entries: Any) -> None:
        """Changes entries of run.json."""
        with self._mutex:
            record = self.record | entries
            replace_file(self.path / _RECORD, [json.dumps(record, indent=2, default=str) + "\n"])
            self.record = record

    def close(self, state: str) -> None:
        """Drops superseded rows and records how the run ended. `results` still works afterwards."""
        with self._mutex:
            try:
                if self._lines != len(self._rows):
                    self._rewrite()
                self.update(state=state, ended=_now())
            finally:
                self.release()

    def discard(self) -> None:
        """Removes the files of a run that never began, so that its folder can be used again."""
        with contextlib.suppress(OSError):
            for name in RUN_FILES:
                (self.path / name).unlink(missing_ok=True)
        self.release()
        if self._is_new:
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def release(self) -> None:
        """Unlocks the folder and leaves it as it is."""
        if not self._lock.closed:
            with contextlib.suppress(OSError):
                (self.path / LOCK).unlink()
            self._lock.close()

    def _refuse(self, names: Iterable[str]) -> None:
        for name in names:
            hint = "Move it away, or name another folder with -o."
            raise UsageError(f"{self.path} already holds a {name}, which this run would write to.", hint)

    def _refuse_foreign_files(self) -> None:
        """Those that a run.json beside them does not prove to be the run's, since it may have none."""
        report, reads, logs = (self.path / name for name in (REPORT, _READS, _LOGS))
        is_usable = {
            report: is_report(report) and not report.is_symlink(),
            reads: head_of(reads).startswith(HEADER),
            logs: logs.is_dir(),
        }
        self._refuse(path.name for path in is_usable if os.path.lexists(path) and not is_usable[path])

    def _append_to_reads(self, line: str) -> None:
        path = self.path / _READS
        if not path.exists():
            replace_file(path, [HEADER])
        with appending(path, line + "\n"):
            pass

    def _remove(self) -> None:
        """Whatever else has been put into the folder stays, and so the folder does."""
        logs = {self.path / _log_name(row.problem, row.solution) for _, row in self._stored() if row.log}
        for log in logs:
            if log.parent.resolve().is_relative_to(self.path.resolve()):
                log.unlink(missing_ok=True)
        for folder in (*{log.parent for log in logs}, self.path / _LOGS):
            with contextlib.suppress(OSError):
                folder.rmdir()
        if is_report(self.path / REPORT):
            (self.path / REPORT).unlink()
        self.discard()

    def _index(self, number: int, result: Result, origin: str | None = None) -> None:
        is_final = result.status not in (Status.HARNESS_ERROR, Status.SKIPPED) and not result.was_disturbed
        self._rows[result.key] = _Row(number, result.source_hash, result.problem_hash, is_final, origin)
        self._lines = number

    def _stored(self) -> Iterator[tuple[int, Result]]:
        path = self.path / _JSONL
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    result = Result.from_dict(json.loads(line))
                    hash(result.key)
                except (ValueError, TypeError, RecursionError):
                    if line.strip() and line.endswith(b"\n"):  # else blank, or torn by a kill
                        hint = "Delete that line; --resume then evaluates its row again."
                        raise UsageError(f"{path}:{number} is not a result.", hint) from None
                else:
                    yield number, result

    def _rewrite(self) -> None:
        lines = (csv_line(result, self._name) for result in self.results())
        replace_file(self.path / _CSV, itertools.chain([csv_header()], lines))
        replace_file(self.path / _JSONL, map(json_line, self.results()))
        kept = sorted(self._rows.items(), key=lambda item: item[1].line)
        self._rows = {key: row._replace(line=number) for number, (key, row) in enumerate(kept, 1)}
        self._lines = len(kept)


def json_line(result: Result) -> str:
    return json.dumps(result.to_dict()) + "\n"


def log_folder(problem: str) -> str:
    return f"{_LOGS}/{safe_name(problem)}"


def _log_name(problem: str, solution: str) -> str:
    return f"{log_folder(problem)}/{safe_name(solution)}.log"


def new_dated_folder(parent: Path) -> Path:
    """An empty folder named for the time in UTC, never shared with a run that starts in the same second."""
    stamp = datetime.now(UTC).strftime("%Y-%m-%d_%H%M%S")
    # Counting on from the highest keeps names in order after older ones are pruned.
    count = max((count for taken, count, _ in _dated(parent) if taken == stamp), default=0) + 1
    while not make_folder(path := parent / (stamp if count == 1 else f"{stamp}-{count}"), exist_ok=False):
        count += 1
    return path


def dated_runs(parent: Path) -> list[Path]:
    """The runs that `new_dated_folder` named, oldest first."""
    return [path for _, _, path in _dated(parent) if (path / _RECORD).is_file()]


def newest_run(parent: Path) -> Path | None:
    """The run that started last, whatever its name."""
    runs = []
    for path in parent.glob(f"*/{_RECORD}"):
        with contextlib.suppress(UsageError, OSError):
            runs.append((str(_read_record(path).get("started", "")), path.stat().st_mtime_ns, path.parent))
    return max(runs)[-1] if runs else None


def stored_record(folder: Path) -> dict[str, Any]:
    """A folder's run.json, read without the lock. Empty if it has none."""
    return _read_record(folder / _RECORD) if (folder / _RECORD).is_file() else {}


def chosen_problems(record: Mapping[str, Any]) -> list[str]:
    """From a run.json."""
    match record:
        case {"command": {"tree": {"chosen": list(names)}}}:
            return [name for name in names if isinstance(name, str)]
    return []


def planned_cases(record: Mapping[str, Any]) -> dict[str, list[str]]:
    """From a run.json: each problem's cases, unless it has only the default one."""
    match record:
        case {"command": {"planned": dict(cases)}}:
            return {name: list(map(str, each)) for name, each in cases.items() if isinstance(each, list)}
    return {}


def prune(parent: Path, keep: int) -> None:
    """Removes all but the newest `keep` dated runs of `check`, sparing any that is being written."""
    checks = [path for path in dated_runs(parent) if command_of(path / _RECORD) == "check"]
    for path in (path for path in checks[:-keep] if not path.is_symlink()):
        with contextlib.suppress(UsageError, MachineError, OSError):
            folder = RunFolder(path, is_new=True)
            try:
                folder._remove()
            finally:
                folder.release()


def _dated(parent: Path) -> list[tuple[str, int, Path]]:
    matches = ((_DATED_NAME.fullmatch(path.name), path) for path in parent.glob("*"))
    return sorted((match[1], int(match[2] or 1), path) for match, path in matches if match)


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {error}.", _START_AGAIN) from None
    if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
        raise UsageError(f"{path} is not in format version {FORMAT_VERSION}.", _START_AGAIN)
    return record


def _measured_on(environment: Mapping[str, Any]) -> dict[str, Any]:
    """A language that was not installed has no measured rows, so it may be added."""
    gpu = environment.get("gpu")
    versions = {each.name: environment[each.name] for each in LANGUAGES if environment.get(each.name)}
    device = gpu["name"] if gpu else environment.get("cpu")
    return {"device": device, "torch": environment.get("torch"), **versions}


def safe_name(name: str) -> str:
    """One short path component. A name that had to change gets a digest, so no two names share one."""
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip(".-")[:80]
    return safe if safe and safe == name else f"{safe}~{digest(name)[:8]}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
