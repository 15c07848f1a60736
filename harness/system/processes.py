"""Starts children through a fork server, and collects their output and exit."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from harness.core.errors import MachineError
from harness.core.result import Finding
from harness.protocol.channel import Channel, ChannelClosed
from harness.protocol.processes import Borrow, Borrowed, Confined, Exited, Forked, ServerReady, Spawn
from harness.system import daemon
from harness.system.broker import Broker
from harness.system.child_log import ChildLog
from harness.system.confinement import NAMESPACES, Sandbox
from harness.system.limits import Monitor, Usage
from harness.system.paths import PACKAGE
from harness.system.readable import Readable
from harness.system.seals import remove

_START_TIMEOUT_S = 600
_DEATH_TIMEOUT_S = 120
_FREEZE_TIMEOUT_S = 5
_SERVER_GONE = "The fork server is gone.", "Try again; a run goes on with --resume."

M = TypeVar("M", Forked, Exited)

# Loads this very package by its location. Putting its parent on the path would let the other
# folders of a checkout shadow modules, and the user's own `harness/` must not shadow ours.
_BOOT = """
import importlib.util, pkgutil, sys
spec = importlib.util.spec_from_file_location("harness", sys.argv.pop(1))
sys.modules["harness"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["harness"])
pkgutil.resolve_name(sys.argv.pop(1))()
"""


def python_command(entry: str) -> list[str]:
    """A command line that calls `module:function` of this package in a new interpreter."""
    return [sys.executable, "-P", "-u", "-c", _BOOT, str(PACKAGE / "__init__.py"), entry]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def state_of(task: int | str) -> bytes:
    """The state letter of a process or a thread, which is named by its folder in /proc."""
    return Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2].split()[0]


@dataclass(frozen=True)
class Wrapper:
    """A program that takes a command line and runs it, and what it needs in the environment."""

    command: Sequence[str]
    env: Mapping[str, str]
    privileged: bool = False  # under root, it keeps the right to read the GPU's counters


class Child:
    """A running child. Leaving its `with` block ends it and every process it started."""

    def __init__(self, control_socket: socket.socket, output_fd: int, folder: Path) -> None:
        self.folder = folder
        self.temporary: list[Path] = []  # folders that go when it is stopped
        self.exceeded: Finding | None = None  # set if it was killed for passing a limit
        self._control_socket = control_socket
        self._measure: Callable[[], None] = lambda: None
        self._has_ended = threading.Event()
        self._pid = 0
        self._code: int | None = None
        self._log = ChildLog(output_fd)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait(self, timeout: float | None) -> int:
        """The exit code, negative for a signal. Raises TimeoutError while the child still runs."""
        if self._code is None:
            self._await_fork(timeout)
            self._code = self._receive(Exited, timeout).code
            self._has_ended.set()
            self._log.await_end()
        return self._code

    def is_running(self) -> bool:
        try:
            self.wait(0)
        except TimeoutError:
            return True
        return False

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        """Also to all that it has started. Just after its fork it has no group yet."""
        if self._pid and not self._has_ended.is_set():
            for send in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError):
                    send(self._pid, number)

    def kill(self) -> None:
        """Asks for the child's death without waiting for it. Safe from any thread."""
        with contextlib.suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        if self._control_socket.fileno() < 0:
            return
        self.kill()
        with contextlib.suppress(MachineError, TimeoutError):
            self.wait(_DEATH_TIMEOUT_S)
        self._control_socket.close()
        self._has_ended.set()
        for folder in self.temporary:
            remove(folder)

    def check_limits(self) -> Finding | None:
        """Measures it now, so that a verdict does not depend on when it was last looked at."""
        if not self._has_ended.is_set():
            self._measure()
        return self.exceeded

    def supervise(
        self,
        report: socket.socket,
        sandbox: Sandbox,
        monitor: Monitor,
        borrow: Callable[[int, int | None], int],
    ) -> None:
        """Holds it to its limits and answers its filter's calls, until it has ended."""
        with contextlib.closing(Channel(report, accept_fds=True)) as channel:
            try:
                confined, listeners = channel.receive(Confined), channel.take_fds()
            except ChannelClosed:
                return
        folders = [os.path.realpath(self.folder), *sandbox.writable]
        shm_device = confined.shm_device
        usage = Usage(confined.pid, sandbox.limits, folders, self._end_for, has_forked=not listeners)
        monitor.add(usage)
        self._measure = partial(monitor.check, usage)
        try:
            for listener in listeners:
                may_fork = partial(monitor.may_fork, usage)
                Broker(folders, NAMESPACES in sandbox.parts, shm_device, may_fork, borrow).serve(listener)
            self._has_ended.wait()
        finally:
            monitor.remove(usage)
            self._measure = lambda: None

    def _await_fork(self, timeout: float | None) -> None:
        self._pid = self._pid or self._receive(Forked, timeout).pid

    def _receive(self, kind: type[M], timeout: float | None) -> M:
        try:
            return Channel(self._control_socket).receive(kind, timeout)
        except ChannelClosed:
            raise MachineError(*_SERVER_GONE) from None

    def _end_for(self, finding: Finding) -> None:
        self.exceeded = self.exceeded or finding
        self.kill()

    def output(self) -> str:
        """What the child printed: its start and its end, if it was too long."""
        return self._log.text()


def freeze(children: Sequence[Child]) -> None:
    """Returns once they have stopped, which each does only between two calls into a driver."""
    for child in children:
        with contextlib.suppress(OSError, ValueError, MachineError):  # another thread has ended it
            child._await_fork(_START_TIMEOUT_S)
            if child.is_running():
                child._signal(signal.SIGSTOP)
    deadline = time.monotonic() + _FREEZE_TIMEOUT_S
    for child in children:
        with contextlib.suppress(OSError):  # it has ended
            while state_of(child._pid) not in b"TtZX" and time.monotonic() < deadline:
                time.sleep(0.001)


class ForkServer:
    """A process that has run `warm_up` once, and from which children are forked. Thread-safe.

    Ray kills the children of a process that it ends. A `shielded` server is a grandchild, so it lives to
    clean up after its own. With `daemon_for`, which names its children, it comes from a daemon or leaves one.
    """

    def __init__(
        self,
        scratch: Path,
        env: Mapping[str, str],
        warm_up: str = "",
        shielded: bool = False,
        monitor: Monitor | None = None,
        daemon_for: str | None = None,
    ) -> None:
        self.command_sandbox: Sandbox | None = None  # what `execute` applies
        self._monitor = monitor or Monitor()
        self._scratch = scratch
        self._warm_up = warm_up
        self._lock = threading.Lock()
        self._facts: ServerReady | None = None
        self._errors = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (closed with the server)
        self._process: subprocess.Popen[bytes] | None = None
        command, address = python_command("harness.system.forkserver:main"), None
        if daemon_for:
            with contextlib.suppress(OSError):  # `doctor` says why there can be none
                address = daemon.address_for(daemon_for, [command, warm_up, sorted(env.items())])
        if served := address and daemon.connect(address):
            self._socket, self._facts = served
        else:
            self._socket, theirs = socket.socketpair()
            shield = ["/bin/sh", "-c", 'unset PWD; "$@"; exit', "sh"] if shielded else []
            arguments = [str(theirs.fileno()), warm_up, str(address or ""), str(time.time_ns())]
            with theirs:
                self._process = subprocess.Popen(
                    [*shield, *command, *arguments],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._errors,
                    stderr=self._errors,
                    cwd=scratch,
                    env=env,
                    start_new_session=True,  # Ctrl-C is the supervisor's to handle
                )
        self._control = Channel(self._socket)

    def facts(self) -> Any:
        """What the warm-up returned; waits for it."""
        with self._lock:
            if self._facts is None:
                try:
                    self._facts = self._control.receive(ServerReady, _START_TIMEOUT_S)
                except (ChannelClosed, OSError):
                    self._errors.seek(0)
                    self._facts = ServerReady(error=self._errors.read().decode(errors="replace")[-2000:])
        if self._facts.error is not None:
            hint = f"Check that `{sys.executable} -c 'import torch'` works."
            raise MachineError(f"The fork server did not start: {self._facts.error}", hint)
        return self._facts.facts

    def is_gone(self, wait_s: float) -> bool:
        """After its facts a server says nothing, so any news is of its end."""
        self.facts()
        return self._socket.fileno() < 0 or self._control.has_news(wait_s)

    def call(
        self,
        entry: str,
        env: Mapping[str, str],
        nice: int = 0,
        sandbox: Sandbox | None = None,
        wrapper: Wrapper | None = None,
    ) -> tuple[Child, socket.socket]:
        """Forks a child that runs `module:function` on one end of a socket; returns the other end.

        In `env`, `~/` stands for the child's own folder.
        """
        request = Spawn(entry, env=dict(env), nice=nice)
        if wrapper:
            wrapped = [*python_command("harness.system.forkserver:wrapped"), self._warm_up, entry]
            request.command, request.privileged = [*wrapper.command, *wrapped], wrapper.privileged
            request.env |= wrapper.env
        self.facts()
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        ours, theirs = socket.socketpair()
        with theirs:
            child = self._spawn(request, folder, sandbox, [theirs.fileno()])
        child.temporary.append(folder)
        return child, ours

    def execute(
        self, command: Sequence[str], folder: Path, nice: int = 0, readable: Readable | None = None
    ) -> Child:
        sandbox = self.command_sandbox
        if sandbox and readable:
            sandbox = replace(sandbox, readable=readable)
        self.facts()
        return self._spawn(Spawn(command=list(command), nice=nice), folder, sandbox, [])

    def _spawn(self, request: Spawn, folder: Path, sandbox: Sandbox | None, fds: list[int]) -> Child:
        request.folder = str(folder)
        request.rules = sandbox.rules(os.path.realpath(folder)) if sandbox else None
        control_socket, their_control = socket.socketpair()
        report, their_report = socket.socketpair()
        read_end, write_end = os.pipe()
        child = Child(control_socket, read_end, folder)
        if sandbox:
            threading.Thread(
                target=child.supervise, args=(report, sandbox, self._monitor, self._borrow), daemon=True
            ).start()
        else:
            report.close()
        try:
            with self._lock:
                self._control.send(request, [their_control.fileno(), write_end, their_report.fileno(), *fds])
        except (ChannelClosed, OSError):
            control_socket.close()
            raise MachineError(*_SERVER_GONE) from None
        finally:
            their_control.close()
            their_report.close()
            os.close(write_end)
        return child

    def _borrow(self, thread: int, fd: int | None) -> int:
        ours, theirs = socket.socketpair()
        with contextlib.closing(Channel(ours, accept_fds=True)) as reply:
            try:
                with theirs, self._lock:
                    self._control.send(Borrow(thread, fd), [theirs.fileno()])
                if number := reply.receive(Borrowed).errno:
                    raise OSError(number, os.strerror(number))
            except ChannelClosed:
                raise OSError(errno.EPERM, _SERVER_GONE[0]) from None
            if not (fds := reply.take_fds()):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            return fds[0]

    def close(self) -> None:
        """Ends the server and all its children."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR if self._process else socket.SHUT_WR)
        if self._process:
            if self._facts is None and self._process.poll() is None:  # still importing, so with no children
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        elif self._socket.fileno() >= 0:
            self._control.has_news(_DEATH_TIMEOUT_S)  # it hangs up once its children have ended
        with self._lock:
            self._socket.close()
            self._errors.close()
