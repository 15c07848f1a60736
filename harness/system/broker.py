"""Answers the system calls that a child's filter hands over: those that are fine only in its own folders.

The child could change a path after it has been checked, so the broker makes such a call itself.
A signal can interrupt a call that waits for the broker, even a fork, which otherwise never fails so.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import stat
import struct
from collections.abc import Callable, Iterator, Sequence

from harness.system import seccomp
from harness.system.readable import is_below

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_LET_THROUGH = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_SA_RESTART, _SA_FLAGS_OFFSET = 0x10000000, 8
_PIDFD_GETFD = 438
_PATH_MAX = 4096
_libc = ctypes.CDLL(None, use_errno=True)


class Broker:
    """`folders` are real paths. A child that `is_isolated` has its own abstract socket names.

    `shm_device` is that of its own /dev/shm, if it has one. `borrow` has the fork server call `take`.
    """

    def __init__(
        self,
        folders: Sequence[str],
        is_isolated: bool,
        shm_device: int | None,
        may_fork: Callable[[], bool],
        borrow: Callable[[int, int | None], int],
    ) -> None:
        self._folders = folders
        self._is_isolated = is_isolated
        self._shm_device = shm_device
        self._may_fork = may_fork
        self._borrow = borrow

    def serve(self, listener: int) -> None:
        """Until the last process under the filter has ended."""
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        try:
            while waiting.poll()[0][1] & select.POLLIN:
                with contextlib.suppress(FileNotFoundError):  # the caller has died, or been interrupted
                    self._take_call(listener)
        finally:
            os.close(listener)

    def _take_call(self, listener: int) -> None:
        notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        cookie, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        error = flags = 0
        try:
            flags = self._answer(seccomp.NAMES[number], thread, arguments)
        except OSError as failure:
            error = failure.errno or errno.EPERM
        except (OverflowError, ValueError, struct.error):
            error = errno.EINVAL
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(cookie, 0, -error, flags))

    def _answer(self, name: str, thread: int, arguments: list[int]) -> int:
        """0 for a call that has been made, or _LET_THROUGH. Raises what the caller is to get."""
        first, second, third, fourth = arguments[:4]
        match name:
            case "chmod":
                self._chmod(thread, _AT_FDCWD, first, second)
            case "fchmod":
                self._chmod(thread, first, 0, second)
            case "fchmodat" | "fchmodat2":
                self._chmod(thread, first, second, third, fourth if name == "fchmodat2" else 0)
            case "utimensat":
                times = self._read(thread, third, 32).ljust(32, b"\0") if third else None
                with self._own_file(thread, first, self._read_path(thread, second), fourth) as path:
                    if not stat.S_ISLNK(os.stat(path).st_mode):
                        _checked(_libc.utimensat(_AT_FDCWD, path.encode(), times, 0))
            case "chown" | "lchown":
                self._ignore_chown(thread, _AT_FDCWD, first)
            case "fchown" | "fchownat":
                self._ignore_chown(thread, first, second if name == "fchownat" else 0)
            case "connect":
                self._connect(thread, first, self._read(thread, second, min(_signed(third), 110)))
            case "rt_sigaction":
                self._restart_after_signal(thread, second)
                return _LET_THROUGH
            case "fork" | "vfork" | "clone":
                _require(self._may_fork())
                return _LET_THROUGH
            case _:
                _require(name in seccomp.BY_PID or first == os.PRIO_PROCESS)
                target = _signed(first if name in seccomp.BY_PID else second)
                _require(not target or os.path.exists(f"/proc/{thread}/task/{target}"))
                return _LET_THROUGH
        return 0

    def _chmod(self, thread: int, folder: int, address: int, mode: int, flags: int = 0) -> None:
        with self._own_file(thread, folder, self._read_path(thread, address), flags) as path:
            kind = os.stat(path).st_mode
            if not stat.S_ISLNK(kind):  # a folder stays open to whoever measures and removes it
                os.chmod(path, mode & 0o777 | (stat.S_IRWXU if stat.S_ISDIR(kind) else 0))

    def _ignore_chown(self, thread: int, folder: int, address: int) -> None:
        """Under root, tar and cp fail if they cannot give a file away. Its own files just stay its own."""
        with self._own_file(thread, folder, self._read_path(thread, address), _AT_SYMLINK_NOFOLLOW):
            pass

    def _connect(self, thread: int, fd: int, address: bytes) -> None:
        copy = self._borrow(thread, _signed(fd))
        with contextlib.ExitStack() as exits:
            exits.callback(os.close, copy)
            family, name = address[:2], address[2:]
            _require(family == struct.pack("H", socket.AF_UNIX))
            if name.startswith(b"\0"):
                _require(self._is_isolated)
            else:
                name = os.fsencode(
                    exits.enter_context(self._own_file(thread, _AT_FDCWD, name.partition(b"\0")[0]))
                )
            _checked(_libc.connect(copy, family + name, len(family + name)))

    @contextlib.contextmanager
    def _own_file(self, thread: int, folder: int, name: bytes, flags: int = 0) -> Iterator[str]:
        """A path that keeps to the file that the caller means. With no `name`, that is `folder` itself."""
        proc, path = f"/proc/{thread}", os.fsdecode(name)
        if path.startswith("/proc/self/"):
            path = proc + path.removeprefix("/proc/self")
        elif path.startswith("/"):
            path = f"{proc}/root{path}"
        else:
            start = f"{proc}/cwd" if _signed(folder) == _AT_FDCWD else f"{proc}/fd/{_signed(folder)}"
            path = f"{start}/{path}" if path else start
        fd = os.open(path, os.O_PATH | (os.O_NOFOLLOW if name and flags & _AT_SYMLINK_NOFOLLOW else 0))
        try:
            held = f"/proc/self/fd/{fd}"
            _require(os.fstat(fd).st_dev == self._shm_device or is_below(os.readlink(held), self._folders))
            yield held
        finally:
            os.close(fd)

    def _restart_after_signal(self, thread: int, action: int) -> None:
        """Else a child's end would fail a fork that waits for the broker, and dash does not try again."""
        if action:
            with contextlib.suppress(OSError), open(self._borrow(thread, None), "r+b", buffering=0) as memory:
                (flags,) = struct.unpack("Q", os.pread(memory.fileno(), 8, action + _SA_FLAGS_OFFSET))
                os.pwrite(memory.fileno(), struct.pack("Q", flags | _SA_RESTART), action + _SA_FLAGS_OFFSET)

    def _read(self, thread: int, address: int, size: int) -> bytes:
        with open(self._borrow(thread, None), "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def _read_path(self, thread: int, address: int) -> bytes:
        return self._read(thread, address, _PATH_MAX).partition(b"\0")[0] if address else b""


def take(thread: int, fd: int | None) -> int:
    """A copy of a thread's descriptor, or with None, a descriptor of its memory.

    Runs in the fork server. Yama lets only an ancestor do this, and under a daemon the supervisor is none.
    """
    if fd is None:
        return os.open(f"/proc/{thread}/mem", os.O_RDWR)
    with open(f"/proc/{thread}/status", "rb") as status:
        process = os.pidfd_open(next(int(line[5:]) for line in status if line.startswith(b"Tgid:")))
    try:
        return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_GETFD, process, fd, 0))))
    finally:
        os.close(process)


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value


def _require(is_allowed: bool) -> None:
    if not is_allowed:
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
