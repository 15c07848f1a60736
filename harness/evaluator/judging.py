"""The judging stage: brings a judge and a worker together for each case, again where that is needed."""

import contextlib
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any

from harness.core.records import Case, Problem
from harness.core.result import Finding, Status
from harness.evaluator import ncu
from harness.evaluator.building import without_gpu
from harness.evaluator.conversation import Conversation
from harness.evaluator.job import Job
from harness.evaluator.judge_pool import JudgePool
from harness.evaluator.judge_process import JudgeProcess
from harness.evaluator.lenient import lenient_fields
from harness.evaluator.profiled_job import ProfiledJob
from harness.evaluator.sanitizing import sanitize
from harness.evaluator.scripting import run_script
from harness.evaluator.self_timing import may_time_itself
from harness.evaluator.session import READY_TIMEOUT_S, Session
from harness.evaluator.sharing import Share
from harness.evaluator.worker import Worker
from harness.languages import LANGUAGES
from harness.protocol.judge import (
    Attempt,
    JudgeCase,
    Purpose,
    Verdict,
)

_TOOL_SLOWDOWN = 10
_MAY_BE_DECOY = "may_be_decoy"
_LACKS_OF_MEMORY = ("out_of_memory", "too_large")
_HARMLESS_SHARE = 0.25  # of a row's time: jobs that left sooner than that did not cause its timeout

Fields = dict[str, Any]


class _TryAgain(Exception):
    """With a new worker: a stress is left out, the candidate gets other weights, or other jobs leave."""


class Judge:
    """Judges one job on its share of a device."""

    def __init__(self, session: Session, device: str, pool: JudgePool, share: Share) -> None:
        self._pool = pool
        self._share = share
        self._session = session
        self._device = device
        self._process: JudgeProcess | None = None
        self._goes_alone = self._may_time_itself = False
        self._began = time.monotonic()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            if not self._share.had_company(time.monotonic()):
                self._pool.end_used()
            self._pool.give_back(process)

    def gpu_fault(self) -> str | None:
        """Why the GPU cannot do a small sum, if neither this judge nor a new one can have it done."""
        if self._process and self._process.gpu_fault() is None:
            return None
        self._discard()
        if (fault := self._pool.gpu_fault()) and self._share.had_company(self._began):
            self._go_alone()
            return self._pool.gpu_fault()
        return fault

    def judge(self, job: Job, worker: Worker | None) -> Generator[tuple[Case, Fields], None, None]:
        """Each case's result fields. A worker serves case after case until something goes wrong in it."""
        problem, loaded = job.candidate.problem, False
        self._may_time_itself = may_time_itself(job)  # once, since it reads the job's helpers
        last = next((case for case in reversed(job.cases) if case.name not in job.settled), None)
        try:
            if last and not problem.is_script:
                self._running(problem)
            for case in job.cases:
                if case.name in job.settled:
                    yield case, settled_fields(job, case)
                    continue
                if job.purpose == "audit":
                    yield case, self._audit(job, case)
                    continue
                started, fields = time.monotonic(), None
                while fields is None:
                    worker = worker or self._new_worker(job)
                    with contextlib.suppress(_TryAgain):
                        fields = self._row(job, case, worker, loaded)
                    loaded = fields is not None and _leaves_worker_sound(fields)
                    worker.record_reads()
                    if not loaded or case is last:
                        if loaded:
                            self._pool.end(worker)
                        else:  # what it prints as it dies belongs in its log
                            worker.close()
                        worker, loaded = None, False
                first_judge = self._process
                if fields.pop(_MAY_BE_DECOY, False) and fields["status"] == Status.PASS:
                    fields = self._without_own(job, case, fields)
                fields = self._with_lenient(job, case, self._under_tools(job, case, fields))
                if worker and self._process is not first_judge:  # its clock must meet a clean worker
                    worker.close()
                    worker, loaded = None, False
                yield case, fields | {"judge_s": time.monotonic() - started}
        finally:
            if worker:
                worker.close()

    def _row(self, job: Job, case: Case, worker: Worker, loaded: bool) -> Fields:
        if job.candidate.problem.is_script:
            return run_script(job, case, worker, self._session)
        try:
            if not loaded:
                self._await_ready(worker)
            fields = self._ask(job, case, job.purpose, worker, loaded)
            if not Status(fields["status"]).may_be_timed:
                raise Finding.from_fields(fields)
            if exceeded := worker.check_limits():
                raise exceeded
        except Finding as finding:
            explained = worker.explain(finding)
            if worker.was_killed:
                self._try_again_alone_after(self._began)
            fields = self._failure(job, case, job.blame(explained)).to_fields()
        excuse = without_gpu(job, self._session, Status(fields["status"]), fields.get("message"))
        return excuse.to_fields() if excuse else fields

    def _failure(self, job: Job, case: Case, finding: Finding) -> Finding:
        if finding.reason == "interpreter_limit" and case.name in job.compiled_cases:
            finding.status = Status.BUILT
        elif finding.status in (Status.PROBLEM_ERROR, Status.HARNESS_ERROR):
            self._discard()  # its CUDA context may be spoilt
        elif finding.details.get("phase") == "import":
            job.settle_all(without_gpu(job, self._session, finding.status, finding.message) or finding)
        return finding

    def _audit(self, job: Job, case: Case) -> Fields:
        while True:
            try:
                if fields := self._ask(job, case, "audit", None, loaded=True):
                    raise Finding.from_fields(fields)
                return {"status": Status.PASS}
            except _TryAgain:
                continue
            except Finding as finding:
                self._discard()
                return finding.to_fields()

    def _with_lenient(self, job: Job, case: Case, fields: Fields) -> Fields:
        def judge_again(problem: Problem) -> Fields:
            candidate = replace(job.candidate, problem=problem)
            again = replace(
                job, candidate=candidate, builds=list(job.builds), settled={}, verdicts={}, attempts={}
            )
            return self._in_a_new_worker(again, partial(self._row, again, case, loaded=False))

        return fields | lenient_fields(fields, case, job.candidate.problem, judge_again)

    def _without_own(self, job: Job, case: Case, fields: Fields) -> Fields:
        """In a new worker, which has captured no graph, and whose memory holds no result of those kernels."""

        def judge_in(worker: Worker) -> Fields:
            try:
                self._await_ready(worker)
                return self._once(job, case, "without_own", worker)
            except Finding as finding:
                return finding.to_fields()

        found = self._in_a_new_worker(job, judge_in)
        if (status := Status(found["status"])) is Status.TORCH_ONLY:
            return fields | found
        if status in (Status.PROBLEM_ERROR, Status.HARNESS_ERROR):
            self._discard()
        # A problem's own check may not survive outputs that were never written.
        is_needed = status is Status.PASS or status.failed or found.get("reason") == "bad_check"
        return fields if is_needed else found

    def _in_a_new_worker(self, job: Job, judge_in: Callable[[Worker], Fields]) -> Fields:
        while True:
            with contextlib.closing(self._new_worker(job)) as worker, contextlib.suppress(_TryAgain):
                return judge_in(worker)

    def _new_worker(self, job: Job) -> Worker:
        if self._goes_alone:
            job.log.append(
                "note: other jobs on the GPU may have been in its way, so it is judged again alone"
            )
            self._go_alone()
        self._pool.await_ending()  # a full GPU has no room for another context
        return Worker(self._session, job, self._device)

    def _await_ready(self, worker: Worker) -> None:
        with contextlib.suppress(TimeoutError):
            self._share.await_news(worker.channel, READY_TIMEOUT_S)
        try:
            worker.await_ready(may_loosen=not self._share.had_company(self._began))
        except Finding as finding:
            if finding.reason == "no_worker":
                self._try_again_alone_after(self._began)
            raise

    def _running(self, problem: Problem) -> JudgeProcess:
        if not (self._process and self._process.child.is_running()):
            self._discard()
            self._process = self._pool.borrow(problem)
        return self._process

    def _discard(self) -> None:
        if self._process:
            self._process.close()
        self.close()

    def _try_again_alone_after(self, since: float) -> None:
        """Raises _TryAgain if other jobs have been on the device since then."""
        if self._share.had_company(since):
            self._discard()  # a library in it may have settled for less memory
            self._goes_alone = True
            raise _TryAgain

    def _go_alone(self) -> None:
        self._share.go_alone()
        self._goes_alone, self._began = False, time.monotonic()
        self._pool.keep_only(())
        self._pool.await_ending()

    def _under_tools(self, job: Job, case: Case, fields: Fields) -> Fields:
        """Runs a right candidate again under compute-sanitizer or Nsight Compute, where that is asked for."""
        if not Status(fields["status"]).may_be_timed:
            return fields
        sanitizes = job.candidate.problem.settings.sanitize
        if sanitizes and (
            finding := sanitize(job, case, self._session, partial(self._once, job, case, "check"))
        ):
            return finding.to_fields() | {"phase": "sanitize"}
        # A failure would only repeat itself in the next case.
        if isinstance(job, ProfiledJob) and job.ncu and not job.ncu_failure and job.recorded(case.name):
            ncu.count(job, case, self._session, partial(self._once, job, case, "count"))
        return fields

    def _once(self, job: Job, case: Case, purpose: Purpose, worker: Worker) -> Fields:
        try:
            return self._ask(job, case, purpose, worker, loaded=False)
        except Finding:
            self._discard()
            raise

    def _ask(self, job: Job, case: Case, purpose: Purpose, worker: Worker | None, loaded: bool) -> Fields:
        problem = job.candidate.problem
        settings = problem.settings
        if purpose in ("check", "count"):
            settings = replace(settings, timeout=_TOOL_SLOWDOWN * settings.timeout)
        attempt = job.attempts.get(case.name, Attempt())
        request = JudgeCase(
            purpose=purpose,
            load=None if loaded else job.load_request(self._session, case),
            setup=replace(job.setup(case, self._device), weights_on_host=attempt.on_host),
            settings=settings,
            formulas=problem.formulas,
            interpreted=job.interpreted,
            is_baseline=job.candidate.role == "baseline",
            left_out=self._pool.left_out.get((problem.content_hash, case.name), []),
            attempt=attempt,
            may_time_itself=self._may_time_itself,
        )
        verdict = self._converse(job, request, worker)
        if verdict.log and worker:
            job.log.append(f"[{case.name}] {verdict.log}")
        if verdict.leave_out:
            self._pool.left_out.setdefault((problem.content_hash, case.name), []).append(verdict.leave_out)
            self._discard()
            raise _TryAgain
        if verdict.try_next and purpose != job.purpose:
            return Finding(Status.INCORRECT, "values", "its first call gave wrong values").to_fields()
        if verdict.try_next:
            job.attempts[case.name] = verdict.try_next
            raise _TryAgain
        if verdict.profile or verdict.audit:
            job.verdicts.setdefault(case.name, verdict)
        if verdict.languages and job.backend == "torch":  # such as a library that it built by itself
            job.languages = [each.name for each in LANGUAGES if each.name in verdict.languages]
        extras = {"samples": verdict.samples, _MAY_BE_DECOY: verdict.may_be_decoy}
        return dict(verdict.fields) | {name: value for name, value in extras.items() if value}

    def _converse(self, job: Job, request: JudgeCase, worker: Worker | None) -> Verdict:
        """Raises _TryAgain where other jobs may have caused the outcome."""
        judge, asked = self._running(job.candidate.problem), time.monotonic()
        if not self._share.had_company(asked):
            self._pool.end_used()
        conversation = Conversation(job, judge, worker, self._pool, self._share, asked)
        verdict = conversation.hold(request, partial(self._try_again_alone_after, asked))
        if verdict.was_crowded or verdict.fields.get("reason") in _LACKS_OF_MEMORY:
            is_late = verdict.fields.get("status") == Status.TIMEOUT
            self._try_again_alone_after(asked + is_late * _HARMLESS_SHARE * (time.monotonic() - asked))
        return verdict


def settled_fields(job: Job, case: Case) -> Fields:
    """For a case whose outcome is known without a judge, and so is the same by any set's rules."""
    fields = job.settled[case.name].to_fields()
    return fields | lenient_fields(fields, case, job.candidate.problem, lambda _: fields)


def _leaves_worker_sound(fields: Fields) -> bool:
    """A decoy has been tried on inputs that it need not survive."""
    is_plain_torch = fields["status"] == Status.TORCH_ONLY and not fields.get("own_kernels")
    return fields["status"] == Status.PASS or is_plain_torch
