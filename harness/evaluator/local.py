"""Builds and judges on this machine. A cluster's nodes run these same stages."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from harness.core.records import Case
from harness.core.result import Result, Status
from harness.core.text import printable
from harness.evaluator.building import assign_kernel_folder, prepare
from harness.evaluator.executor import DeviceRunner, Outcome, RunnerAbsent, RunnerLost
from harness.evaluator.footprints import Footprints
from harness.evaluator.job import Job
from harness.evaluator.judge_pool import JudgePool
from harness.evaluator.judging import Judge, settled_fields
from harness.evaluator.runner_pool import AHEAD
from harness.evaluator.session import Session
from harness.evaluator.sharing import Share, SharedDevice, Withdrawn
from harness.evaluator.worker import Worker
from harness.system.gpu_lock import GpuLock
from harness.system.limits import machine_bytes
from harness.system.processes import Child

# How runtime/timer.py takes a time. `compare` warns when these differ, so a new way needs a new name.
_METHODS = {"cuda": "cuda-events {}-l2", "cpu": "host-clock"}
_MOST_GPU_JOBS = 8  # three keep the driver busy, and the rest is for those that compile in their first call
_HOST_BYTES_A_JOB = 6 * 2**30


class LocalRunner:
    """The session's GPU, or the CPU, which is timed only while no compiler runs."""

    def __init__(
        self, session: Session, device: str, capacity: int = 1, footprints: Footprints | None = None
    ) -> None:
        self.name, self.kind, self.needs_quiet = session.device_label(device), device, device == "cpu"
        self.capacity = capacity
        self._session = session
        gpu = self._gpu = session.gpu if device == "cuda" else None
        self.footprints = footprints or Footprints(session, gpu.memory_bytes if gpu else machine_bytes())
        self._lock = GpuLock(gpu.uuid).held if gpu else contextlib.nullcontext
        self._judges = JudgePool(session, device)
        self._device = SharedDevice(self._children)
        self._workers: dict[int, tuple[Job, Worker]] = {}  # that were started ahead
        self._waiting: dict[int, Job] = {}  # for room on the device
        self._judged: dict[int, Job] = {}
        self._fault: str | None = None
        self._is_closed = False
        self._forking = threading.Lock()

    def expect(self, job: Job, only_if_few: bool = False) -> None:
        """Has the job's worker and its problem's judge make their CUDA contexts ahead of its turn."""
        with self._device.unless_quiet() as is_allowed, self._forking:
            is_crowded = len(self._workers) >= AHEAD or bool(self._waiting)
            if self._is_closed or not is_allowed or (only_if_few and is_crowded):
                return
            if self._gpu and id(job) not in self._workers and self._is_to_come(job):
                assign_kernel_folder(job, self._session)
                if not job.candidate.problem.is_script:  # first, since it has more to load while it waits
                    self._judges.expect(job.candidate.problem)
                self._workers[id(job)] = job, Worker(self._session, job, "cuda")

    def release(self, job: Job) -> None:
        if worker := self._take_worker(job):
            worker.close()
        job.drop_inductor_folder()

    def judge(self, job: Job, upcoming: Sequence[Job]) -> Iterator[Outcome]:
        with contextlib.suppress(Withdrawn), self._lock(), self._admitted(job, upcoming) as share:
            judge = Judge(self._session, self.kind, self._judges, share)
            with (
                contextlib.closing(judge),
                contextlib.closing(judge.judge(job, self._take_worker(job))) as rows,
            ):
                for case, fields in rows:
                    if job.abandoned:  # the row says only that its worker was killed
                        return
                    if self._gpu and not Status(fields["status"]).may_be_timed:
                        self._check_health(judge)
                    self._refuse_if_lost()
                    outcome = _outcome(job, case, fields, self._session)
                    with share.waiting():
                        yield outcome
            if not upcoming and len(self._judged) == 1:
                self._judges.await_ending()

    def close(self) -> None:
        with self._forking:
            self._is_closed = True
            expected, self._workers = self._workers, {}
        for _, worker in expected.values():
            worker.close()
        self._judges.close()

    @contextlib.contextmanager
    def _admitted(self, job: Job, upcoming: Sequence[Job]) -> Iterator[Share]:
        self._waiting[id(job)] = job
        try:
            self._expect_next(())
            find_part, problem = partial(self.footprints.part_for, job), job.candidate.problem.content_hash
            with self._device.share(find_part, lambda: not job.abandoned, problem) as share:
                self._refuse_if_lost()
                with self._forking:
                    self._judged[id(job)] = self._waiting.pop(id(job))
                self._expect_next(upcoming)
                with self._forking:
                    coming = [*self._judged.values(), *(each for each, _ in self._workers.values())]
                    self._judges.keep_only(each.candidate.problem for each in coming)
                yield share
        finally:
            with self._forking:
                self._waiting.pop(id(job), None)
                self._judged.pop(id(job), None)
            self.release(job)

    def _expect_next(self, upcoming: Sequence[Job]) -> None:
        """Whatever else has been started, or a job far down the queue would keep the next ones cold."""
        coming = self._waiting.copy() | {id(job): job for job in upcoming}
        for job in islice(filter(self._is_to_come, coming.values()), AHEAD):
            self.expect(job)

    def _is_to_come(self, job: Job) -> bool:
        is_over = id(job) in self._judged or job.abandoned or not job.cases
        return not is_over and job.purpose != "audit"

    def _children(self) -> list[Child]:
        """Only this run's, so the processes with which another run waits for the GPU go on."""
        with self._forking:
            workers = [child for job in self._judged.values() for child in job.workers.copy()]
            workers += [worker.child for _, worker in self._workers.values()]
        return [*workers, *self._judges.children()]

    def _take_worker(self, job: Job) -> Worker | None:
        with self._forking:
            return self._workers.pop(id(job), (None, None))[1]

    def _check_health(self, judge: Judge) -> None:
        """A dying GPU looks like a candidate's fault, so no failure counts until the GPU has answered."""
        if fault := judge.gpu_fault():
            self._fault = f"it failed its health check: {fault}"
            self.close()
            raise RunnerLost(self._fault)

    def _refuse_if_lost(self) -> None:
        if self._fault:
            raise RunnerAbsent(self._fault)


class LocalExecutor:
    patience_s = 0.0

    def __init__(self, session: Session) -> None:
        self.builders = session.jobs
        self._session = session
        self._runners: list[LocalRunner] = []

    def start(self, add: Callable[[DeviceRunner], None]) -> None:
        _ = self._session.builder  # made once, before the threads need it
        session = self._session
        # One for all GPUs, since a job is weighed before it is known which of them takes it.
        footprints = Footprints(session, min((gpu.memory_bytes for gpu in session.gpus), default=0))
        self._runners = [
            LocalRunner(view, "cuda", _gpu_jobs(view), footprints) for view in session.each_gpu()
        ]
        self._runners.append(LocalRunner(session, "cpu"))
        for runner in self._runners:
            add(runner)

    def build(self, job: Job, alone: bool) -> str | list[Outcome]:
        first = self._runners[0]
        if alone and first.kind == "cuda":
            first.expect(job)
        built = build(job, self._session)
        if built != "cuda":
            first.release(job)
            return built
        if first.capacity > 1 and not alone:
            first.footprints.part_for(job)  # now, while it holds nobody up
        if len(self._session.gpus) == 1:  # it may be next there, and the runner has not been told of it
            first.expect(job, only_if_few=True)
        return built

    def interrupt(self, job: Job) -> None:
        """Abandoning it has killed its workers. In a batch, a compiler may serve another job too."""
        if self._session.interactive:
            self._session.builder.interrupt()

    def release(self, job: Job) -> None:
        for runner in self._runners:
            runner.release(job)
        job.settled.clear()  # a finding's traceback leads back to the job, and would keep it and its worker

    def environment(self) -> dict[str, Any]:
        return self._session.environment()

    def close(self) -> None:
        self._session.kill_children()
        for runner in self._runners:
            runner.close()


def build(job: Job, session: Session) -> str | list[Outcome]:
    """The device that is to judge the job, or its rows if the build has settled them all."""
    prepare(job, session)
    if job.needs_judge:
        return job.device
    return [_outcome(job, case, settled_fields(job, case), session) for case in job.cases]


def _gpu_jobs(session: Session) -> int:
    """Versions of one file come one at a time, and share a kernel cache."""
    if session.interactive:
        return 1
    room = min(len(os.sched_getaffinity(0)) // 2, machine_bytes() // _HOST_BYTES_A_JOB) // len(session.gpus)
    return session.settings.gpu_jobs or max(1, min(room, _MOST_GPU_JOBS))


def _outcome(job: Job, case: Case, fields: dict[str, Any], session: Session) -> Outcome:
    samples, settings = fields.pop("samples", None), job.candidate.problem.settings
    method = _METHODS[job.device].format("warm" if settings.warm_l2 else "cold")
    fields["warning"] = "; ".join(filter(None, (job.warning, fields.get("warning")))) or None
    result = Result(
        case=case.name,
        device=session.device_label(job.device),
        device_name=session.device_name(job.device),
        versions=session.versions(job.device, job.languages or ()),
        method=method if fields.get("time_us") else None,
        build_s=job.build_s,
        build_path=job.build_path,
        **job.identity(),
        **fields,
    )
    log, job.log = "\n".join(job.log), []
    return Outcome(
        result, samples, printable(log, len(log)) if log.strip() else "", job.reads, job.problem_reads
    )
