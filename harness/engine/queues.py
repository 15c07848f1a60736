"""Which built job a station takes next. A problem's candidates stay where its reference is cached."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain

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
        self._recent: dict[str, list[str]] = {}  # each station's problems, the latest first
        self._homes: dict[str, set[str]] = {}  # the inverse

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

    def best_among(self, stations: Collection[str]) -> str:
        """One that knows a waiting job's problem, else the first."""
        homes = (station for problem in self._by_problem for station in self._homes.get(problem, ()))
        return next((station for station in homes if station in stations), next(iter(stations)))

    def take(self, station: str) -> Ticket:
        """Of a problem that it knows, else of one that no station knows, else the oldest."""
        recent = self._recent.get(station, [])
        unknown = (each for each in self._by_problem if each not in self._homes)
        problem = next(chain((each for each in recent if each in self._by_problem), unknown), None)
        ticket = self._oldest() if problem is None or self.is_overdue else self._by_problem[problem][0]
        self.remove(ticket)
        self.forget(station)
        self._recent[station] = list(dict.fromkeys([ticket.problem, *recent]))[:_REMEMBERED_PROBLEMS]
        for each in self._recent[station]:
            self._homes.setdefault(each, set()).add(station)
        return ticket

    def forget(self, station: str) -> None:
        for problem in self._recent.pop(station, ()):
            self._homes[problem].remove(station)
            if not self._homes[problem]:
                del self._homes[problem]

    def _oldest(self) -> Ticket:
        return min((tickets[0] for tickets in self._by_problem.values()), key=lambda ticket: ticket.since)
