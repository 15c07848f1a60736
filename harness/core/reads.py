"""The record of which files a result came from. The build cache, --resume, `watch` and Ray all go by it."""

import functools
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Mapping

from harness.core.records import digest

# An absolute path, and its stamp: what was there when it was read.
Reads = dict[str, str]

ABSENT = "absent"
UNSETTLED = "unsettled"  # it changed while it was in use, so no later state matches
LOG_NAME = ".kernelgauge-reads"  # in a child's own folder: the paths that it opens, each ended by a zero byte
RAN_A_PROGRAM = "program"  # among them
_MAX_HASHED_BYTES = 64 * 2**20
_TICK_NS = 2 * 10**9  # of the coarsest file system's clock


def stamp(path: str, largest: float = _MAX_HASHED_BYTES) -> str:
    """A hash of a file's bytes or of a folder's names. A file past `largest` goes by its size and time."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return digest(sorted(name for name in os.listdir(path) if not name.startswith((".", "__"))))
        if not stat.S_ISREG(status.st_mode):
            return "special"
        if status.st_size > largest:
            return f"{status.st_size}:{status.st_mtime_ns}"
        # Two writes within one tick leave the same times, so a fresh file's hash is not remembered.
        is_fresh = time.time_ns() - status.st_ctime_ns < _TICK_NS
        hash_file = _hash_file.__wrapped__ if is_fresh else _hash_file
        return hash_file(path, status.st_ino, status.st_size, status.st_ctime_ns)
    except (OSError, ValueError):
        return ABSENT


def record(paths: Iterable[str], since_ns: int) -> Reads:
    """Stamps files that a process has read. `since_ns` is `time.time_ns()` from before it could."""
    reads = {}
    for path in paths:
        found = stamp(path)  # before looking at its time, so that no write falls between the two
        reads[path] = UNSETTLED if found != ABSENT and _changed_ns(path) > since_ns else found
    return reads


def merge(*records: Mapping[str, str]) -> Reads:
    """A file that two of them saw differently is unsettled."""
    merged: Reads = {}
    for reads in records:
        for path, seen in reads.items():
            merged[path] = seen if merged.get(path, seen) == seen else UNSETTLED
    return merged


def is_current(reads: Mapping[str, str]) -> bool:
    return all(stamp(path) == seen for path, seen in reads.items())


def _changed_ns(path: str) -> float:
    """Unlike the time of modification, this one cannot be set back. A link may have been turned, too."""
    try:
        return max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns)
    except OSError:
        return float("inf")


@functools.lru_cache(maxsize=2**16)
def _hash_file(path: str, *identity: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
