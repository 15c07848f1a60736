"""One candidate on its way through the pipeline."""

import contextlib
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.build.builder import Build, Builder
from harness.build.request import read_request
from harness.core.errors import MachineError, UsageError
from harness.core.records import Candidate, Case
from harness.core.result import Finding, Status
from harness.core.wire import BadMessage, Channel, ChannelClosed, Message
from harness.discover.backend import guess_backend, name_backend
from harness.discover.helpers import read_solution
from harness.engine.confining import user_of
from harness.engine.session import READY_TIMEOUT_S, Session
from harness.system.processes import Child, Wrapper, describe_exit


@dataclass
class Job:
    """`settled` holds the cases, by name, whose outcome is known without the judge."""

    candidate: Candidate
    cases: list[Case]
    source: str = ""
    source_hash: str | None = None
    mentions_triton: bool = False
    may_tune: bool = False
    warning: str | None = None
    triton_folder: Path | None = None
    uses_triton: bool | None = None
    device: str = "cpu"
    interpreted: bool = False
    builds: list[Build] = field(default_factory=list)
    compiled: list[tuple[str, str]] = field(default_factory=list)  # names and texts, for the sanitizer
    triton_s: float | None = None
    triton_cached: bool = False
    compiled_cases: set[str] = field(default_factory=set)  # those whose Triton kernels all compiled ahead
    settled: dict[str, Finding] = field(default_factory=dict)
    log: list[str] = field(default_factory=list)
    abandoned: bool = False
    workers: list[Child] = field(default_factory=list)

    @property
    def needs_judge(self) -> bool:
        return any(case.name not in self.settled for case in self.cases)

    @property
    def backend(self) -> str:
        kinds = [build.kind for build in self.builds] + ["triton"] * bool(self.uses_triton)
        return name_backend(kinds) if kinds or self.uses_triton is not None else guess_backend(self.source)

    @property
    def build_path(self) -> str | None:
        """The slowest path that anything in the file took."""
        paths = {build.path for build in self.builds}
        if self.triton_s is not None and not self.builds:
            paths.add("cached" if self.triton_cached else "stock")
        return next((path for path in ("stock", "fast", "cached") if path in paths), None)

    @property
    def build_s(self) -> float | None:
        return sum(build.seconds for build in self.builds) + (self.triton_s or 0) if self.build_path else None

    def identity(self) -> dict[str, Any]:
        """The fields that all its rows share, wherever they were made."""
        candidate = self.candidate
        return {
            "problem": candidate.problem.name,
            "solution": candidate.name,
            "backend": self.backend,
            "protocol": candidate.problem.settings.protocol,
            "role": candidate.role,
            "file": str(candidate.path),
            "source_hash": self.source_hash,
            "problem_hash": candidate.problem.content_hash,
        }

    def needs_absent_gpu(self, session: Session) -> bool:
        return not session.gpu and any(build.kind == "cuda" for build in self.builds)

    def abandon(self) -> None:
        """Kills its workers, and it gives no more rows. Safe from any thread."""
        self.abandoned = True
        for worker in list(self.workers):
            worker.kill()

    def settle_all(self, finding: Finding) -> None:
        self.settled = {case.name: finding for case in self.cases} | self.settled

    def build(self, builder: Builder, request: Message) -> Message:
        """Answers a worker that calls load_inline."""
        if self.candidate.problem.settings.sanitize:
            request = self._with_line_info(request)
        build = builder.build(request, self.source)
        self.builds.append(build)
        if build.log and build.log not in self.log:
            self.log.append(build.log)
        return build.reply

    def _with_line_info(self, request: Message) -> Message:
        """It leaves the machine code as it is, so one build serves the judge and the sanitizer."""
        try:
            wanted = read_request(request)
        except Finding:
            return request  # the builder refuses it
        files = [(source.name, source.text) for source in wanted.sources if source.is_cuda]
        self.compiled += [file for file in files if file not in self.compiled]
        return request | {"cuda_cflags": [*(request.get("cuda_cflags") or []), "-lineinfo"]}

    def blame(self, finding: Finding) -> Finding:
        """A candidate is not at fault where the machine could not build it."""
        faults = [build.fault for build in self.builds if build.fault]
        return faults[0] if faults and finding.status is not Status.PROBLEM_ERROR else finding

    def load_request(self, session: Session) -> Message:
        return {
            "path": str(self.candidate.path),
            "source": self.source,
            "interpreted": self.interpreted,
            "mentions_triton": self.mentions_triton,
            "capability": session.capability,
        }

    def setup(self, case: Case, device: str) -> Message:
        problem = self.candidate.problem
        return {
            "reference": str(problem.reference),
            "variables": case.variables,
            "dtype": case.dtype,
            "device": device,
            "seed": problem.settings.seed,
            "mode": problem.settings.mode,
            "draws": problem.settings.draws,
            "backward": problem.settings.backward,
        }


def read_job(candidate: Candidate) -> Job:
    """A file that cannot be read gives a job that is settled already."""
    job = Job(candidate, list(candidate.problem.cases))
    try:
        solution = read_solution(candidate.path, candidate.offset, candidate.draft, candidate.function)
    except Finding as finding:
        job.settle_all(finding.with_traceback(None))
    except UsageError as error:
        job.settle_all(Finding(Status.COMPILE_ERROR, "unreadable", error.message, phase="import"))
    else:
        job.source, job.source_hash = solution.source, solution.source_hash
        job.mentions_triton, job.may_tune = solution.mentions_triton, solution.may_tune
        job.warning = solution.warning
    return job


class Worker:
    """A job's throw-away process. It runs no candidate code until it is asked to load."""

    def __init__(self, session: Session, job: Job, device: str, wrapper: Wrapper | None = None) -> None:
        self._session = session
        self._job = job
        self._device = device
        self._wrapper = wrapper
        self.pid = 0  # known once it is ready
        self._start()

    def _start(self) -> None:
        self._child, self._socket = self._session.start_worker(
            self._device, self._job.triton_folder, self._wrapper
        )
        self.channel = Channel(self._socket)
        self._closed = False
        self._job.workers.append(self._child)

    def await_ready(self) -> None:
        """May replace the process, and so `channel`, if confinement kept CUDA from starting."""
        ready = self._is_ready()
        if self._job.abandoned:
            raise Finding(Status.SKIPPED, "abandoned", "its verdict is no longer wanted")
        if ready:
            return
        if self._device == "cuda" and self._session.fit_confinement(self._wrapper):
            self._job.log += [f"note: {note}" for note in self._session.confiner.notes()]
            self._start()
            if self._is_ready():
                return
        last_words = self._child.output().strip()[-500:]
        raise Finding(Status.HARNESS_ERROR, "no_worker", f"a worker did not start: {last_words}")

    def _is_ready(self) -> bool:
        if not self.pid:
            try:
                self.pid = self.channel.receive(READY_TIMEOUT_S)["ready"]
                self._session.confiner.settle(user_of(self._device, self._wrapper))
            except (ChannelClosed, BadMessage, TimeoutError):
                self.close()
        return bool(self.pid)

    def finish(self, timeout: float) -> None:
        """Lets the process end by itself, so that a wrapper can have its last word."""
        with contextlib.suppress(OSError, MachineError):
            self._socket.shutdown(socket.SHUT_RDWR)  # the judge may still hold a copy
            self._child.wait(timeout)

    def explain(self, finding: Finding) -> Finding:
        """Adds how the process ended to a finding that it died."""
        if finding.reason == "died":
            try:
                code = self._child.wait(5)
            except TimeoutError:
                finding.message = "the worker closed its connection"
            except MachineError as error:
                return Finding(Status.HARNESS_ERROR, "no_worker", error.message)
            else:
                finding.reason = "signal" if code < 0 else "exit"
                finding.message = f"the worker {describe_exit(code)}"
        return finding

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._job.workers.remove(self._child)
            self._child.stop()
            self.channel.close()
            if output := self._child.output():
                self._job.log.append(output)
