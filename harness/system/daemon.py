"""Keeps a warm fork server for the user's next commands. docs/commands.md says what that promises.

A daemon is a copy of a command's fork server, made before that has served anything. It only waits on a
socket, and forks a new fork server for each command that connects. The socket's name stands for all that a
child inherits, so a command finds a daemon only if its own server would have been the same.
"""

import contextlib
import errno
import hashlib
import os
import re
import signal
import socket
import stat
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.core.settings import NO_DAEMON_VARIABLE
from harness.protocol.channel import BadMessage, Channel, ChannelClosed
from harness.protocol.processes import Hello, ServerReady
from harness.system.loaded import Loaded

IDLE_S = 600
MOST_OF_A_KIND = 4
_TICK_S = 1
_ANSWER_S = 10
_GPU_DEVICES = ("/dev/nvidia", "/dev/dxg")
_SOCKET = re.compile(r"[a-z]+-[0-9a-f]{32}\.socket")
_ALIVE = re.compile(r"^State:\s+[^ZX\s]", re.M)
_RIGHTS = re.compile(r"^(?:Uid|Gid|Groups|Cap\w+|NoNewPrivs|Seccomp\w*):.*", re.M)
_HABITS = re.compile(r"^(?:Umask|SigIgn|THP_enabled|Cpus_allowed|Mems_allowed):.*", re.M)


@dataclass(frozen=True)
class Running:
    """`pid` is 0 for one in another container, or one that takes no calls."""

    kind: str
    pid: int
    memory_bytes: int
    idle_s: float


def is_wanted() -> bool:
    return os.environ.get(NO_DAEMON_VARIABLE, "").lower() in ("", "0", "false")


def folder() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    with contextlib.suppress(OSError):
        if os.path.isabs(runtime) and os.stat(runtime).st_uid == os.geteuid():  # `su` passes on another's
            return Path(runtime, "kernelgauge")
    return Path(tempfile.gettempdir(), f"kernelgauge-daemon-{os.geteuid()}")


def why_none() -> str | None:
    """What keeps this user's commands from having a daemon, whatever their settings."""
    if not is_wanted():
        return f"turned off by --no-daemon or {NO_DAEMON_VARIABLE}"
    try:
        address_for("any", None)
    except OSError as error:
        return f"{folder()} cannot be used: {error.strerror}; set XDG_RUNTIME_DIR to a folder of your own"
    return None


def address_for(kind: str, server: object) -> Path:
    """`server` says how it would be started. Raises OSError if this user can have no daemon."""
    inherited = [
        _rights("self"),
        _HABITS.findall(Path("/proc/thread-self/status").read_text(errors="replace")),
        [_text(f"/proc/self/{name}") for name in ("cgroup", "limits", "oom_score_adj", "personality")],
        (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
        _text("/proc/sys/kernel/random/boot_id"),  # machines may share a temporary folder
    ]
    folder().mkdir(0o700, exist_ok=True)
    with _private(folder()):
        digest = hashlib.sha256(ascii([server, inherited]).encode()).hexdigest()
        return folder() / f"{kind}-{digest[:32]}.socket"


def connect(address: Path) -> tuple[socket.socket, ServerReady] | None:
    """A fork server for this command alone. None if the daemon is absent, dead, out of date or stuck."""
    with contextlib.suppress(OSError, ChannelClosed, BadMessage), contextlib.ExitStack() as exits:
        end = exits.enter_context(socket.socket(socket.AF_UNIX))
        with _private(address.parent) as inside:
            end.settimeout(_ANSWER_S)
            end.connect(str(inside / address.name))
            os.utime(inside / address.name)
        pid, user = _peer(end)
        if user != os.geteuid():
            return None
        proof = os.open(f"/proc/{pid}/fd/0", os.O_PATH)
        try:
            Channel(end).send(Hello(), [proof])
        finally:
            os.close(proof)
        ready = Channel(end).receive(ServerReady, _ANSWER_S)
        exits.pop_all()
        return end, ready
    return None


def running() -> list[Running]:
    return [each for _, each in _sockets() if each]


def stop() -> int:
    """Ends this user's daemons, and says how many there were. Commands that are running go on."""
    found = []
    for path, each in _sockets():
        path.unlink(missing_ok=True)  # which one that cannot be signalled notices by itself
        found += [each.pid] if each else []
    for pid in filter(None, found):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + _ANSWER_S
    while any(_ALIVE.search(_text(f"/proc/{pid}/status")) for pid in found) and time.monotonic() < deadline:
        time.sleep(0.005)
    return len(found)


def leave_behind(address: Path, control: Channel, loaded: Callable[[], Loaded]) -> Channel:
    """For a server that has warmed up. Returns `control` in it, and a command's channel in each copy."""
    if _has_gpu_open():  # the warm-up opens none, but a `sitecustomize` or a preloaded library may
        return control
    read_end, write_end = os.pipe()
    if pid := os.fork():
        os.close(write_end)
        with open(read_end, "rb") as listening:
            listening.read()  # so that `stop` finds the daemon once the command has ended
        os.waitpid(pid, 0)
        return control
    try:
        control.close()
        os.dup2(read_end, 0)  # a pipe has no name, so it is found only through this process
        os.close(read_end)
        os.setsid()
        if os.fork():  # so that it is no child of the server, which kills all of those
            os._exit(0)
        with open(os.devnull, "r+") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
        with _private(address.parent) as inside:
            os.chdir(inside)
        with socket.socket(socket.AF_UNIX) as listener:
            bound = _listen(listener, address.name)
            os.close(write_end)
            end = _fork_for_a_command(listener, address.name, bound, loaded())
        if end and _shows_proof(channel := Channel(end, accept_fds=True)):
            os.dup2(1, 0)  # no child is to have the proof
            return channel
    except BaseException:  # the next command starts a server of its own
        os._exit(1)
    os._exit(0)


def _has_gpu_open() -> bool:
    return any(os.path.realpath(fd).startswith(_GPU_DEVICES) for fd in Path("/proc/self/fd").iterdir())


def _listen(listener: socket.socket, name: str) -> os.stat_result:
    """Takes the name from whoever has it. A daemon that has lost its name ends."""
    listener.bind(draft := f"{os.urandom(16).hex()}.draft")
    listener.listen()
    bound = os.stat(draft)
    os.rename(draft, name)
    with contextlib.suppress(FileNotFoundError):
        alike = [each for each in os.listdir() if _SOCKET.fullmatch(each) and _kind(each) == _kind(name)]
        for unused in sorted(alike, key=os.path.getmtime)[:-MOST_OF_A_KIND]:
            os.unlink(unused)
    return bound


def _fork_for_a_command(
    listener: socket.socket, name: str, bound: os.stat_result, loaded: Loaded
) -> socket.socket | None:
    """Returns a connection in each fork, and None in the daemon when its time has come.

    The daemon reads nothing from a command, so it has nothing of one to hand to the next.
    """
    listener.settimeout(_TICK_S)
    while os.path.samestat(named := os.stat(name), bound):
        try:
            end, _ = listener.accept()
        except TimeoutError:
            if _has_children():
                os.utime(name)
            elif time.time() - named.st_mtime > IDLE_S:
                os.unlink(name)
                return None
            continue
        if _is_like_us(end):
            if not loaded.is_current():
                os.unlink(name)
                return None
            if os.fork() == 0:
                os.setsid()
                return end
        end.close()
        _has_children()
    return None


def _has_children() -> bool:
    """Reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _is_like_us(end: socket.socket) -> bool:
    """Nobody gains a right by asking the daemon, whatever sandbox they are in."""
    pid, user = _peer(end)
    try:
        return user == os.geteuid() and _rights(str(pid)) == _rights("self")
    except OSError:
        return False


def _shows_proof(channel: Channel) -> bool:
    """/proc does not show who is under Landlock, but such a process cannot open an outsider's descriptors."""
    channel.receive(Hello, _ANSWER_S)
    (proof,) = channel.take_fds()
    is_ours = os.path.sameopenfile(proof, 0)
    os.close(proof)
    return is_ours


def _sockets() -> Iterator[tuple[Path, Running | None]]:
    """Each socket's path, which holds until the next is asked for, and its daemon if that lives."""
    with contextlib.suppress(OSError), _private(folder()) as inside:
        for name in filter(_SOCKET.fullmatch, sorted(os.listdir(inside))):
            yield inside / name, _describe(inside / name)


def _describe(path: Path) -> Running | None:
    with socket.socket(socket.AF_UNIX) as end:
        end.setblocking(False)
        try:
            idle_s = max(time.time() - path.stat().st_mtime, 0)
            with contextlib.suppress(BlockingIOError):  # its queue is full
                end.connect(str(path))
        except OSError:
            return None
        pid, _ = _peer(end)
    pages = _text(f"/proc/{pid}/statm").split()
    return Running(_kind(path.name), pid, int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0, idle_s)


def _kind(name: str) -> str:
    return name.partition("-")[0]


@contextlib.contextmanager
def _private(path: Path) -> Iterator[Path]:
    """A name for the folder that nobody can lead elsewhere, and that is short enough for a socket."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise PermissionError(errno.EACCES, "It is not closed to other users")
        yield Path(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


def _peer(end: socket.socket) -> tuple[int, int]:
    pid, user, _ = struct.unpack("iII", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def _rights(pid: str) -> list[str]:
    process = Path("/proc", pid)
    root = os.stat(process / "root")
    return [
        *_RIGHTS.findall((process / "status").read_text(errors="replace")),
        *map(os.readlink, sorted((process / "ns").iterdir())),
        f"{root.st_dev}:{root.st_ino}",
        _text(f"{process}/attr/current"),  # the label of AppArmor or SELinux
    ]


def _text(path: str) -> str:
    """Empty where this kernel has no such file."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
