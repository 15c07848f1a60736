"""discover -> build -> judge -> store. Start here to follow a candidate from its file to its rows."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice, takewhile
from typing import Any, Protocol

from harness.core.records import Candidate, Case
from harness.core.result import Result
from harness.core.settings import Settings
from harness.core.text import printable
from harness.engine.building import assign_triton_folder, prepare
from harness.engine.events import Activity, Event, Finished, Planned
from harness.engine.job import Job, Worker, read_job
from harness.engine.judging import Judge
from harness.engine.session import Session
from harness.store.run_folder import RunFolder

_WINDOW = 128  # candidates in flight, which bounds the supervisor's memory
_WORKERS_AHEAD = 3  # a CUDA context takes about as long to make as a small candidate to judge
# How runtime/timer.py takes a time. `compare` warns when these differ, so a new way needs a new name.
_METHODS = {"cuda": "cuda-events {}-l2", "cpu": "host-clock"}


def run(
    candidates: Sequence[Candidate], settings: Settings, folder: RunFolder, on_event: Callable[[Event], None]
) -> None:
    expect_triton = any(job.mentions_triton for job in _unfinished(candidates, folder))
    with Session(settings, expect_triton) as session:
        environment = session.environment()
        folder.write_environment(environment)
        rows = sum(len(candidate.problem.cases) for candidate in candidates)
        left = sum(len(job.cases) for job in _unfinished(candidates, folder))
        on_event(Planned(rows, rows - left, environment))
        with contextlib.closing(Pipeline(session)) as pipeline:
            pipeline.run(_unfinished(candidates, folder), folder, on_event)
        folder.write_environment(session.environment())  # confinement may have had to give way to CUDA
        session.cache.trim()


def _unfinished(candidates: Sequence[Candidate], folder: RunFolder) -> Iterator[Job]:
    for candidate in candidates:
        problem = candidate.problem
        job = read_job(candidate)
        job.cases = [
            case
            for case in job.cases
            if not folder.is_done(
                (problem.name, candidate.name, case.name), job.source_hash, problem.content_hash
            )
        ]
        if job.cases:
            yield job


class Store(Protocol):
    """Where a pipeline's output goes. A log's place is returned, if it has one."""

    def append(self, result: Result) -> None: ...

    def append_samples(self, key: tuple[str, str, str], samples: Mapping[str, Any]) -> None: ...

    def write_log(self, problem: str, solution: str, text: str) -> str | None: ...


class Pipeline:
    """Builds run on all cores. The GPU takes candidates one at a time as their builds finish; the CPU
    takes its own only when no compiler is running, since they would share the cores being timed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pool = ThreadPoolExecutor(session.jobs)
        self._judges = {device: Judge(session, device) for device in ("cpu", "cuda")}
        self._building: list[Future[Job]] = []
        self._waiting: dict[str, deque[Job]] = {"cpu": deque(), "cuda": deque()}
        self._workers: dict[int, Worker] = {}

    def run(self, jobs: Iterator[Job], store: Store, on_event: Callable[[Event], None]) -> None:
        """May be called again, and then finds its judges warm."""
        self._store, self._emit = store, on_event
        _ = self._session.builder  # made once, before the threads need it
        if self._session.gpu:
            self._judges["cuda"].start()
            for job in islice(jobs, 1):  # someone may be waiting for just this one
                self._building.append(self._pool.submit(self._build, job))
                assign_triton_folder(job, self._session)
                self._workers[id(job)] = Worker(self._session, job, "cuda")
        while True:
            in_flight = len(self._building) + sum(map(len, self._waiting.values()))
            self._building += [
                self._pool.submit(self._build, job) for job in islice(jobs, _WINDOW - in_flight)
            ]
            self._collect_builds()
            if self._waiting["cuda"]:
                self._judge_on_gpu()
            elif self._building:
                wait(self._building, return_when=FIRST_COMPLETED)
            elif self._waiting["cpu"]:
                while self._waiting["cpu"]:
                    self._judge(self._waiting["cpu"].popleft())
            elif (following := next(jobs, None)) is not None:
                self._building.append(self._pool.submit(self._build, following))
            else:
                return

    def forget_problems(self) -> None:
        """Between runs. A judge keeps the modules that a reference has imported, so it is replaced."""
        for judge in self._judges.values():
            judge.close()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._session.kill_children()
        self._pool.shutdown()
        for worker in self._workers.values():
            worker.close()
        for judge in self._judges.values():
            judge.close()

    def _build(self, job: Job) -> Job:
        self._emit(Activity(job.candidate, "building"))
        prepare(job, self._session)
        self._emit(Activity(job.candidate, "waiting"))
        return job

    def _collect_builds(self) -> None:
        for future in [future for future in self._building if future.done()]:
            self._building.remove(future)
            job = future.result()
            if job.device != "cuda" and id(job) in self._workers:
                self._workers.pop(id(job)).close()
            if job.needs_judge:
                self._waiting[job.device].append(job)
            else:
                self._judge(job)

    def _judge_on_gpu(self) -> None:
        assert self._session.gpu
        unwanted = self._waiting["cuda"][0].abandoned  # and so not worth a wait for another run
        with contextlib.nullcontext() if unwanted else self._session.gpu.lock():
            for job in islice(self._waiting["cuda"], _WORKERS_AHEAD):
                if id(job) not in self._workers:
                    self._workers[id(job)] = Worker(self._session, job, "cuda")
            self._judge(self._waiting["cuda"].popleft())

    def _judge(self, job: Job) -> None:
        self._emit(Activity(job.candidate, "judging"))
        log = None
        for case, fields in self._rows(job):
            log = self._write_log(job) or log
            samples = fields.pop("samples", None)
            warning = "; ".join(filter(None, (job.warning, fields.get("warning")))) or None
            result = self._result(job, case, fields | {"log": log, "warning": warning})
            if samples:
                self._store.append_samples(result.key, samples)
            self._store.append(result)
            self._emit(Finished(result))
        self._write_log(job)
        job.settled.clear()  # a finding's traceback leads back to the job, and would keep it and its worker
        self._emit(Activity(job.candidate, "done"))

    def _rows(self, job: Job) -> Iterator[tuple[Case, dict[str, Any]]]:
        """What comes after a job is abandoned says only that its worker was killed."""
        worker = self._workers.pop(id(job), None)
        if not job.abandoned:
            yield from takewhile(lambda _: not job.abandoned, self._judges[job.device].judge(job, worker))
        if worker:
            worker.close()

    def _write_log(self, job: Job) -> str | None:
        text, job.log = "\n".join(job.log), []
        if not text.strip():
            return None
        return self._store.write_log(
            job.candidate.problem.name, job.candidate.name, printable(text, len(text))
        )

    def _result(self, job: Job, case: Case, fields: dict[str, Any]) -> Result:
        candidate = job.candidate
        method = _METHODS[job.device].format("warm" if candidate.problem.settings.warm_l2 else "cold")
        return Result(
            problem=candidate.problem.name,
            solution=candidate.name,
            case=case.name,
            backend=job.backend,
            device=self._session.device_label(job.device),
            device_name=self._session.device_name(job.device),
            versions=self._session.versions[job.device],
            method=method if fields.get("time_us") else None,
            build_s=job.build_s,
            build_path=job.build_path,
            protocol=candidate.problem.settings.protocol,
            role=candidate.role,
            file=str(candidate.path),
            source_hash=job.source_hash,
            problem_hash=candidate.problem.content_hash,
            **fields,
        )
