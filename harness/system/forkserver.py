"""The fork server: imports once, then forks a child for each request and cleans up after it.

A request comes with descriptors: the child's control socket, its output, a socket on which it reports once
it is confined, then any for its entry point. The child is killed when its control socket is closed or shut
down, and its exit code comes back on it.
"""

import contextlib
import ctypes
import errno
import gc
import importlib
import os
import pkgutil
import re
import selectors
import signal
import socket
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import NoReturn

from harness.protocol.channel import Channel, ChannelClosed, decode, encode
from harness.protocol.processes import Borrow, Borrowed, Confined, Exited, Forked, Rules, ServerReady, Spawn
from harness.system import broker, confinement, daemon, seccomp
from harness.system.loaded import Loaded

_RULES_FILE = ".rules.json"  # too long for a command line
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)


def serve(control_fd: int, warm_up: str, daemon_address: str, since_ns: int) -> None:
    control, loaded = Channel(control_fd, accept_fds=True), partial(Loaded, since_ns, list(sys.path))
    gc.disable()  # imports leave next to no garbage, and looking for it is a fifth of torch's import
    try:
        facts = pkgutil.resolve_name(warm_up)() if warm_up else None
    except Exception as error:
        control.send(ServerReady(error=f"{type(error).__name__}: {error}"))
        return
    gc.freeze()  # or a child's first collection would touch, and so copy, every page
    gc.enable()
    if daemon_address:
        control = daemon.leave_behind(Path(daemon_address), control, loaded)
    importlib.invalidate_caches()  # a daemon's listings of the folders on the path are old
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    server = _Server(control)
    try:
        with contextlib.suppress(ChannelClosed):
            control.send(ServerReady(facts))
            server.run()
    finally:
        _kill_children(spare=set())
        control.close()  # which a supervisor waits for, if this is no child of its own


class _Server:
    def __init__(self, control: Channel) -> None:
        self._control = control
        self._controls: dict[int, Channel] = {}
        self._wakeup, self._alarm = socket.socketpair()
        self._alarm.setblocking(False)
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._wakeup, selectors.EVENT_READ)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)

    def run(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._control:
                    request = self._control.receive(Spawn | Borrow)
                    if isinstance(request, Spawn):
                        self._fork(request, self._control.take_fds())
                    else:
                        _lend(request, *self._control.take_fds())
                elif key.fileobj is self._wakeup:
                    self._wakeup.recv(4096)
                    self._reap()
                elif key.data in self._controls:
                    self._selector.unregister(key.fileobj)
                    os.kill(key.data, signal.SIGKILL)

    def _fork(self, request: Spawn, fds: list[int]) -> None:
        control_socket, output, report, *passed = fds
        to_child, to_parent = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            to_child.close()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._wakeup.close()
            self._alarm.close()
            for channel in (self._control, Channel(control_socket), *self._controls.values()):
                channel.close()
            _become(request, output, report, passed, to_parent)
        to_parent.close()
        with to_child:
            if request.rules and confinement.NAMESPACES in request.rules.parts:
                confinement.map_users(pid, to_child)
        for fd in (output, report, *passed):
            os.close(fd)
        self._controls[pid] = Channel(control_socket)
        with contextlib.suppress(ChannelClosed):
            self._controls[pid].send(Forked(pid))
        self._selector.register(self._controls[pid], selectors.EVENT_READ, pid)

    def _reap(self) -> None:
        for pid in list(self._controls):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                control_socket = self._controls.pop(pid)
                _kill_children(spare=set(self._controls))
                with contextlib.suppress(KeyError):
                    self._selector.unregister(control_socket)
                with contextlib.suppress(ChannelClosed):
                    control_socket.send(Exited(os.waitstatus_to_exitcode(status)))
                control_socket.close()


def _lend(request: Borrow, reply_fd: int) -> None:
    with contextlib.closing(Channel(reply_fd)) as reply, contextlib.suppress(ChannelClosed):
        try:
            fd = broker.take(request.thread, request.fd)
        except OSError as error:
            reply.send(Borrowed(error.errno or errno.EPERM))
        else:
            with contextlib.ExitStack() as exits:
                exits.callback(os.close, fd)
                reply.send(Borrowed(), [fd])


def _become(request: Spawn, output: int, report: int, passed: list[int], parent: socket.socket) -> NoReturn:
    code = 70
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.setsid()
        os.nice(request.nice)
        os.chdir(request.folder)
        # Orphans stay with this child while it lives, and fall to the server, which kills them, after.
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with parent, contextlib.closing(Channel(report)) as supervisor:
            if request.rules:
                _confine(request, request.rules, parent, supervisor)
        for name, value in request.env.items():
            os.environ[name] = request.folder + value[1:] if value.startswith("~/") else value
        os.environ["TMPDIR"], tempfile.tempdir = request.folder, None
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if request.command:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            if re.search(r"[,$`\"\\]", request.folder):  # nvcc hands its TMPDIR to a shell, and to lists
                os.environ["TMPDIR"] = "."
            for fd in passed:
                os.set_inheritable(fd, True)
            os.execvp(request.command[0], request.command + [str(fd) for fd in passed])
        pkgutil.resolve_name(request.entry)(*passed)
        code = 0
    except ChannelClosed:
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _confine(request: Spawn, rules: Rules, parent: socket.socket, supervisor: Channel) -> None:
    """Comes before any thread does: a namespace demands that, and the rest binds only new threads."""
    is_wrapper = bool(request.command and request.entry)
    os.environ["HOME"] = request.folder
    if is_isolated := confinement.NAMESPACES in rules.parts:
        confinement.enter_namespaces(parent, request.privileged)
    parent.close()
    if not (is_isolated and rules.shm_bytes and confinement.mount_own_shm(rules.shm_bytes)):
        rules.shm_bytes = 0
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool keeps semaphores in /dev/shm
    confinement.drop_privileges(request.privileged)
    if confinement.LANDLOCK in rules.parts:
        if is_wrapper:  # left to the wrapped process, whose /proc/self is not the wrapper's
            Path(_RULES_FILE).write_bytes(encode(rules))
        else:
            confinement.restrict_files(rules)
    filtered = confinement.SECCOMP in rules.parts
    listeners = [seccomp.restrict(allow_system_v=is_wrapper and is_isolated)] if filtered else []
    shm_device = os.stat("/dev/shm").st_dev if rules.shm_bytes else None
    supervisor.send(Confined(os.getpid(), shm_device), listeners)
    for listener in listeners:
        os.close(listener)


def _kill_children(spare: set[int]) -> None:
    while strays := _children() - spare:
        for pid in strays:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)
        for pid in strays:
            os.waitpid(pid, 0)


def _children() -> set[int]:
    me, found = os.getpid(), set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == me:
                found.add(int(name))
    return found


def wrapped() -> None:
    """Stands in for a server and its child, in an interpreter that another program has started."""
    warm_up, entry, fd = sys.argv[1:]
    if os.path.exists(_RULES_FILE):
        rules = decode(Path(_RULES_FILE).read_bytes(), Rules)
        # The tool's own libraries, some of which are loaded only once CUDA starts.
        injected = [os.environ.get("CUDA_INJECTION64_PATH", ""), *os.environ.get("LD_PRELOAD", "").split(":")]
        rules.readable += [os.path.dirname(path) for path in injected if os.path.isabs(path)]
        confinement.restrict_files(rules)
    pkgutil.resolve_name(warm_up)()
    with contextlib.suppress(ChannelClosed):
        pkgutil.resolve_name(entry)(int(fd))


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's processes pass on a blocked SIGINT
    serve(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
    os._exit(0)  # tearing torch down takes half a second and frees nothing that exit does not
