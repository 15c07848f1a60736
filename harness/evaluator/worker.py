"""A worker's process, as the supervisor sees it."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness.core.errors import MachineError
from harness.core.reads import merge
from harness.core.records import digest
from harness.core.result import Finding, Status
from harness.evaluator.confining import user_of
from harness.evaluator.job import Job
from harness.evaluator.read_log import ReadLog
from harness.evaluator.session import READY_TIMEOUT_S, Session
from harness.protocol.builds import BuildReply, BuildRequest
from harness.protocol.channel import BadMessage, Channel, ChannelClosed
from harness.protocol.link import WorkerLink
from harness.protocol.worker import Ready
from harness.system.processes import Wrapper, describe_exit
from harness.system.readable import Readable
from harness.system.seals import remove


class Worker:
    """A job's throw-away process. It runs no candidate code until it is asked to load."""

    def __init__(self, session: Session, job: Job, device: str, wrapper: Wrapper | None = None) -> None:
        self._session = session
        self._job = job
        self._device = device
        self._wrapper = wrapper
        self.was_killed = False  # by someone else, as when the machine's memory runs out
        self.pid = 0  # known once it is ready
        self._start()

    def _start(self) -> None:
        session, job = self._session, self._job
        self._readable = session.permissions.of_candidate(job.candidate, job.others, job.root)
        if self._device != "meta" and not job.inductor_folder:
            job.inductor_folder = Path(tempfile.mkdtemp(dir=session.scratch))
        started = session.start_worker(
            self._device,
            self._readable,
            job.kernel_folder,
            self._wrapper,
            inductor_folder=job.inductor_folder,
        )
        self.child, self._socket, self._inbox = started
        self._reads = ReadLog(self.child, self._readable, session)
        self.channel = Channel(self._socket)
        self._closed = False
        self._job.workers.append(self.child)

    def await_ready(self, may_loosen: bool = True) -> None:
        """May replace the process, and so `channel`, if confinement kept CUDA from starting."""
        ready = self._is_ready()
        if self._job.abandoned:
            raise Finding(Status.SKIPPED, "abandoned", "its verdict is no longer wanted")
        if ready:
            self._reads.begin()
            return
        if may_loosen and self._device == "cuda" and self._session.fit_confinement(self._wrapper):
            self._job.log += [f"note: {note}" for note in self._session.confiner.notes()]
            self._start()
            if self._is_ready():
                self._reads.begin()
                return
        last_words = self.child.output().strip()[-500:]
        raise Finding(Status.HARNESS_ERROR, "no_worker", f"a worker did not start: {last_words}")

    def _is_ready(self) -> bool:
        if not self.pid:
            try:
                self.pid = self.channel.receive(Ready, READY_TIMEOUT_S).pid
                self._session.confiner.settle(user_of(self._device, self._wrapper))
            except (ChannelClosed, BadMessage, TimeoutError):
                self.close()
        return bool(self.pid)

    def build(self, request: BuildRequest) -> BuildReply:
        """Answers its call of load_inline. The compilers read what it may, and what it has written."""
        own_folder = Readable(own=(os.path.realpath(self.child.folder),))
        try:
            reply = self._job.build(self._session.builder, request, self._readable | own_folder)
        except RecursionError:  # realpath's, for a thousand links in a row
            message = "a path in its build has too many levels of links"
            raise Finding(Status.COMPILE_ERROR, "bad_build_request", message) from None
        library, runtime = (path and self.deliver(path) for path in (reply.library, reply.runtime))
        return BuildReply(library, runtime, reply.error)

    def deliver(self, library: str) -> str:
        """Copies a file of the cache to where the worker can read it."""
        copy = self._inbox / digest(library) / os.path.basename(library)
        try:
            if not copy.exists():
                copy.parent.mkdir(exist_ok=True)
                shutil.copy(library, copy)
        except OSError as error:
            message = f"a built library cannot be handed to the worker: {error}"
            raise Finding(Status.HARNESS_ERROR, "cache", message) from None
        return str(copy)

    def link(self) -> WorkerLink:
        """For talking to it with no judge between."""
        return WorkerLink(self.channel, self.build, self._job.candidate.problem.settings.build_timeout)

    def pause(self, paused: bool) -> None:
        with contextlib.suppress(ProcessLookupError):  # the next request finds that out
            os.killpg(self.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def check_limits(self) -> Finding | None:
        return self.child.check_limits()

    def record_reads(self) -> None:
        """Its builds list their own headers, so those count here only if it compiles by other means."""
        job = self._job
        reads = self._reads.collect(with_headers=job.backend == "torch")
        if job.narrows_reads:
            reads = self._reads.narrowed(reads, job.candidate.path, job.source)
        for given in (job.candidate.path, job.candidate.problem.reference):  # a row has hashes of these
            reads.pop(str(given), None)
        job.reads = merge(job.reads, reads)

    def finish(self, timeout: float) -> None:
        """Lets the process end by itself, so that a wrapper can have its last word."""
        with contextlib.suppress(OSError, MachineError):
            self._socket.shutdown(socket.SHUT_RDWR)  # the judge may still hold a copy
            self.child.wait(timeout)

    def explain(self, finding: Finding) -> Finding:
        """Adds what the supervisor knows: a limit that it passed, a refused read, or how it died."""
        if exceeded := self.check_limits():
            phase = finding.details.get("phase")
            return Finding(exceeded.status, exceeded.reason, exceeded.message, phase=phase)
        self.record_reads()
        if finding.status is not Status.PROBLEM_ERROR:
            finding.message = self._reads.explain(finding.message)
        if finding.reason == "died":
            try:
                code = self.child.wait(5)
            except TimeoutError:
                finding.message = "the worker closed its connection"
            except MachineError as error:
                return Finding(Status.HARNESS_ERROR, "no_worker", error.message)
            else:
                self.was_killed = code == -signal.SIGKILL and not self._job.abandoned
                finding.reason = "signal" if code < 0 else "exit"
                finding.message = f"the worker {describe_exit(code)}"
        return finding

    def kill(self) -> None:
        """For one that has given its last reply. The job gets all that it needs, and `close` can wait."""
        self._leave_job(self.child.kill)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                self._leave_job(self.child.stop)
            finally:
                self.child.stop()
                self.channel.close()
            self._keep_kernel_cache()

    def _leave_job(self, end: Callable[[], None]) -> None:
        if self.child in self._job.workers:
            self._job.workers.remove(self.child)
            try:
                self.record_reads()
            finally:
                end()
            if output := self.child.output():
                self._job.log.append(output)

    def _keep_kernel_cache(self) -> None:
        if not self.pid:
            return
        if self.child.exceeded and self.child.exceeded.reason == "disk_limit":
            for folder in filter(None, (self._job.kernel_folder, self._job.inductor_folder)):
                remove(folder)
                folder.mkdir(exist_ok=True)
        if self._job.kernel_folder:
            self._session.cache.seal(self._job.kernel_folder)
