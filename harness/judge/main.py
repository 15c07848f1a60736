"""The judge's process: takes one problem's rows from the supervisor, one at a time."""

import contextlib
import gc
import os
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from harness.core.records import digest
from harness.core.result import ALLOWED, Finding, Status
from harness.core.text import printable
from harness.judge import warm_up
from harness.judge.audit import Audit, audit
from harness.judge.checks import CHECKS
from harness.judge.checks.matches_reference import TryNext, check_first_call
from harness.judge.exchange import Exchange
from harness.judge.health import gpu_fault
from harness.judge.outside_clock import OutsideClock
from harness.judge.own_check import require_soundness
from harness.judge.quiet import Crowded, DeviceQuiet
from harness.judge.reference import Reference
from harness.judge.room import is_all_ours, may_have_lacked_room, taken_by_strangers
from harness.judge.row import Row
from harness.judge.stress import JudgeSpoilt
from harness.judge.trials import Trial
from harness.judge.without_own import needs_own_kernels
from harness.languages import ALWAYS_INSTALLED
from harness.protocol.builds import BuildReply, BuildRequest
from harness.protocol.channel import Channel
from harness.protocol.judge import (
    KEPT_SHARE_OF_MEMORY,
    Answer,
    AwaitExits,
    CheckHealth,
    Health,
    IsStranger,
    JudgeCase,
    KeepAlone,
    Pause,
    Quiet,
    Turn,
    Verdict,
)
from harness.protocol.link import WorkerLink
from harness.protocol.worker import CountedCall, NeedsBuild, R, Release, Request, SkipOwnKernels
from harness.runtime import audit_events
from harness.runtime.cuda_memory import failed_allocations
from harness.runtime.libraries import warm_libraries_while_idle
from harness.runtime.models import Setup
from harness.system import gpu_state

_MAX_REFERENCES = 32
_RELEASE_S = 5


def run_checks(row: Row) -> Verdict:
    """The verdict on a row that is right on the problem's own inputs. Anything else raises Finding."""
    for check in CHECKS:
        if finding := _run(check, row):
            if not finding.status.may_be_timed:
                raise finding
            row.fields |= finding.to_fields()
            if finding.reason != ALLOWED:  # such a row is scored, so it has to pass the rest
                break
    message = "; ".join(filter(None, [row.fields.get("message"), *row.notes])) or None
    samples = row.timing.pop("samples", None)
    fields = row.timing | row.fields | {"message": message}
    return Verdict(fields, samples, row.languages, row.profile, may_be_decoy=row.may_be_decoy)


def _run(check: Callable[[Row], Finding | None], row: Row) -> Finding | None:
    """A candidate that has run on this machine cannot plead later that it does not, to escape a check."""
    try:
        return check(row)
    except Finding as finding:
        if finding.reason in ("declined", "missing_language", "broken_language") and check is not CHECKS[0]:
            finding.status, finding.reason = Status.RUNTIME_ERROR, "exception"
        raise


def _check_once(row: Row, counted: bool) -> Verdict:
    """One plain call, for a worker that runs under a tool. One that is `counted` comes after it, warm."""
    check_first_call(row)
    if counted:
        row.exchange.stage(row.reference.expect(Trial(row.settings.seed)))
        row.exchange.ask("profile", CountedCall(row.exchange.layout))
    return Verdict(row.fields)


class _ReportingLink(WorkerLink):
    """Tells the supervisor whose turn it is, and passes build requests on to it."""

    def __init__(self, worker: Channel, supervisor: Channel, compile_s: float) -> None:
        super().__init__(worker, self._request_build, compile_s)
        self._supervisor = supervisor
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def ask(self, phase: str, request: Request[R], fds: Sequence[int] = ()) -> R:
        self._supervisor.send(Turn("worker"))
        started = time.monotonic()
        try:
            reply = super().ask(phase, request, fds)
        finally:
            self.seconds[phase] += time.monotonic() - started
        self._supervisor.send(Turn("reference"))
        return reply

    def _note_compiling(self, seconds: float) -> None:
        super()._note_compiling(seconds)
        self._supervisor.send(Turn("worker"))  # or it would take the judge for stuck

    def _request_build(self, request: BuildRequest) -> BuildReply:
        self._supervisor.send(NeedsBuild(request))
        return self._supervisor.receive(BuildReply)


class _Judge:
    def __init__(self, device: str, ask_supervisor: Callable[[Pause], object]) -> None:
        self._ask_supervisor = ask_supervisor
        self._clock, self._has_met = OutsideClock(), False
        self._references: dict[str, Reference] = {}
        self._audits: WeakKeyDictionary[Reference, Audit] = WeakKeyDictionary()
        self._variables: dict[str, Any] | None = None  # with which the reference file last ran
        if device == "cuda":
            memory = torch.cuda.get_device_properties(0).total_memory
        else:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._card_bytes = memory if device == "cuda" and is_all_ours() else None
        self._case_bytes: int | None = None  # not known until the reference has run
        self._budget_bytes = int(KEPT_SHARE_OF_MEMORY * memory)

    def answer(self, request: JudgeCase, link: WorkerLink | None) -> Verdict:
        """With no worker, the audit of the case."""
        try:
            if link is None:
                return Verdict({}, audit=audit(self._reference(request), thorough=True).to_message())
            return self._judge(request, link)
        except Finding as finding:
            crowded = taken_by_strangers() if finding.reason == "out_of_memory" else None
            return Verdict((crowded or finding).to_fields())
        except Crowded:
            return Verdict({}, was_crowded=True)
        except TryNext as wanted:
            return Verdict({}, try_next=wanted.attempt)
        except JudgeSpoilt as spoilt:
            return Verdict({}, leave_out=spoilt.stress)
        except (torch.OutOfMemoryError, MemoryError) as error:
            return Verdict((taken_by_strangers() or self._shortage(error)).to_fields())
        except Exception as error:
            fault = Finding(Status.HARNESS_ERROR, "internal", f"{type(error).__name__}: {error}")
            return Verdict(fault.to_fields(), log=traceback.format_exc())

    def _shortage(self, error: BaseException) -> Finding:
        """The case's own size is the cause only if it is large, and the card was free to begin with."""
        cause = str(error).partition(". GPU")[0]
        large = self._case_bytes is None or self._case_bytes > self._budget_bytes
        if self._card_bytes and large and isinstance(error, torch.OutOfMemoryError):
            message = (
                f"the problem is too large to judge in this GPU's {self._card_bytes / 2**30:.0f} GiB "
                f"({cause}); try --dtype float16, or a larger GPU"
            )
            return Finding(Status.SKIPPED, "too_large", message)
        message = f"the case needs more memory than the judge has: {cause}"
        return Finding(Status.HARNESS_ERROR, "out_of_memory", message)

    def _judge(self, request: JudgeCase, link: WorkerLink) -> Verdict:
        link.allow(request.settings.timeout)
        if request.load:
            if request.purpose == "without_own":
                link.ask("import", SkipOwnKernels())
            elif request.purpose in ("judge", "profile") and request.settings.timing:
                self._has_met = request.setup.device == "cuda" and self._clock.meet(link)
            link.ask("import", request.load)
        reference = self._reference(request)
        exchange = Exchange(link, reference, self._ask_supervisor, self._clock if self._has_met else None)
        try:
            if request.purpose in ("check", "count"):
                return _check_once(Row(exchange, request), counted=request.purpose == "count")
            if request.purpose == "without_own":
                found = needs_own_kernels(Row(exchange, request))
                return Verdict(found.to_fields() if found else {"status": Status.PASS})
            verdict = run_checks(Row(exchange, request))
        except Finding as finding:
            if finding.status is not Status.INCORRECT:
                raise
            verdict = Verdict(finding.to_fields())
        finally:
            with contextlib.suppress(RuntimeError):  # a spoilt context must not hide what spoilt it
                exchange.close()
        verdict.fields["problem_flaw"] = self._flaw(reference, link)
        return verdict

    def _flaw(self, reference: Reference, link: WorkerLink) -> str | None:
        if reference not in self._audits:
            link.allow(_RELEASE_S)
            with contextlib.suppress(Finding):  # its verdict stands, whatever becomes of it now
                link.ask("check", Release())
            with contextlib.suppress(torch.OutOfMemoryError):  # the next row tries again
                self._audits[reference] = audit(reference, thorough=False)
        found = self._audits.get(reference, Audit())
        if reference.allowed_noise and "noise" not in found.flaws:
            found.flaws.append("noise")
        return found.flaw_text()

    def _reference(self, request: JudgeCase) -> Reference:
        key = digest(vars(request.setup), vars(request.settings))
        reference = self._references.pop(key, None)
        while self._references and (
            len(self._references) >= _MAX_REFERENCES
            or sum(each.held_bytes() for each in self._references.values()) > self._budget_bytes
        ):
            del self._references[next(iter(self._references))]
        self._case_bytes = None
        if reference is None:
            reference = Reference(Setup.of(request.setup), request.settings, self._budget_bytes)
            if reference.own_check:
                require_soundness(reference.expect(Trial(request.settings.seed)), reference)
                reference.restart()
        elif reference.setup.variables != self._variables:
            with reference.blamed():  # what the file sets in torch may depend on the case
                reference.setup.load_reference()
        self._variables = reference.setup.variables
        self._references[key] = reference
        self._case_bytes = reference.footprint_bytes
        reference.left_out.update(request.left_out)
        return reference


def serve(fd: int) -> None:
    supervisor = Channel(fd, accept_fds=True)
    device = os.environ["KERNELGAUGE_DEVICE"]
    torch.set_grad_enabled(False)
    audit_events.install(ALWAYS_INSTALLED)

    def ask(question: Pause | Quiet | KeepAlone | IsStranger | AwaitExits) -> bool:
        supervisor.send(question)
        return supervisor.receive(Answer).yes

    gpu_state.ask_stranger = lambda pid: ask(IsStranger(pid))
    if device == "cuda":
        torch.cuda.synchronize()  # makes the context while the problem before this one is judged
        warm_libraries_while_idle(supervisor, warm_up.steps())
    gc.freeze()  # which makes the collection after each row quick
    judge, quiet = None, DeviceQuiet(ask, device == "cuda")
    while True:
        request = supervisor.receive(JudgeCase | CheckHealth)
        if isinstance(request, CheckHealth):
            supervisor.send(Health(gpu_fault(device)))
            continue
        if device == "cuda" and (request.load or not judge) and not is_all_ours():
            ask(AwaitExits())
        # Only now, since it asks how much memory is free.
        judge = judge or _Judge(device, ask)
        if fds := supervisor.take_fds():
            with contextlib.closing(Channel(fds[0])) as worker:
                link = _ReportingLink(worker, supervisor, request.settings.build_timeout)
                link.quiet, link.keep_alone = quiet.held, quiet.keep_alone
                failed = failed_allocations()
                verdict = judge.answer(request, link)
            verdict.was_crowded |= link.was_hindered
            if device == "cuda":
                has_passed = verdict.fields.get("status", Status.PASS) == Status.PASS
                verdict.was_crowded |= may_have_lacked_room(has_passed, failed)
                # A worker that hangs on the host has not waited for another job's kernels.
                verdict.was_crowded |= link.has_timed_out and quiet.is_gpu_busy()
            steps = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in link.seconds.items())
            verdict.log += f"Seconds in the worker: {steps}"
        else:
            verdict = judge.answer(request, None)
        if message := verdict.fields.get("message"):
            verdict.fields["message"] = printable(message)
        supervisor.send(verdict)
        gc.collect()  # an exception's frames may hold a trial of many gigabytes
