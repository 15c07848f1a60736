"""The judging stage: brings a judge and a worker together, and holds both to their deadlines."""

import contextlib
import signal
import time
from collections.abc import Callable, Generator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from harness.core.kernelbench import PROTOCOL
from harness.core.reads import merge
from harness.core.records import Case, digest
from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.evaluator import ncu
from harness.evaluator.building import without_gpu
from harness.evaluator.hangs import Hangs
from harness.evaluator.job import Job
from harness.evaluator.judge_pool import JudgePool
from harness.evaluator.judge_process import JudgeProcess
from harness.evaluator.lenient import lenient_fields
from harness.evaluator.profiled_job import ProfiledJob
from harness.evaluator.sanitizing import sanitize
from harness.evaluator.scripting import run_script
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.languages import LANGUAGES
from harness.protocol.builds import BuildReply
from harness.protocol.channel import BadMessage, ChannelClosed
from harness.protocol.judge import (
    Answer,
    Attempt,
    AwaitExits,
    FromJudge,
    IsStranger,
    JudgeCase,
    Pause,
    Purpose,
    Question,
    Quiet,
    Turn,
    Verdict,
)
from harness.protocol.worker import NeedsBuild
from harness.system.gpu_state import is_stranger
from harness.system.processes import describe_exit

_GRACE_S = 30
_TOOL_SLOWDOWN = 10
_MAY_BE_DECOY = "may_be_decoy"
_LONGER = "--timeout allows more"

Fields = dict[str, Any]


class _TryAgain(Exception):
    """With a new worker: a stress is to be left out, or the candidate is to get other weights."""


class Judge:
    """Judges on one device, a job at a time."""

    def __init__(
        self, session: Session, device: str, set_quiet: Callable[[bool], None] = lambda _: None
    ) -> None:
        self.pool = JudgePool(session, device)
        self._set_quiet = set_quiet
        self._session = session
        self._device = device
        self._left_out: dict[tuple[str, str], list[str]] = {}  # stresses, by problem and case
        self._hangs = Hangs()

    def judge(self, job: Job, worker: Worker | None) -> Generator[tuple[Case, Fields], None, None]:
        """Each case's result fields. A worker serves case after case until something goes wrong in it."""
        problem, loaded = job.candidate.problem, False
        last = next((case for case in reversed(job.cases) if case.name not in job.settled), None)
        try:
            if last and not problem.is_script:
                self.pool.take_up(problem)
            for case in job.cases:
                if case.name in job.settled:
                    yield case, self._with_lenient(job, case, job.settled[case.name].to_fields())
                    continue
                if job.purpose == "audit":
                    yield case, self._audit(job, case)
                    continue
                started, fields = time.monotonic(), None
                while fields is None:
                    if worker is None:
                        self.pool.await_ending()  # a full GPU has no room for another context
                        worker = Worker(self._session, job, self._device)
                    with contextlib.suppress(_TryAgain):
                        fields = self._row(job, case, worker, loaded)
                    loaded = fields is not None and _leaves_worker_sound(fields)
                    worker.record_reads()
                    if not loaded or case is last:
                        if loaded:
                            self.pool.end(worker)
                        else:  # what it prints as it dies belongs in its log
                            worker.close()
                        worker, loaded = None, False
                first_judge = self.pool.current
                if fields.pop(_MAY_BE_DECOY, False) and fields["status"] == Status.PASS:
                    fields = self._without_own(job, case, fields)
                fields = self._with_lenient(job, case, self._under_tools(job, case, fields))
                if worker and self.pool.current is not first_judge:  # its clock must meet a clean worker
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
                worker.await_ready()
            fields = self._ask(job, case, job.purpose, worker, loaded)
            if not Status(fields["status"]).may_be_timed:
                raise Finding.from_fields(fields)
            if exceeded := worker.check_limits():
                raise exceeded
        except Finding as finding:
            fields = self._failure(job, case, job.blame(worker.explain(finding))).to_fields()
        excuse = without_gpu(job, self._session, Status(fields["status"]), fields.get("message"))
        return excuse.to_fields() if excuse else fields

    def _failure(self, job: Job, case: Case, finding: Finding) -> Finding:
        if finding.reason == "interpreter_limit" and case.name in job.compiled_cases:
            finding.status = Status.BUILT
        elif finding.status in (Status.PROBLEM_ERROR, Status.HARNESS_ERROR):
            self.pool.discard()  # its CUDA context may be spoilt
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
                self.pool.discard()
                return finding.to_fields()

    def _with_lenient(self, job: Job, case: Case, fields: Fields) -> Fields:
        problem = job.candidate.problem

        def judge_again(settings: Settings) -> Fields:
            candidate = replace(job.candidate, problem=replace(problem, settings=settings))
            again = replace(
                job, candidate=candidate, builds=list(job.builds), settled={}, verdicts={}, attempts={}
            )
            return self._in_a_new_worker(again, partial(self._row, again, case, loaded=False))

        if not (problem.lenient or problem.settings.protocol == PROTOCOL):
            return fields
        return fields | lenient_fields(fields, case, problem, judge_again)

    def _without_own(self, job: Job, case: Case, fields: Fields) -> Fields:
        """In a new worker, which has captured no graph, and whose memory holds no result of those kernels."""

        def judge_in(worker: Worker) -> Fields:
            try:
                worker.await_ready()
                return self._once(job, case, "without_own", worker)
            except Finding as finding:
                return finding.to_fields()

        self.pool.await_ending()
        found = self._in_a_new_worker(job, judge_in)
        if (status := Status(found["status"])) is Status.TORCH_ONLY:
            return fields | found
        if status in (Status.PROBLEM_ERROR, Status.HARNESS_ERROR):
            self.pool.discard()
        # A problem's own check may not survive outputs that were never written.
        is_needed = status is Status.PASS or status.failed or found.get("reason") == "bad_check"
        return fields if is_needed else found

    def _in_a_new_worker(self, job: Job, judge_in: Callable[[Worker], Fields]) -> Fields:
        while True:
            worker = Worker(self._session, job, self._device)
            with contextlib.closing(worker), contextlib.suppress(_TryAgain):
                return judge_in(worker)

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
            self.pool.discard()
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
            left_out=self._left_out.get((problem.content_hash, case.name), []),
            attempt=attempt,
        )
        verdict = self._converse(job, request, self.pool.running(problem), worker)
        if verdict.log and worker:
            job.log.append(f"[{case.name}] {verdict.log}")
        if verdict.leave_out:
            self._left_out.setdefault((problem.content_hash, case.name), []).append(verdict.leave_out)
            self.pool.discard()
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

    def _converse(
        self, job: Job, request: JudgeCase, process: JudgeProcess, worker: Worker | None
    ) -> Verdict:
        """Serves the judge until it has a verdict. Raises Finding if it dies or stalls."""
        patience_s, turn = request.settings.timeout + _GRACE_S, "reference"
        silent = f"gave no answer within {patience_s:g} s"
        key = digest(job.candidate.problem.content_hash, asdict(request.setup), asdict(request.settings))
        if self._hangs.is_expected(key):
            raise _blame_reference(job, f"{silent} for the candidates before; {_LONGER}")
        try:
            process.reads.begin()
            process.channel.send(request, [worker.channel.fileno()] if worker else [], patience_s)
            while not isinstance(message := process.channel.receive(FromJudge, patience_s), Verdict):
                if not isinstance(message, Turn):
                    process.channel.send(self._serve(message, worker), timeout=patience_s)
                elif (turn := message.whose) == "reference":
                    process.reads.begin()
                else:
                    process.reads.pause()
            if message.fields.get("status") == Status.PROBLEM_ERROR:
                message.fields["message"] = process.reads.explain(message.fields["message"])
            self._hangs.forget(key)
            self.pool.await_ending()
            return message
        except TimeoutError:
            what = f"{silent}; {_LONGER}"
            if turn == "reference":
                self._hangs.record(key)
        except ChannelClosed:
            what = _how_it_ended(process)
        except BadMessage as error:
            what = f"sent {error}"
        finally:
            self._set_quiet(False)
            job.problem_reads = merge(job.problem_reads, process.collect_reads())
        job.log.append(process.child.output())
        if turn == "reference":
            raise _blame_reference(job, what)
        raise Finding(Status.HARNESS_ERROR, "no_judge", f"the judge {what}")

    def _serve(self, message: Question, worker: Worker | None) -> Answer | BuildReply:
        """Does for a judge what confinement keeps it from."""
        match message:
            case IsStranger():
                return Answer(is_stranger(message.pid))
            case AwaitExits():
                self.pool.await_ending()
            case Quiet():
                self.pool.await_ending()
                self._set_quiet(message.wanted)
            case Pause() if worker:
                worker.pause(message.paused)
            case NeedsBuild() if worker:
                return worker.build(message.request)
            case _:
                raise BadMessage("a request about a worker that it does not have")
        return Answer(True)


def _leaves_worker_sound(fields: Fields) -> bool:
    """A decoy has been tried on inputs that it need not survive."""
    is_plain_torch = fields["status"] == Status.TORCH_ONLY and not fields.get("own_kernels")
    return fields["status"] == Status.PASS or is_plain_torch


def _how_it_ended(process: JudgeProcess) -> str:
    try:
        code = process.child.wait(5)
    except TimeoutError:
        return "closed its connection"
    if process.child.exceeded:
        return f"passed a limit: {process.child.exceeded.message}"
    if code == -signal.SIGKILL:
        return f"{describe_exit(code)}; the machine's memory is probably too small"
    return describe_exit(code)


def _blame_reference(job: Job, what: str) -> Finding:
    message = f"{job.candidate.problem.reference}: the process that runs it {what}"
    return Finding(Status.PROBLEM_ERROR, "reference_failed", message, phase="reference")
