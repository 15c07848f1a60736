"""Asks a judge for one verdict, serves it meanwhile, and holds it to its deadline."""

import signal
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import cast

from harness.core.reads import merge
from harness.core.records import digest
from harness.core.result import Finding, Status
from harness.evaluator.job import Job
from harness.evaluator.judge_pool import JudgePool
from harness.evaluator.judge_process import JudgeProcess
from harness.evaluator.sharing import Share
from harness.evaluator.worker import Worker
from harness.protocol.builds import BuildReply
from harness.protocol.channel import BadMessage, ChannelClosed
from harness.protocol.judge import (
    Answer,
    AwaitExits,
    FromJudge,
    IsStranger,
    JudgeCase,
    KeepAlone,
    Pause,
    Question,
    Quiet,
    Turn,
    Verdict,
)
from harness.protocol.worker import NeedsBuild
from harness.system.gpu_state import is_stranger
from harness.system.processes import describe_exit

_GRACE_S = 30
_LONGER = "--timeout allows more"


@dataclass(frozen=True)
class Conversation:
    job: Job
    judge: JudgeProcess
    worker: Worker | None
    pool: JudgePool
    share: Share
    asked: float  # by time.monotonic

    def hold(self, request: JudgeCase, before_blame: Callable[[], None]) -> Verdict:
        """Raises Finding if the judge dies or stalls, unless `before_blame` raises first."""
        job, judge, hangs = self.job, self.judge, self.pool.hangs
        patience_s, turn, has_hung = request.settings.timeout + _GRACE_S, "reference", False
        silent = f"gave no answer within {patience_s:g} s"
        key = digest(job.candidate.problem.content_hash, asdict(request.setup), asdict(request.settings))
        if hangs.is_expected(key):
            raise _blame_reference(job, f"{silent} for the candidates before; {_LONGER}")
        try:
            judge.reads.begin()
            judge.channel.send(request, [self.worker.channel.fileno()] if self.worker else [], patience_s)
            while not isinstance(message := self._receive(patience_s), Verdict):
                if not isinstance(message, Turn):
                    judge.channel.send(self._serve(message), timeout=patience_s)
                elif (turn := message.whose) == "reference":
                    judge.reads.begin()
                else:
                    judge.reads.pause()
            if message.fields.get("status") == Status.PROBLEM_ERROR:
                message.fields["message"] = judge.reads.explain(message.fields["message"])
            hangs.forget(key)
            return message
        except TimeoutError:
            what, has_hung = f"{silent}; {_LONGER}", True
        except ChannelClosed:
            what = _how_it_ended(judge)
        except BadMessage as error:
            what = f"sent {error}"
        finally:
            self.share.end_quiet()
            job.problem_reads = merge(job.problem_reads, judge.collect_reads(job.narrows_reads))
        job.log.append(judge.child.output())
        before_blame()
        if turn != "reference":
            raise Finding(Status.HARNESS_ERROR, "no_judge", f"the judge {what}")
        if has_hung:
            hangs.record(key)
        raise _blame_reference(job, what)

    def _receive(self, patience_s: float) -> FromJudge:
        self.share.await_news(self.judge.channel, patience_s)
        return cast(FromJudge, self.judge.channel.receive(FromJudge, patience_s))

    def _serve(self, message: Question) -> Answer | BuildReply:
        """Does for a judge what confinement keeps it from."""
        match message:
            case IsStranger():
                return Answer(is_stranger(message.pid))
            case AwaitExits():
                self.pool.await_ending()
            case Quiet(wanted=True):
                self.share.begin_quiet([self.judge.child, *self.job.workers])
                self.pool.await_ending()
                return Answer(self.share.had_company(time.monotonic()))
            case Quiet():
                self.share.end_quiet()
            case KeepAlone():
                is_alone = self.share.keep_alone()
                return Answer(not is_alone or (message.from_start and self.share.had_company(self.asked)))
            case Pause() if self.worker:
                self.worker.pause(message.paused)
            case NeedsBuild() if self.worker:
                with self.share.waiting():
                    return self.worker.build(message.request)
            case _:
                raise BadMessage("a request about a worker that it does not have")
        return Answer(True)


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
