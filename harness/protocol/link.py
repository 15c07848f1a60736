"""Talking to a worker, whose replies may be forged, within the time its candidate is allowed."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, cast, get_args

from harness.core.result import Finding, Status
from harness.core.text import printable
from harness.protocol.builds import BuildReply, BuildRequest
from harness.protocol.channel import BadMessage, Channel, ChannelClosed
from harness.protocol.worker import Done, Failure, NeedsBuild, NeedsQuiet, R, RanShort, Request, StillRunning

MAX_BUILDS = 64
_WATCH_EVERY_S = 0.25
_QUIET_COSTS_S = 0.05  # of its time, so that a worker cannot ask without end
_STEP_S, _OVERSLEPT_S = 0.02, 0.05


class WorkerLink:
    """Raises Finding when the worker fails, dies, stalls or talks nonsense.

    The clock runs only while the worker does: building for it, and the caller's own work, are free.
    So are up to `compile_s` seconds in which it says that a compiler runs inside it, and the time for which
    both processes are stopped while another job is timed.
    `watchdog` is told now and then how long the worker has been silent, and may end the wait by raising.
    """

    def __init__(
        self, channel: Channel, build: Callable[[BuildRequest], BuildReply], compile_s: float = 0.0
    ) -> None:
        self.phase = "import"
        self.watchdog: Callable[[float], None] | None = None
        self.failure: Failure | None = None  # the last that the worker reported
        self.was_hindered = False  # by something that other jobs on the device may have caused
        self.has_timed_out = False
        self.quiet: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.keep_alone: Callable[..., None] = lambda from_start=False: None
        self._channel = channel
        self._self_timing = contextlib.ExitStack()
        self.stopped_s = 0.0
        self._build = build
        self._builds = 0
        self._most_compile_s, self._compiled_s = compile_s, 0.0
        self._allowed_s = self._left_s = 0.0

    def allow(self, seconds: float) -> None:
        self._allowed_s = self._left_s = seconds

    def ask(self, phase: str, request: Request[R], fds: Sequence[int] = ()) -> R:
        self.phase, self.failure, replies = phase, None, _replies_to(type(request))
        try:
            with self._self_timing:
                reply = self._exchange(request, fds, replies)
                while isinstance(reply, NeedsBuild | NeedsQuiet):
                    reply = self._exchange(self._provide(reply), (), replies)
        except TimeoutError:
            self.has_timed_out = True
            message = f"no answer within {self._allowed_s:g} s; --timeout allows more"
            raise Finding(Status.TIMEOUT, "deadline", message, phase=phase) from None
        except ChannelClosed:
            raise Finding(Status.CRASH, "died", "the worker died", phase=phase) from None
        except BadMessage as error:
            raise self.nonsense(str(error)) from None
        if isinstance(reply, Failure):
            self.failure, reason, message = reply, printable(reply.reason, 40), printable(reply.message)
            raise Finding(Status(reply.status), reason, message, phase=phase, line=reply.line)
        return cast(R, reply)

    def nonsense(self, what: str) -> Finding:
        return Finding(Status.CRASH, "bad_reply", printable(f"the worker sent {what}", 400), phase=self.phase)

    def _provide(self, need: NeedsBuild | NeedsQuiet) -> BuildReply | Done:
        self._self_timing.close()
        if isinstance(need, NeedsQuiet):
            self._left_s -= _QUIET_COSTS_S
            self._self_timing.enter_context(self.quiet())
            return Done()
        self._builds += 1
        if self._builds > MAX_BUILDS:
            raise BadMessage(f"more than {MAX_BUILDS} build requests")
        return self._build(need.request)

    def _exchange(self, message: object, fds: Sequence[int], replies: Any) -> object:
        if self._left_s <= 0:
            raise TimeoutError
        started = heard = self._now()
        try:
            self._channel.send(message, fds, self._left_s)
            while isinstance(
                reply := self._receive(replies, started + self._left_s), StillRunning | RanShort
            ):
                silent_s, heard = self._now() - heard, self._now()
                if isinstance(reply, RanShort):
                    self.was_hindered = True
                elif reply.is_compiling and self._most_compile_s:
                    if not reply.is_timing:
                        self._self_timing.close()
                    self._note_compiling(silent_s)
                if heard > started + self._left_s:
                    raise TimeoutError
            return reply
        finally:
            self._left_s -= self._now() - started

    def _note_compiling(self, seconds: float) -> None:
        self._left_s += seconds
        self._compiled_s += seconds
        if self._compiled_s > self._most_compile_s:
            limit = f"{self._most_compile_s:g} s; the build_timeout setting allows more"
            message = f"its kernels were not compiled within {limit}"
            raise Finding(Status.TIMEOUT, "build_timeout", message, phase=self.phase)

    def _receive(self, replies: Any, deadline: float) -> object:
        since = watched = self._now()
        while self._now() < deadline and not self._has_news():
            if self.watchdog and self._now() > watched + _WATCH_EVERY_S:
                self.watchdog((watched := self._now()) - since)
        return self._channel.receive(replies, deadline - self._now())

    def _has_news(self) -> bool:
        """A short wait that takes far longer shows that this process was stopped."""
        started = time.monotonic()
        has_news = self._channel.has_news(_STEP_S)
        if (overslept_s := time.monotonic() - started - _STEP_S) > _OVERSLEPT_S:
            self.stopped_s += overslept_s
        return has_news

    def _now(self) -> float:
        return time.monotonic() - self.stopped_s


def shown_notes(notes: list[str]) -> list[str]:
    return [printable(note, 300) for note in notes[:4]]


@functools.cache
def _replies_to(request: Any) -> Any:
    (answer,) = get_args(request.__orig_bases__[0])
    return answer | Failure | NeedsBuild | NeedsQuiet | RanShort | StillRunning
