"""Builds and judges on this machine. A cluster's nodes run these same stages."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness.core.records import Case
from harness.core.result import Result, Status
from harness.core.text import printable
from harness.evaluator.building import assign_kernel_folder, prepare
from harness.evaluator.executor import DeviceRunner, Outcome, RunnerLost
from harness.evaluator.job import Job
from harness.evaluator.judging import Judge
from harness.evaluator.runner_pool import AHEAD
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.system.processes import Child

# How runtime/timer.py takes a time. `compare` warns when these differ, so a new way needs a new name.
_METHODS = {"cuda": "cuda-events {}-l2", "cpu": "host-clock"}


class LocalRunner:
    """The session's GPU, or the CPU, which is timed only while no compiler runs."""

    def __init__(self, session: Session, device: str) -> None:
        self.name, self.kind, self.needs_quiet = session.device_label(device), device, device == "cpu"
        self._judge = Judge(session, device, self._set_quiet)
        self._session = session
        self._gpu = session.gpu if device == "cuda" else None
        self._workers: dict[int, tuple[Job, Worker]] = {}
        self._frozen: list[Child] | None = None  # a list while a row is timed
        self._is_closed = False
        self._forking = threading.Lock()

    def expect(self, job: Job, only_if_few: bool = False) -> None:
        """Has the job's worker and its problem's judge make their CUDA contexts ahead of its turn."""
        with self._forking:
            if self._is_closed or (only_if_few and len(self._workers) >= AHEAD):
                return
            is_new = id(job) not in self._workers and job.cases and not job.abandoned
            if self._gpu and is_new and job.purpose != "audit" and self._frozen is None:
                assign_kernel_folder(job, self._session)
                self._workers[id(job)] = job, Worker(self._session, job, "cuda")
                if not job.candidate.problem.is_script:
                    self._judge.pool.expect(job.candidate.problem)

    def release(self, job: Job) -> None:
        if worker := self._take_worker(job):
            worker.close()

    def judge(self, job: Job, upcoming: Sequence[Job]) -> Iterator[Outcome]:
        with self._gpu.lock() if self._gpu else contextlib.nullcontext():
            for each in (job, *upcoming):
                self.expect(each)
            with self._forking:
                coming = [job, *(each for each, _ in self._workers.values())]
                self._judge.pool.keep_only(each.candidate.problem for each in coming)
            with contextlib.closing(self._judge.judge(job, self._take_worker(job))) as rows:
                for case, fields in rows:
                    if job.abandoned:  # the row says only that its worker was killed
                        return
                    if self._gpu and not Status(fields["status"]).may_be_timed:
                        self._check_health()
                    yield _outcome(job, case, fields, self._session)
            if not upcoming:
                self._judge.pool.await_ending()

    def close(self) -> None:
        with self._forking:
            self._is_closed = True
            expected, self._workers = self._workers, {}
        for _, worker in expected.values():
            worker.close()
        self._judge.pool.close()

    def _set_quiet(self, wanted: bool) -> None:
        """A process that loads a kernel takes turns on the GPU, which makes a timed call up to 16% longer.

        Only this run's waiting judges and workers are stopped, and not those of another run.
        """
        with self._forking:
            for child in self._frozen or ():
                child.thaw()
            self._frozen = None
            if wanted:
                self._frozen = [worker.child for _, worker in self._workers.values()]
                self._frozen += self._judge.pool.waiting()
                for child in self._frozen:
                    child.freeze()

    def _take_worker(self, job: Job) -> Worker | None:
        with self._forking:
            return self._workers.pop(id(job), (None, None))[1]

    def _check_health(self) -> None:
        """A dying GPU looks like a candidate's fault, so no failure counts until the GPU has answered."""
        if fault := self._judge.pool.gpu_fault():
            self.close()
            raise RunnerLost(f"it failed its health check: {fault}")


class LocalExecutor:
    patience_s = 0.0

    def __init__(self, session: Session) -> None:
        self.builders = session.jobs
        self._session = session
        self._runners: list[LocalRunner] = []

    def start(self, add: Callable[[DeviceRunner], None]) -> None:
        _ = self._session.builder  # made once, before the threads need it
        self._runners = [LocalRunner(view, "cuda") for view in self._session.each_gpu()]
        self._runners.append(LocalRunner(self._session, "cpu"))
        for runner in self._runners:
            add(runner)

    def build(self, job: Job, alone: bool) -> str | list[Outcome]:
        first = self._runners[0]
        if alone and first.kind == "cuda":
            first.expect(job)
        built = build(job, self._session)
        if built != "cuda":
            first.release(job)
        elif len(self._session.gpus) == 1:  # it may be next there, and the runner has not been told of it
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
    return [_outcome(job, *row, session) for row in Judge(session, job.device).judge(job, None)]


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
