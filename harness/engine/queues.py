"""Which built job a station takes next. A problem's candidates stay where its reference is cached."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from harness.engine.events import OnEvent
from harness.engine.job import Job
from harness.engine.store import Store

LONGEST_WAIT_S = 30  # after which a job goes first, whatever is cached
_REMEMBERED_PROBLEMS = 4


@dataclass(eq=False)
class Ticket:
    """A submitted job, and where its rows go."""

    job: Job
    store: Store
    on_event: OnEvent
    done: Future[None] = field(default_factory=Future)
    log: str | None = None
    losses: int = 0
    since: float = 0.0

    @property
    def problem(self) -> str:
        return self.job.candidate.problem.content_hash


class Waiting:
    """The jobs for one kind of station, by problem. Not thread-safe."""

    def __init__(self) -> None:
        self._by_problem: dict[str, deque[Ticket]] = {}
        self._recent: dict[str, deque[str]] = {}  # each station's problems, the latest first

    def __bool__(self) -> bool:
        return bool(self._by_problem)

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for tickets in self._by_problem.values() for ticket in tickets)

    @property
    def is_overdue(self) -> bool:
        return bool(self) and time.monotonic() - self._oldest().since > LONGEST_WAIT_S

    def add(self, ticket: Ticket) -> None:
        ticket.since = time.monotonic()
        self._by_problem.setdefault(ticket.problem, deque()).append(ticket)

    def remove(self, ticket: Ticket) -> None:
        self._by_problem[ticket.problem].remove(ticket)
        if not self._by_problem[ticket.problem]:
            del self._by_problem[ticket.problem]

    def knows_work(self, station: str) -> bool:
        return any(problem in self._by_problem for problem in self._recent.get(station, ()))

    def take(self, station: str) -> Ticket:
        """Of a problem that it knows, else of one that no station knows, else the oldest."""
        recent = self._recent.setdefault(station, deque(maxlen=_REMEMBERED_PROBLEMS))
        problem = next((each for each in recent if each in self._by_problem), None)
        if problem is None:
            known = {each for problems in self._recent.values() for each in problems}
            problem = next((each for each in self._by_problem if each not in known), None)
        ticket = self._oldest() if problem is None or self.is_overdue else self._by_problem[problem][0]
        self.remove(ticket)
        if ticket.problem in recent:
            recent.remove(ticket.problem)
        recent.appendleft(ticket.problem)
        return ticket

    def forget(self, station: str) -> None:
        self._recent.pop(station, None)

    def _oldest(self) -> Ticket:
        return min((tickets[0] for tickets in self._by_problem.values()), key=lambda ticket: ticket.since)
