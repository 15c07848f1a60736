"""Which job is built next, and which built job a runner takes next."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain

from harness.evaluator.events import OnEvent
from harness.evaluator.job import Job
from harness.evaluator.store import Store

LONGEST_WAIT_S = 30  # after which a job goes first, whatever is cached
_REMEMBERED_PROBLEMS = 4


@dataclass(eq=False)
class Submission:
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


class Unbuilt:
    """The jobs that wait for a builder, and those that have one. Not thread-safe.

    A long build that starts last keeps a whole batch waiting, so such jobs may go ahead of their turn. They
    get at most half of the builders that way. The others keep to the order, so rows keep coming.
    """

    def __init__(self) -> None:
        self.queue: deque[Submission] = deque()
        self.building: set[Submission] = set()
        self._long: deque[Submission] = deque()  # a part of `queue`
        self._ahead: set[Submission] = set()  # a part of `building`

    def hurry(self, submission: Submission) -> None:
        if submission in self.queue:
            self._long.append(submission)

    def withdraw(self, submission: Submission) -> bool:
        """False if it does not wait here."""
        if submission not in self.queue:
            return False
        self.queue.remove(submission)
        if submission in self._long:
            self._long.remove(submission)
        return True

    def start(self, builders: int) -> Submission:
        submission = self.queue[0]
        if self._long and len(self._ahead) < builders // 2:
            self._ahead.add(submission := self._long[0])
        self.withdraw(submission)
        self.building.add(submission)
        return submission

    def end(self, submission: Submission) -> None:
        self.building.remove(submission)
        self._ahead.discard(submission)


class Waiting:
    """The jobs for one kind of runner, by problem. Not thread-safe.

    A problem's candidates stay where its reference is cached.
    """

    def __init__(self) -> None:
        self._by_problem: dict[str, deque[Submission]] = {}
        self._recent: dict[str, list[str]] = {}  # each runner's problems, the latest first
        self._homes: dict[str, set[str]] = {}  # the inverse

    def __bool__(self) -> bool:
        return bool(self._by_problem)

    def __iter__(self) -> Iterator[Submission]:
        return (submission for submissions in self._by_problem.values() for submission in submissions)

    @property
    def is_overdue(self) -> bool:
        return bool(self) and time.monotonic() - self._oldest().since > LONGEST_WAIT_S

    def add(self, submission: Submission) -> None:
        submission.since = time.monotonic()
        self._by_problem.setdefault(submission.problem, deque()).append(submission)

    def remove(self, submission: Submission) -> None:
        self._by_problem[submission.problem].remove(submission)
        if not self._by_problem[submission.problem]:
            del self._by_problem[submission.problem]

    def best_among(self, runners: Collection[str]) -> str:
        """One that knows a waiting job's problem, else the first."""
        homes = (runner for problem in self._by_problem for runner in self._homes.get(problem, ()))
        return next((runner for runner in homes if runner in runners), next(iter(runners)))

    def take(self, runner: str) -> Submission:
        """Of a problem that it knows, else of one that no runner knows, else the oldest."""
        recent = self._recent.get(runner, [])
        unknown = (each for each in self._by_problem if each not in self._homes)
        problem = next(chain((each for each in recent if each in self._by_problem), unknown), None)
        submission = self._oldest() if problem is None or self.is_overdue else self._by_problem[problem][0]
        self.remove(submission)
        self.forget(runner)
        self._recent[runner] = list(dict.fromkeys([submission.problem, *recent]))[:_REMEMBERED_PROBLEMS]
        for each in self._recent[runner]:
            self._homes.setdefault(each, set()).add(runner)
        return submission

    def forget(self, runner: str) -> None:
        for problem in self._recent.pop(runner, ()):
            self._homes[problem].remove(runner)
            if not self._homes[problem]:
                del self._homes[problem]

    def _oldest(self) -> Submission:
        return min(
            (submissions[0] for submissions in self._by_problem.values()),
            key=lambda submission: submission.since,
        )
