"""The stations of one kind, and who takes which job. No step looks at every station."""

from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue

from harness.engine.job import Job
from harness.engine.queues import Ticket, Waiting
from harness.engine.stages import Station

_AHEAD = 2  # a CUDA context takes about as long to make as a small candidate to judge


@dataclass(eq=False)
class Seat:
    """A station, what its thread is handed, and the jobs that it means to take next."""

    station: Station
    inbox: SimpleQueue[tuple[Ticket, list[Job]] | None] = field(default_factory=SimpleQueue)
    claimed: deque[Ticket] = field(default_factory=deque)


class Crew:
    """Not thread-safe. Seats are held by their station's name."""

    def __init__(self) -> None:
        self.needs_quiet = False
        self.waiting = Waiting()
        self.seats: dict[str, Seat] = {}
        self.busy: set[str] = set()
        self.deserted_since: float | None = None  # it has had jobs and no station
        self._idle: dict[str, Seat] = {}
        self._resuming: list[Seat] = []  # idle too, but with claims
        self._claiming: dict[str, Seat] = {}

    @property
    def has_work(self) -> bool:
        return bool(self.busy or self.waiting or self._claiming)

    def add(self, seat: Seat) -> None:
        self.seats[seat.station.name] = self._idle[seat.station.name] = seat
        self.needs_quiet, self.deserted_since = seat.station.needs_quiet, None

    def rest(self, seat: Seat) -> None:
        self.busy.discard(seat.station.name)
        self._resuming.append(seat)

    def retire(self, seat: Seat) -> None:
        name = seat.station.name
        self.busy.discard(name)
        del self.seats[name]
        self._claiming.pop(name, None)
        self.waiting.forget(name)
        for ticket in seat.claimed:
            self.waiting.add(ticket)

    def withdraw(self, ticket: Ticket) -> bool:
        """False if it is not here, or is being judged."""
        if ticket in self.waiting:
            self.waiting.remove(ticket)
            return True
        seat = next((seat for seat in self._claiming.values() if ticket in seat.claimed), None)
        return bool(seat and self._unclaim(seat, ticket))

    def start_jobs(self) -> None:
        """Every idle station gets a job before any claims more. One with nothing to do takes a claim over."""
        starting: list[tuple[Seat, Ticket]] = []
        while self._resuming:
            if (seat := self._resuming.pop()).claimed:
                starting.append((seat, self._unclaim(seat, seat.claimed[0])))
            else:
                self._idle[seat.station.name] = seat
        while self._idle and self.waiting:
            name = self.waiting.best_among(self._idle)
            starting.append((self._idle.pop(name), self.waiting.take(name)))
        while self._idle and self._claiming:
            other = next(iter(self._claiming.values()))
            starting.append((self._idle.popitem()[1], self._unclaim(other, other.claimed[-1])))
        for seat, ticket in starting:
            name = seat.station.name
            while len(seat.claimed) < _AHEAD and self.waiting:
                seat.claimed.append(self.waiting.take(name))
                self._claiming[name] = seat
            self.busy.add(name)
            seat.inbox.put((ticket, [each.job for each in seat.claimed]))

    def _unclaim(self, seat: Seat, ticket: Ticket) -> Ticket:
        seat.claimed.remove(ticket)
        if not seat.claimed:
            del self._claiming[seat.station.name]
        return ticket
