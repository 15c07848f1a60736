"""Moves jobs from their build to a station to their store, on one machine or on many."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

from harness.core.errors import MachineError
from harness.core.result import Result, Status
from harness.engine.events import Activity, Finished, OnEvent
from harness.engine.job import Job
from harness.engine.queues import Ticket, Waiting
from harness.engine.stages import Outcome, Stages, Station, StationLost
from harness.engine.store import Store

_WINDOW, _WINDOW_PER_STATION = 128, 16  # jobs in flight, which bounds the supervisor's memory
_AHEAD = 2  # a CUDA context takes about as long to make as a small candidate to judge
_MOST_LOSSES = 3  # a candidate may be what takes stations down
_MOST_BUILDERS = 4096
_LEAVING_S = 2  # a station that waits for another run's lock cannot be woken


@dataclass(eq=False)
class _Seat:
    """A station, and the thread that drives it."""

    station: Station
    inbox: SimpleQueue[tuple[Ticket, list[Job]] | None] = field(default_factory=SimpleQueue)
    claimed: deque[Ticket] = field(default_factory=deque)
    busy: bool = False


class Scheduler:
    """Thread-safe. Each case of a submitted job gets one row, unless it is cancelled or its future fails."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.retired: dict[str, str] = {}  # why, by station
        self._lock = threading.RLock()
        self._storing = threading.Lock()
        self._closed = False
        self._tickets: dict[int, Ticket] = {}
        self._unbuilt: deque[Ticket] = deque()
        self._building = 0
        self._waiting: defaultdict[str, Waiting] = defaultdict(Waiting)
        self._seats: list[_Seat] = []
        self._threads: list[threading.Thread] = []
        self._deserted: dict[str, float] = {}  # since when a kind has had jobs and no station
        self._quiet = False
        self._pool = ThreadPoolExecutor(_MOST_BUILDERS)
        try:
            stages.start(self._add)
        except BaseException:
            self.close()
            raise

    @property
    def window(self) -> int:
        """How many jobs in flight keep everything busy."""
        return max(_WINDOW, _WINDOW_PER_STATION * len(self._seats) + 2 * self.stages.builders)

    def stations(self) -> dict[str, bool]:
        """Whether each one that is in service is busy."""
        with self._lock:
            return {seat.station.name: seat.busy for seat in self._seats}

    def environment(self) -> dict[str, Any]:
        environment = self.stages.environment()
        notes = [f"{name} was retired: {why}" for name, why in dict(self.retired).items()]
        return environment | {"notes": [*environment.get("notes", ()), *notes]}

    def submit(self, job: Job, store: Store, on_event: OnEvent) -> Future[None]:
        """Never waits, so the caller keeps to `window`. The future ends once the last row is stored."""
        ticket = Ticket(job, store, on_event)
        ticket.done.set_running_or_notify_cancel()
        with self._lock:
            if self._closed:
                raise MachineError("The pipeline has been closed.", "")
            self._tickets[id(job)] = ticket
            self._unbuilt.append(ticket)
            self._dispatch()
        return ticket.done

    def cancel(self, job: Job) -> None:
        """It gives no more rows, and its future ends soon."""
        job.abandon()
        self.stages.interrupt(job)
        with self._lock:
            ticket = self._tickets.get(id(job))
            queues: list[Waiting | deque[Ticket]] = [self._unbuilt, *self._waiting.values()]
            queues += [seat.claimed for seat in self._seats]
            if not ticket or (queue := next((each for each in queues if ticket in each), None)) is None:
                return
            queue.remove(ticket)
            self._dispatch()
        self._finish(ticket)

    def run(self, jobs: Iterable[Job], store: Store, on_event: OnEvent) -> None:
        """Submits jobs as there is room, and waits for them. A second call finds the judges warm."""
        ended: SimpleQueue[Future[None]] = SimpleQueue()
        in_flight = 0
        for job in jobs:
            self.submit(job, store, on_event).add_done_callback(ended.put)
            in_flight += 1
            while in_flight >= self.window or not ended.empty():
                ended.get().result()
                in_flight -= 1
        for _ in range(in_flight):
            ended.get().result()

    def close(self) -> None:
        """No row is stored after this begins, since it would say only that its worker was killed."""
        with self._storing:
            self._closed = True
        with self._lock:
            for seat in self._seats:
                seat.inbox.put(None)
        self.stages.close()
        self._pool.shutdown(cancel_futures=True)
        deadline = time.monotonic() + _LEAVING_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for ticket in list(self._tickets.values()):
            self._finish(ticket)

    def _add(self, station: Station) -> None:
        seat = _Seat(station)
        thread = threading.Thread(target=self._serve, args=(seat,), name=station.name, daemon=True)
        with self._lock:
            if not self._closed:
                self._seats.append(seat)
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                self._deserted.pop(station.kind, None)
                self.retired.pop(station.name, None)
                thread.start()
                self._dispatch()

    def _dispatch(self) -> None:
        """Starts all that can start. Runs under the lock, after every change."""
        if self._closed:
            return
        quiet = [seat for seat in self._seats if seat.station.needs_quiet]
        others = [seat for seat in self._seats if not seat.station.needs_quiet]
        wants_quiet = [self._waiting[seat.station.kind] for seat in quiet if self._has_work(seat)]
        self._quiet = self._quiet and bool(wants_quiet)
        if not (self._quiet or any(waiting.is_overdue for waiting in wants_quiet)):
            while self._unbuilt and self._building < self.stages.builders:
                self._building += 1
                self._pool.submit(self._build, self._unbuilt.popleft(), len(self._tickets) == 1)
            self._seat_jobs(others)
        elif self._quiet and not any(seat.busy for seat in quiet) and self._others_are_overdue(others):
            self._quiet = False
            for ticket in (ticket for waiting in wants_quiet for ticket in waiting):
                ticket.since = time.monotonic()
            return self._dispatch()
        if wants_quiet and not self._building and not any(seat.busy for seat in others):
            self._quiet = True
            self._seat_jobs(quiet)

    def _has_work(self, seat: _Seat) -> bool:
        return seat.busy or bool(seat.claimed or self._waiting[seat.station.kind])

    def _others_are_overdue(self, others: list[_Seat]) -> bool:
        return any(self._waiting[seat.station.kind].is_overdue for seat in others)

    def _seat_jobs(self, seats: list[_Seat]) -> None:
        """Every idle station gets a job before any claims more. One with nothing to do takes a claim over."""
        idle = [seat for seat in seats if not seat.busy]
        idle.sort(key=lambda seat: not self._waiting[seat.station.kind].knows_work(seat.station.name))
        starting, fullest = [], [seat for seat in seats if seat.claimed and seat.busy]
        for seat in idle:
            if seat.claimed:
                starting.append((seat, seat.claimed.popleft()))
            elif waiting := self._waiting[seat.station.kind]:
                starting.append((seat, waiting.take(seat.station.name)))
            elif other := next(
                (s for s in fullest if s.claimed and s.station.kind == seat.station.kind), None
            ):
                starting.append((seat, other.claimed.pop()))
        for seat, ticket in starting:
            while len(seat.claimed) < _AHEAD and (waiting := self._waiting[seat.station.kind]):
                seat.claimed.append(waiting.take(seat.station.name))
            seat.busy = True
            seat.inbox.put((ticket, [each.job for each in seat.claimed]))

    def _build(self, ticket: Ticket, alone: bool) -> None:
        kind, failure = None, None
        try:
            ticket.on_event(Activity(ticket.job.candidate, "building"))
            built = [] if ticket.job.abandoned else self.stages.build(ticket.job, alone)
            ticket.on_event(Activity(ticket.job.candidate, "waiting"))
            if isinstance(built, str):
                kind = built
            else:
                self._keep_all(ticket, built)
        except BaseException as error:
            failure = error
        if kind is None:
            self._finish(ticket, failure)
        with self._lock:
            self._building -= 1
            if kind is not None:
                self._queue(ticket, kind)
            self._dispatch()

    def _queue(self, ticket: Ticket, kind: str) -> None:
        self._waiting[kind].add(ticket)
        self._watch_for_desertion(kind)

    def _serve(self, seat: _Seat) -> None:
        while handed := seat.inbox.get():
            if not self._judge(seat, *handed):
                return
            del handed  # or an idle station would keep its last job

    def _judge(self, seat: _Seat, ticket: Ticket, upcoming: list[Job]) -> bool:
        """False if that was the end of the station."""
        failure = None
        try:
            ticket.on_event(Activity(ticket.job.candidate, "judging"))
            if not ticket.job.abandoned:
                self._keep_all(ticket, seat.station.judge(ticket.job, upcoming))
        except StationLost as loss:
            self._retire(seat, ticket, str(loss))
            return False
        except BaseException as error:
            failure = error
        with self._lock:
            seat.busy = False
            self._dispatch()
        self._finish(ticket, failure)
        return True

    def _keep_all(self, ticket: Ticket, outcomes: Iterable[Outcome]) -> None:
        """A case leaves the job once it is stored, so that a retry neither loses nor doubles a row."""
        job, store = ticket.job, ticket.store
        try:
            for outcome in outcomes:
                result = outcome.result
                with self._storing:
                    if self._closed or job.abandoned:
                        return
                    if outcome.log:
                        ticket.log = store.write_log(result.problem, result.solution, outcome.log)
                    if outcome.samples:
                        store.append_samples(result.key, outcome.samples)
                    store.append(result := replace(result, log=ticket.log) if ticket.log else result)
                    job.cases = [case for case in job.cases if case.name != result.case]
                    ticket.on_event(Finished(result))
        finally:
            getattr(outcomes, "close", lambda: None)()

    def _retire(self, seat: _Seat, ticket: Ticket, why: str) -> None:
        name, kind = seat.station.name, seat.station.kind
        ticket.losses += 1
        retried = ticket.job.cases and ticket.losses < _MOST_LOSSES
        with self._lock:
            self.retired[name] = why
            self._seats.remove(seat)
            self._waiting[kind].forget(name)
            for each in [*([ticket] if retried else []), *seat.claimed]:
                self._waiting[kind].add(each)
            self._watch_for_desertion(kind)
            self._dispatch()
        if not retried:
            message = f"{ticket.losses} judges were lost while they held it; the last was {name}: {why}"
            try:
                self._keep_all(ticket, fault_rows(ticket.job, "judge_lost", message))
                self._finish(ticket)
            except BaseException as error:
                self._finish(ticket, error)

    def _watch_for_desertion(self, kind: str) -> None:
        if kind not in self._deserted and all(seat.station.kind != kind for seat in self._seats):
            since = self._deserted[kind] = time.monotonic()
            timer = threading.Timer(self.stages.patience_s, self._give_up, (kind, since))
            timer.daemon = True
            timer.start()

    def _give_up(self, kind: str, since: float) -> None:
        with self._lock:
            if self._deserted.get(kind) != since:
                return
            del self._deserted[kind]
            stranded = list(self._waiting.pop(kind, ()))
            causes = "".join(f" {name}: {why}." for name, why in list(self.retired.items())[-4:])
        hint = "Finished rows are kept. Mend the device, then run again with --resume."
        for ticket in stranded:
            self._finish(ticket, MachineError(f"No judge is left for {kind}.{causes}", hint))

    def _finish(self, ticket: Ticket, failure: BaseException | None = None) -> None:
        with self._lock:
            if self._tickets.pop(id(ticket.job), None) is None:
                return
        if self._closed:
            failure = MachineError("The pipeline was closed before the job ended.", "")
        try:
            self.stages.release(ticket.job)
            if not self._closed:
                ticket.on_event(Activity(ticket.job.candidate, "done"))
        except BaseException as error:
            failure = failure or error
        if failure:
            ticket.done.set_exception(failure)
        else:
            ticket.done.set_result(None)


def fault_rows(job: Job, reason: str, message: str) -> list[Outcome]:
    """A harness_error for each case that is left."""
    fields: dict[str, Any] = {"reason": reason, "message": message, **job.identity()}
    return [
        Outcome(Result(case=case.name, device="none", status=Status.HARNESS_ERROR, **fields))
        for case in job.cases
    ]
