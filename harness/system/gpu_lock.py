"""Makes the runs on one machine take turns on a GPU, so that two never time on it at once."""

import contextlib
import fcntl
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_TURN_S = 1  # in which a run may add jobs, although another run waits


class GpuLock:
    """The threads of one run hold it together."""

    def __init__(self, uuid: str) -> None:
        self._path = Path(tempfile.gettempdir()) / f"kernelgauge-{uuid}.lock"
        self._entering = threading.Lock()
        self._changed = threading.Condition()
        self._holders = self._fd = 0
        self._since = 0.0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._entering:
            with self._changed:
                if self._holders and time.monotonic() > self._since + _TURN_S and self._is_wanted():
                    self._changed.wait_for(lambda: not self._holders)
                self._holders += (has_joined := self._holders > 0)
            if not has_joined:
                self._fd, self._since, self._holders = self._acquire(), time.monotonic(), 1
        try:
            yield
        finally:
            with self._changed:
                self._holders -= 1
                if not self._holders:
                    os.close(self._fd)
                    self._changed.notify_all()

    def _acquire(self) -> int:
        """A waiter sleeps in the kernel and is woken on release. One that polled would starve."""
        fd = _open(self._path)
        if fd is None:  # runs then take turns by the folder
            fd = os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with self._waiters() as waiters:
                if waiters is not None:
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(waiters, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(fd, fcntl.LOCK_EX)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _is_wanted(self) -> bool:
        with self._waiters() as waiters, contextlib.suppress(BlockingIOError):
            if waiters is not None:
                fcntl.flock(waiters, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return False
        return True

    @contextlib.contextmanager
    def _waiters(self) -> Iterator[int | None]:
        """The file that a run locks while it waits."""
        fd = _open(self._path.with_suffix(".waiting"))
        try:
            yield fd
        finally:
            if fd is not None:
                os.close(fd)


def _open(path: Path) -> int | None:
    """None if someone has put a link, a pipe or an unreadable file there."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o644)
        os.fchmod(fd, 0o644)  # whatever the umask, other users lock it through a read-only descriptor
        return fd
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if stat.S_ISREG(os.fstat(fd).st_mode):
            return fd
        os.close(fd)
    return None
