"""Talking to a worker, whose replies are not trusted, within the time its candidate is allowed."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from harness.core.result import Finding, Status
from harness.core.text import printable
from harness.core.wire import BadMessage, Channel, ChannelClosed, Message

T = TypeVar("T")

MAX_BUILDS = 64
_WATCH_EVERY_S = 0.25
_SELF_REPORTED = (Status.COMPILE_ERROR, Status.RUNTIME_ERROR, Status.BUILT, Status.SKIPPED)


class WorkerLink:
    """Raises Finding when the worker fails, dies, stalls or talks nonsense.

    The clock runs only while the worker does: building for it, and the caller's own work, are free.
    `watchdog` is told now and then how long a wait has lasted, and may end it by raising.
    """

    def __init__(self, channel: Channel, build: Callable[[Message], Message]) -> None:
        self.phase = "import"
        self.watchdog: Callable[[float], None] | None = None
        self._channel = channel
        self._build = build
        self._builds = 0
        self._allowed_s = self._left_s = 0.0

    def allow(self, seconds: float) -> None:
        self._allowed_s = self._left_s = seconds

    def ask(self, phase: str, request: Message, fds: Sequence[int] = ()) -> Message:
        self.phase = phase
        try:
            reply = self._exchange(request, fds)
            while "build" in reply:
                self._builds += 1
                if self._builds > MAX_BUILDS:
                    raise BadMessage(f"more than {MAX_BUILDS} build requests")
                reply = self._exchange(self._build(self.read(reply, "build", dict)), ())
        except TimeoutError:
            message = f"no answer within {self._allowed_s:g} s; --timeout allows more"
            raise Finding(Status.TIMEOUT, "deadline", message, phase=phase) from None
        except ChannelClosed:
            raise Finding(Status.CRASH, "died", "the worker died", phase=phase) from None
        except BadMessage as error:
            raise self.nonsense(str(error)) from None
        if "error" in reply:
            raise self._reported(self.read(reply, "error", dict))
        return reply

    def read(self, reply: Any, key: str, kind: type[T]) -> T:
        """One field of a reply, checked for its type."""
        value = reply.get(key) if isinstance(reply, dict) else None
        if not isinstance(value, kind):
            raise self.nonsense(f"a reply without a valid '{key}'")
        return value

    def nonsense(self, what: str) -> Finding:
        return Finding(Status.CRASH, "bad_reply", f"the worker sent {what}", phase=self.phase)

    def _exchange(self, request: Message, fds: Sequence[int]) -> Message:
        if self._left_s <= 0:
            raise TimeoutError
        started = time.monotonic()
        try:
            self._channel.send(request, fds, self._left_s)
            deadline = started + self._left_s
            while (
                self.watchdog and time.monotonic() < deadline and not self._channel.has_news(_WATCH_EVERY_S)
            ):
                self.watchdog(time.monotonic() - started)
            return self._channel.receive(deadline - time.monotonic())
        finally:
            self._left_s -= time.monotonic() - started

    def _reported(self, error: Message) -> Finding:
        status, line = self.read(error, "status", str), error.get("line")
        if status not in _SELF_REPORTED:
            return self.nonsense("a status that only the judge can give")
        return Finding(
            Status(status),
            printable(self.read(error, "reason", str), 40),
            printable(self.read(error, "message", str)),
            phase=self.phase,
            line=line if isinstance(line, int) else None,
        )
