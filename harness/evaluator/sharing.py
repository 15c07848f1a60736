"""Lets several jobs be checked on one GPU at once, and gives it to one alone while that is timed."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from harness.protocol.channel import Channel
from harness.system.processes import Child, freeze

_LOOK_S = 0.1
_SAME_PROBLEM_S = 3  # for which a job waits for a judge that knows its problem, rather than start another


class Withdrawn(Exception):
    """The job was cancelled while it waited for room."""


@dataclass(eq=False)
class _Claim:
    """`part` of the memory is found only once there is someone to share with."""

    find_part: Callable[[], float]
    is_wanted: Callable[[], bool]
    problem: object
    admitted_at: float = 0.0
    part: float | None = None
    found_there: set["_Claim"] = field(default_factory=set)
    last_company: float = -math.inf


class SharedDevice:
    """Thread-safe. `children` gives every process of this run that has a context on the device."""

    def __init__(self, children: Callable[[], list[Child]]) -> None:
        self._children = children
        self._changed = threading.Condition()
        self._admitted: set[_Claim] = set()
        self._queue: list[_Claim] = []
        self._acting: set[object] = set()  # these may start or end a process at any moment
        self._timing: _Claim | None = None
        self._about_to_time = 0
        self._frozen: list[Child] = []

    @contextlib.contextmanager
    def share(
        self, find_part: Callable[[], float], is_wanted: Callable[[], bool] = lambda: True, problem: str = ""
    ) -> Iterator["Share"]:
        """Waits until that part of the memory is free. A part of 1 or more means the device alone."""
        claim = _Claim(find_part, is_wanted, problem or object())
        try:
            self._admit(claim)
            yield Share(self, claim)
        finally:
            self._leave(claim)

    @contextlib.contextmanager
    def unless_quiet(self) -> Iterator[bool]:
        """For a thread with no share. It may start a process in here only if this gives True."""
        with self._changed:
            if is_allowed := self._timing is None:
                self._acting.add(actor := object())
        try:
            yield is_allowed
        finally:
            if is_allowed:
                self._rest(actor)

    def _admit(self, claim: _Claim) -> None:
        with self._changed:
            claim.found_there = set(self._admitted)
            self._queue.append(claim)
        while unknown := self._await_room(claim):
            unknown.part = max(unknown.find_part(), unknown.part or 0)  # it may have been raised meanwhile
        self._act(claim)

    def _await_room(self, claim: _Claim) -> _Claim | None:
        """Admits it, or gives a claim whose part has to be found first."""
        with self._changed:
            while claim.is_wanted():
                if self._is_next(claim):
                    together = [claim, *self._admitted]
                    if self._admitted and (unknown := [each for each in together if each.part is None]):
                        return unknown[0]
                    if not self._admitted or sum(each.part or 0 for each in together) <= 1:
                        self._queue.remove(claim)
                        self._admitted.add(claim)
                        claim.found_there, claim.admitted_at = set(), time.monotonic()
                        self._changed.notify_all()
                        return None
                self._changed.wait(_LOOK_S)
        raise Withdrawn

    def _is_next(self, claim: _Claim) -> bool:
        """Small jobs pass a large one only while it has to wait anyway."""
        since = time.monotonic() - _SAME_PROBLEM_S
        taken = {each.problem for each in self._admitted if each.admitted_at > since}
        earlier = (each for each in self._queue[: self._queue.index(claim)] if each.problem not in taken)
        may_pass = all(each.part and each.found_there & self._admitted for each in earlier)
        return may_pass and claim.problem not in taken

    def _keep_alone(self, claim: _Claim) -> bool:
        with self._changed:
            if is_alone := len(self._admitted) == 1:
                claim.part = math.inf
            return is_alone

    def _leave(self, claim: _Claim) -> None:
        self._end_quiet(claim)
        with self._changed:
            if claim in self._admitted:
                self._admitted.remove(claim)
                for other in self._admitted:
                    other.last_company = time.monotonic()
            elif claim in self._queue:
                self._queue.remove(claim)
        self._rest(claim)

    def _act(self, claim: _Claim) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._timing is claim or not (self._timing or self._about_to_time))
            self._acting.add(claim)

    def _rest(self, actor: object) -> None:
        with self._changed:
            self._acting.discard(actor)
            self._changed.notify_all()

    def _begin_quiet(self, claim: _Claim, spared: Collection[Child]) -> None:
        if self._timing is claim:
            return
        with self._changed:
            self._about_to_time += 1
            self._rest(claim)
            self._changed.wait_for(lambda: not (self._timing or self._acting))
            self._about_to_time -= 1
            self._timing = claim
        self._frozen = [child for child in self._children() if child not in spared]
        freeze(self._frozen)

    def _end_quiet(self, claim: _Claim) -> None:
        if self._timing is claim:
            while self._frozen:
                self._frozen.pop().thaw()
            with self._changed:
                self._timing = None
                self._acting.add(claim)
                self._changed.notify_all()


class Share:
    """One job's part of the device. No other job is timed while its thread is outside of `waiting`."""

    def __init__(self, device: SharedDevice, claim: _Claim) -> None:
        self._device = device
        self._claim = claim

    def had_company(self, since: float) -> bool:
        """Whether another job has been on the device since that reading of time.monotonic."""
        return len(self._device._admitted) > 1 or self._claim.last_company > since

    def keep_alone(self) -> bool:
        """Admits no more jobs, unless others are on the device already."""
        return self._device._keep_alone(self._claim)

    def go_alone(self) -> None:
        """Waits until the others have ended, and admits no more. Its own processes must have ended."""
        self._device._leave(self._claim)
        self._claim.part = math.inf
        self._device._admit(self._claim)

    def begin_quiet(self, spared: Collection[Child]) -> None:
        """Stops every other process. One that only loads a kernel makes a timed call up to 16% longer."""
        self._device._begin_quiet(self._claim, spared)

    def end_quiet(self) -> None:
        self._device._end_quiet(self._claim)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """In here its processes may be stopped, and its thread must neither start nor end one."""
        self._device._rest(self._claim)
        try:
            yield
        finally:
            self._device._act(self._claim)

    def await_news(self, channel: Channel, seconds: float) -> None:
        """Raises TimeoutError after that long, leaving out the time in which the other end was stopped."""
        step = min(seconds, 1.0)
        with self.waiting():
            while not channel.has_news(step):
                if self._device._timing in (None, self._claim) and (seconds := seconds - step) <= 0:
                    raise TimeoutError
