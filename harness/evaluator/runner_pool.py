"""The runners of one kind, and who takes which job. No step looks at every runner."""

from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue

from harness.evaluator.executor import DeviceRunner
from harness.evaluator.job import Job
from harness.evaluator.queues import Submission, Waiting

AHEAD = 2  # a CUDA context takes about as long to make as a small candidate to judge


@dataclass(eq=False)
class RunnerSlot:
    """A runner, what its threads are handed, and the jobs that it means to take next."""

    runner: DeviceRunner
    inbox: SimpleQueue[tuple[Submission, list[Job]] | None] = field(default_factory=SimpleQueue)
    claimed: deque[Submission] = field(default_factory=deque)
    running: int = 0

    @property
    def has_room(self) -> bool:
        return self.running < self.runner.capacity

    def dismiss(self) -> None:
        """Its threads end, after the jobs that they have been handed."""
        for _ in range(self.runner.capacity):
            self.inbox.put(None)


class RunnerPool:
    """Not thread-safe. Slots are held by their runner's name."""

    def __init__(self) -> None:
        self.needs_quiet = False
        self.waiting = Waiting()
        self.slots: dict[str, RunnerSlot] = {}
        self.busy: set[str] = set()
        self.deserted_since: float | None = None  # it has had jobs and no runner
        self._idle: dict[str, RunnerSlot] = {}
        self._roomy: dict[str, RunnerSlot] = {}  # at work, and with room for more
        self._resuming: dict[str, RunnerSlot] = {}  # a job has ended there, and claims come first
        self._claiming: dict[str, RunnerSlot] = {}

    @property
    def has_work(self) -> bool:
        return bool(self.busy or self.waiting or self._claiming)

    def add(self, slot: RunnerSlot) -> None:
        self.slots[slot.runner.name] = self._idle[slot.runner.name] = slot
        self.needs_quiet, self.deserted_since = slot.runner.needs_quiet, None

    def rest(self, slot: RunnerSlot) -> None:
        slot.running -= 1
        if self.slots.get(name := slot.runner.name) is slot:
            if not slot.running:
                self.busy.discard(name)
            self._roomy.pop(name, None)
            self._resuming[name] = slot

    def retire(self, slot: RunnerSlot) -> None:
        name = slot.runner.name
        self.busy.discard(name)
        del self.slots[name]
        slot.dismiss()
        for slots in (self._claiming, self._roomy, self._resuming):
            slots.pop(name, None)
        self.waiting.forget(name)
        for submission in slot.claimed:
            self.waiting.add(submission)

    def withdraw(self, submission: Submission) -> bool:
        """False if it is not here, or is being judged."""
        if submission in self.waiting:
            self.waiting.remove(submission)
            return True
        slot = next((slot for slot in self._claiming.values() if submission in slot.claimed), None)
        return bool(slot and self._unclaim(slot, submission))

    def start_jobs(self) -> None:
        """Every idle runner gets a job before any gets a second. One with room takes a claim over."""
        starting: list[tuple[RunnerSlot, Submission]] = []

        def start(slot: RunnerSlot, submission: Submission) -> None:
            starting.append((slot, submission))
            slot.running += 1
            self._place(slot)

        while self._resuming:
            self._place(slot := self._resuming.popitem()[1])
            while slot.claimed and slot.has_room:
                start(slot, self._unclaim(slot, slot.claimed[0]))
        while (self._idle or self._roomy) and self.waiting:
            name = self.waiting.best_among(self._idle) if self._idle else next(iter(self._roomy))
            start(self.slots[name], self.waiting.take(name))
        while (free := self._idle or self._roomy) and self._claiming:
            other = next(iter(self._claiming.values()))
            start(next(reversed(free.values())), self._unclaim(other, other.claimed[-1]))
        for slot, submission in starting:
            name = slot.runner.name
            while len(slot.claimed) < AHEAD and self.waiting:
                slot.claimed.append(self.waiting.take(name))
                self._claiming[name] = slot
            self.busy.add(name)
            slot.inbox.put((submission, [each.job for each in slot.claimed]))

    def _place(self, slot: RunnerSlot) -> None:
        self._idle.pop(name := slot.runner.name, None)
        self._roomy.pop(name, None)
        if slot.has_room:
            (self._roomy if slot.running else self._idle)[name] = slot

    def _unclaim(self, slot: RunnerSlot, submission: Submission) -> Submission:
        slot.claimed.remove(submission)
        if not slot.claimed:
            del self._claiming[slot.runner.name]
        return submission
