"""Accepted jobs and their results, in SQLite. A job ends once: only one that has not ended can be changed."""

import contextlib
import json
import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError
from harness.core.records import digest
from harness.core.result import Result, Status
from harness.core.task import Task

FORMAT_VERSION = 1
# A running job is in the pipeline, where it may still wait for its build or its judge.
STATES = ("queued", "running", "done", "cancelled")
# A strike is a failure of the service or its pipeline while the job was in flight, which may be another's
# doing. So before its last strike a job is run with no other.
ALONE_FROM, MOST_STRIKES = 2, 3

_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, key TEXT UNIQUE, digest TEXT NOT NULL,
    cases TEXT NOT NULL, state TEXT NOT NULL, strikes INTEGER NOT NULL DEFAULT 0,
    accepted REAL NOT NULL, ended REAL, results TEXT, log TEXT
);
CREATE TABLE tasks (number INTEGER PRIMARY KEY, task TEXT NOT NULL);
CREATE INDEX by_state ON jobs (state, number);
CREATE INDEX by_end ON jobs (ended);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_IDS_A_QUERY = 500
_MOVE_IT = "Move it away, or name another --state."

Record = dict[str, Any]


class QueueFull(Exception):
    pass


class KeyTaken(UsageError):
    pass


@dataclass(frozen=True)
class Submission:
    task: Task
    key: str | None
    cases: Sequence[str]


@dataclass(frozen=True)
class Claim:
    id: str
    task: Task
    alone: bool


@dataclass(frozen=True)
class Ending:
    id: str
    statuses: Sequence[str]
    seconds: float


def _has_our_tables(db: sqlite3.Connection) -> bool:
    """Many programs number their format 1."""

    def columns(of: sqlite3.Connection) -> list[tuple[Any, ...]]:
        return [tuple(row) for name in ("jobs", "tasks") for row in of.execute(f"PRAGMA table_info({name})")]

    with contextlib.closing(sqlite3.connect(":memory:")) as model:
        model.executescript(_SCHEMA)
        return columns(db) == columns(model)


class Database:
    """Thread-safe. What a method has changed is on the disk when it returns.

    Each job takes three such writes, which limits the jobs that one service passes in a second.
    """

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        try:
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))  # SQLite would let others read a new one
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}.", _MOVE_IT) from None
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        try:
            self._prepare(path)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, path: Path) -> None:
        try:
            # An exclusive WAL needs no shared memory, which network file systems lack.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            is_new = not version and not self._db.execute("SELECT 1 FROM sqlite_master").fetchone()
            if version != FORMAT_VERSION and not is_new:
                message = f"{path} has format {version}, and this kernelgauge reads format {FORMAT_VERSION}."
                raise UsageError(message, "Use the kernelgauge that wrote it, or name another --state.")
            if not is_new and not _has_our_tables(self._db):
                raise UsageError(f"{path} is another program's database.", _MOVE_IT)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            if is_new:
                self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            is_in_use = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            hint = "Close the program that has it open, or name another --state." if is_in_use else _MOVE_IT
            raise UsageError(f"{path}: {error}.", hint) from None

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def add(self, submissions: Sequence[Submission], most_open: int) -> tuple[list[str], int]:
        """All or none. Returns their ids, and how many are new: a known key gives the job that has it."""
        texts = [json.dumps(vars(each.task), sort_keys=True) for each in submissions]
        ids, new = [], 0
        with self._transaction() as db:
            room = most_open - sum(self._counts().values())
            for each, text in zip(submissions, texts, strict=True):
                if known := db.execute("SELECT id, digest FROM jobs WHERE key = ?", [each.key]).fetchone():
                    if known["digest"] != digest(text):
                        message = f"key {each.key!r} belongs to a job with other contents."
                        raise KeyTaken(message, "Give each job a key of its own.")
                    ids.append(known["id"])
                    continue
                if (new := new + 1) > room:
                    raise QueueFull
                ids.append(uuid.uuid4().hex)
                number = db.execute(
                    "INSERT INTO jobs (id, key, digest, cases, accepted, state) VALUES (?,?,?,?,?,'queued')",
                    [ids[-1], each.key, digest(text), json.dumps(each.cases), time.time()],
                ).lastrowid
                db.execute("INSERT INTO tasks VALUES (?, ?)", [number, text])
        return ids, new

    def claim(self, count: int, idle: bool) -> list[Claim]:
        """Marks the oldest queued jobs as running. One that must run alone waits until all is `idle`."""
        with self._transaction() as db:
            query = "SELECT number, id, strikes FROM jobs WHERE state = 'queued' ORDER BY number LIMIT ?"
            claims: list[Claim] = []
            for row in db.execute(query, [count]).fetchall():
                alone = row["strikes"] >= ALONE_FROM
                if alone and (claims or not idle):
                    break
                db.execute("UPDATE jobs SET state = 'running' WHERE number = ?", [row["number"]])
                text = db.execute("SELECT task FROM tasks WHERE number = ?", [row["number"]]).fetchone()[0]
                claims.append(Claim(row["id"], Task(**json.loads(text)), alone))
                if alone:
                    break
            return claims

    def finish(self, job_id: str, results: Sequence[Result], log: str) -> list[Ending]:
        with self._transaction():
            return [self._end(row, "done", results, log) for row in self._open(job_id)]

    def fail(self, job_id: str, reason: str, message: str) -> list[Ending]:
        with self._transaction():
            return [self._unjudged(row, "done", reason, message) for row in self._open(job_id)]

    def cancel(self, job_id: str) -> list[Ending]:
        with self._transaction():
            rows = self._open(job_id)
            return [self._unjudged(row, "cancelled", "cancelled", "the job was cancelled") for row in rows]

    def requeue(self, job_id: str | None = None, strike: str | None = None) -> list[Ending]:
        """Puts one running job back, or all. With the cause of a `strike`, returns those that are out."""
        with self._transaction() as db:
            endings = []
            query = "SELECT * FROM jobs WHERE state = 'running' AND id = coalesce(?, id)"
            for row in db.execute(query, [job_id]).fetchall():
                strikes = row["strikes"] + bool(strike)
                change = "UPDATE jobs SET state = 'queued', strikes = ? WHERE number = ?"
                db.execute(change, [strikes, row["number"]])
                if strikes >= MOST_STRIKES:
                    message = f"given up after {strikes} tries; in the last, with no other job, {strike}"
                    endings.append(self._unjudged(row, "done", "given_up", message))
            return endings

    def read(self, ids: Sequence[str]) -> dict[str, Record]:
        """Those that are known, as the routes give them."""
        rows = []
        with self._lock:
            for start in range(0, len(ids), _IDS_A_QUERY):
                some = ids[start : start + _IDS_A_QUERY]
                query = f"SELECT id, state, results FROM jobs WHERE id IN ({','.join('?' * len(some))})"
                rows += self._db.execute(query, some).fetchall()
        return {row["id"]: dict(row) | {"results": json.loads(row["results"] or "null")} for row in rows}

    def log(self, job_id: str) -> str | None:
        with self._lock:
            row = self._db.execute("SELECT log FROM jobs WHERE id = ?", [job_id]).fetchone()
        return row and (row["log"] or "")

    def counts(self) -> dict[str, int]:
        """Of the jobs that have not ended, by state."""
        with self._lock:
            return self._counts()

    def expire(self, ended_before: float) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM jobs WHERE ended < ?", [ended_before])

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db

    def _counts(self) -> dict[str, int]:
        query = "SELECT count(*) FROM jobs WHERE state = ?"
        return {state: self._db.execute(query, [state]).fetchone()[0] for state in STATES[:2]}

    def _open(self, job_id: str) -> list[sqlite3.Row]:
        return self._db.execute("SELECT * FROM jobs WHERE id = ? AND ended IS NULL", [job_id]).fetchall()

    def _unjudged(self, row: sqlite3.Row, state: str, reason: str, message: str) -> Ending:
        status = Status.SKIPPED if state == "cancelled" else Status.HARNESS_ERROR
        results = [
            Result("reference", "candidate", case, "unknown", "none", status, reason, message)
            for case in json.loads(row["cases"])
        ]
        return self._end(row, state, results, "")

    def _end(self, row: sqlite3.Row, state: str, results: Sequence[Result], log: str) -> Ending:
        now, rows = time.time(), [result.to_dict() | {"scored": result.scored} for result in results]
        self._db.execute(
            "UPDATE jobs SET state = ?, ended = ?, results = ?, log = ? WHERE number = ?",
            [state, now, json.dumps(rows), log.encode(errors="replace").decode(), row["number"]],
        )
        self._db.execute("DELETE FROM tasks WHERE number = ?", [row["number"]])
        return Ending(row["id"], [result.status.value for result in results], now - row["accepted"])
