"""One problem's judge, as the supervisor sees it."""

import contextlib
import re

from harness.core.reads import Reads, is_current
from harness.core.records import Problem
from harness.core.text import printable
from harness.evaluator.permissions import identify
from harness.evaluator.read_log import ReadLog
from harness.evaluator.session import Session
from harness.protocol.channel import BadMessage, Channel, ChannelClosed
from harness.protocol.judge import CheckHealth, Health
from harness.system.readable import Readable

_HEALTH_S = 30


class JudgeProcess:
    """With no `problem`, it can only say whether the GPU works."""

    def __init__(self, session: Session, device: str, problem: Problem | None) -> None:
        self._permissions = session.permissions
        self._problem = problem
        readable = self._readable()
        self._granted = identify(readable)
        self.child, end = session.start_judge(device, readable, bool(problem and problem.settings.timing))
        self.channel = Channel(end)
        self.reads = ReadLog(self.child, readable, session)
        self.is_open = True
        self._read: Reads = {}

    def collect_reads(self, narrowed: bool) -> Reads:
        """The problem's own hash covers its reference."""
        reads = self._read = self.reads.collect(with_headers=False)
        self.reads.pause()
        if not self._problem:
            return reads
        if narrowed:
            reads = self.reads.narrowed(reads, self._problem.reference, self._problem.source or "")
        return {path: seen for path, seen in reads.items() if path != str(self._problem.reference)}

    def is_current(self) -> bool:
        """Whether it still holds, and may still read, the files as they are now."""
        if not (self.is_open and self.child.is_running()):
            return False
        return is_current(self._read) and self._granted == identify(self._readable())

    def gpu_fault(self) -> str | None:
        """Why it cannot have the GPU do a small sum."""
        try:
            self.channel.send(CheckHealth(), [], _HEALTH_S)
            fault = self.channel.receive(Health, _HEALTH_S).fault
        except TimeoutError:
            fault = f"no answer within {_HEALTH_S} s"
        except (ChannelClosed, BadMessage):
            with contextlib.suppress(TimeoutError):
                self.child.wait(5)
            errors = re.findall(r"^\S*Error\b.*", self.child.output(), re.M)
            fault = errors[-1] if errors else "its judge died"
        return None if fault is None else printable(fault, 300)

    def kill(self) -> None:
        self.is_open = False
        self.child.kill()

    def close(self) -> None:
        self.is_open = False
        self.child.stop()
        self.channel.close()

    def _readable(self) -> Readable:
        return self._permissions.of_problem(self._problem) if self._problem else self._permissions.system
