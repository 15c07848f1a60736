"""The judging stage: brings a judge and a worker together, and holds both to their deadlines."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Generator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from harness.core.kernelbench import PROTOCOL
from harness.core.records import Case, digest
from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.core.text import printable
from harness.core.wire import Channel, ChannelClosed, Message
from harness.engine import ncu
from harness.engine.hangs import Hangs
from harness.engine.job import Job, Worker
from harness.engine.lenient import lenient_fields
from harness.engine.profiled_job import ProfiledJob
from harness.engine.sanitizing import sanitize
from harness.engine.scripting import run_script
from harness.engine.session import Session
from harness.system.processes import Child, describe_exit

_GRACE_S = 30
_HEALTH_S = 30
_TOOL_SLOWDOWN = 10
_LONGER = "--timeout allows more"


class Judge:
    """One device's judge process, replaced whenever it fails."""

    def __init__(self, session: Session, device: str) -> None:
        self._session = session
        self._device = device
        # Stresses on which a case's reference ends the judge's CUDA context.
        self._left_out: dict[tuple[str, str], list[str]] = {}
        self._hangs = Hangs()
        self._process: tuple[Child, Channel] | None = None
        self._changing = threading.Lock()

    def start(self) -> tuple[Child, Channel]:
        with self._changing:
            if self._process is None:
                child, end = self._session.start("harness.judge.main:serve", self._device)
                self._process = child, Channel(end)
            return self._process

    def close(self) -> None:
        with self._changing:
            process, self._process = self._process, None
        if process:
            process[0].stop()
            process[1].close()

    def gpu_fault(self) -> str | None:
        """Why the GPU cannot do a small sum, if neither this judge nor a new one can have it done."""
        for _ in range(2):
            child, channel = self.start()
            try:
                channel.send({"health": True}, [], _HEALTH_S)
                if (fault := channel.receive(_HEALTH_S)["fault"]) is None:
                    return None
            except TimeoutError:
                fault = f"no answer within {_HEALTH_S} s"
            except ChannelClosed:
                with contextlib.suppress(TimeoutError):
                    child.wait(5)
                errors = re.findall(r"^\S*Error\b.*", child.output(), re.M)
                fault = errors[-1] if errors else "its judge died"
            self.close()
        return printable(str(fault), 300)

    def judge(
        self, job: Job, first_worker: Worker | None
    ) -> Generator[tuple[Case, dict[str, Any]], None, None]:
        """Each case's result fields. A worker serves case after case until something goes wrong in it."""
        worker, loaded = first_worker, False
        last = next((case for case in reversed(job.cases) if case.name not in job.settled), None)
        try:
            for case in job.cases:
                if case.name in job.settled:
                    yield case, self._with_lenient(job, case, job.settled[case.name].to_fields())
                    continue
                started = time.monotonic()
                worker = worker or Worker(self._session, job, self._device)
                if job.candidate.problem.is_script:
                    fields = run_script(job, case, worker, self._session)
                else:
                    fields = self._row(job, case, worker, loaded)
                while "leave_out" in fields:
                    worker.close()
                    worker = Worker(self._session, job, self._device)
                    fields = self._row(job, case, worker, loaded=False)
                loaded = fields["status"] in (Status.PASS, Status.TORCH_ONLY)
                if not loaded or case is last:
                    worker.close()
                    worker, loaded = None, False
                if job.candidate.problem.settings.sanitize and Status(fields["status"]).may_be_timed:
                    fields = self._sanitized(job, case, fields)
                if isinstance(job, ProfiledJob) and Status(fields["status"]).may_be_timed:
                    self._count(job, case)
                fields = self._with_lenient(job, case, fields)
                yield case, fields | {"judge_s": time.monotonic() - started}
        finally:
            if worker:
                worker.close()

    def audit(self, job: Job, case: Case) -> dict[str, Any]:
        try:
            while "leave_out" in (found := self._converse(job, case, None, loaded=True)):
                pass
        except Finding as finding:
            found = finding.to_fields()
        if "status" in found:
            self.close()
            return {"ok": False, "flaws": [found["status"]], "weaknesses": [], "message": found["message"]}
        return found

    def _with_lenient(self, job: Job, case: Case, fields: dict[str, Any]) -> dict[str, Any]:
        problem = job.candidate.problem

        def judge_again(settings: Settings) -> dict[str, Any]:
            candidate = replace(job.candidate, problem=replace(problem, settings=settings))
            again = replace(job, candidate=candidate, builds=list(job.builds), settled={})
            with contextlib.closing(Worker(self._session, again, self._device)) as worker:
                row = self._row(again, case, worker, loaded=False)
            return {"status": Status.HARNESS_ERROR} if "leave_out" in row else row

        if not (problem.lenient or problem.settings.protocol == PROTOCOL):
            return fields
        return fields | lenient_fields(fields, case, problem.settings, judge_again)

    def _sanitized(self, job: Job, case: Case, fields: dict[str, Any]) -> dict[str, Any]:
        finding = sanitize(job, case, self._session, partial(self._once, job, case, "check"))
        return finding.to_fields() | {"phase": "sanitize"} if finding else fields

    def _count(self, job: ProfiledJob, case: Case) -> None:
        """A failure would only repeat itself in the next case."""
        if job.ncu and not job.ncu_failure and case.name in job.recorded:
            ncu.count(job, case, self._session, partial(self._once, job, case, "count"))

    def _once(self, job: Job, case: Case, purpose: str, worker: Worker) -> dict[str, Any]:
        try:
            return self._converse(job, case, worker, loaded=False, once=purpose)
        except Finding:
            self.close()
            raise

    def _row(self, job: Job, case: Case, worker: Worker, loaded: bool) -> dict[str, Any]:
        try:
            if not loaded:
                worker.await_ready()
            fields = self._converse(job, case, worker, loaded)
            if "leave_out" in fields or Status(fields["status"]).may_be_timed:
                return fields
            finding = Finding.from_fields(fields)
        except Finding as raised:
            finding = raised
        finding = job.blame(worker.explain(finding))
        if finding.reason == "interpreter_limit" and case.name in job.compiled_cases:
            finding.status = Status.BUILT
        elif finding.status in (Status.PROBLEM_ERROR, Status.HARNESS_ERROR):
            self.close()  # its CUDA context may be spoilt
        elif finding.details.get("phase") == "import":
            job.settle_all(finding)
        return finding.to_fields()

    def _converse(self, job: Job, case: Case, worker: Worker | None, loaded: bool, once: str = "") -> Message:
        """`once` is `check` or `count`, for a worker that runs under a tool and is not timed."""
        child, channel = self.start()
        problem = job.candidate.problem
        settings = problem.settings
        if once:
            settings = replace(settings, timeout=_TOOL_SLOWDOWN * settings.timeout)
        request = {
            "load": None if loaded else job.load_request(self._session),
            "setup": job.setup(case, self._device),
            "settings": asdict(settings),
            "problem_hash": problem.content_hash,
            "interpreted": job.interpreted,
            "baseline": job.candidate.role == "baseline",
            "may_tune": job.may_tune,
            "formulas": problem.formulas,
            "worker_pid": worker and worker.pid,
            "once": once,
            "profile": isinstance(job, ProfiledJob),
            "left_out": self._left_out.get((problem.content_hash, case.name), []),
        }
        patience_s, turn = settings.timeout + _GRACE_S, "reference"
        key = digest(problem.content_hash, request["setup"], request["settings"])
        if self._hangs.is_expected(key):
            raise _blame_reference(
                job, f"gave no answer within {patience_s:g} s for the candidates before; {_LONGER}"
            )
        try:
            channel.send(request, [worker.channel.fileno()] if worker else [], patience_s)
            while "row" not in (message := channel.receive(patience_s)):
                if "build" in message:
                    channel.send(job.build(self._session.builder, message["build"]))
                turn = message.get("turn", turn)
            self._hangs.forget(key)
            if trace := message["row"].pop("trace", None):
                job.log.append(f"[{case.name}] {trace}")
            if (recorded := message["row"].pop("profile", None)) and isinstance(job, ProfiledJob):
                job.recorded.setdefault(case.name, recorded)
            if stress := message["row"].get("leave_out"):
                self._left_out.setdefault((problem.content_hash, case.name), []).append(stress)
                self.close()
            return dict(message["row"])
        except TimeoutError:
            what = f"gave no answer within {patience_s:g} s; {_LONGER}"
            if turn == "reference":
                self._hangs.record(key)
        except ChannelClosed:
            what = "closed its connection"
            with contextlib.suppress(TimeoutError):
                what = describe_exit(code := child.wait(5))
                what += "; the machine's memory is probably too small" * (code == -signal.SIGKILL)
        job.log.append(child.output())
        if turn == "reference":
            raise _blame_reference(job, what)
        raise Finding(Status.HARNESS_ERROR, "no_judge", f"the judge {what}")


def _blame_reference(job: Job, what: str) -> Finding:
    message = f"{job.candidate.problem.reference}: the process that runs it {what}"
    return Finding(Status.PROBLEM_ERROR, "reference_failed", message, phase="reference")
