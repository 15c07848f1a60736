"""What the scheduler asks of the place where work is done: this machine, or a cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from harness.core.reads import Reads
from harness.core.result import Result
from harness.evaluator.job import Job


@dataclass(frozen=True)
class Outcome:
    """One row on its way to a store. `log` is what the job has printed since its last row.

    `reads` are the files that the candidate and its builds read, and `problem_reads` those of the reference.
    """

    result: Result
    samples: Mapping[str, Any] | None = None
    log: str = ""
    reads: Reads = field(default_factory=dict)
    problem_reads: Reads = field(default_factory=dict)


class RunnerLost(Exception):
    """A runner is gone or broken, by no fault of the candidate. Its work moves to another."""


class RunnerAbsent(RunnerLost):
    """It was gone before it got the job, so the job cannot be what took it down."""


class DeviceRunner(Protocol):
    """Judges on one device, with a thread for each of up to `capacity` jobs."""

    name: str
    kind: str  # a job goes to any runner of the kind that its build names
    capacity: int
    needs_quiet: bool  # it times on the cores that everything else uses, so all that waits for it

    def judge(self, job: Job, upcoming: Sequence[Job]) -> Iterator[Outcome]:
        """A row for each of `job.cases`, or RunnerLost. `upcoming` will probably come here next."""


class Executor(Protocol):
    @property
    def builders(self) -> int:
        """How many builds may run at once, now."""

    @property
    def patience_s(self) -> float:
        """How long jobs wait for a new runner once the last of their kind is lost."""

    def start(self, add: Callable[[DeviceRunner], None]) -> None:
        """Hands over the runners. More may be added later, from any thread."""

    def build(self, job: Job, alone: bool) -> str | list[Outcome]:
        """The kind of runner that the job needs, or all its rows. Called from many threads.

        A job that is `alone` has no other in flight, and someone may be waiting for it.
        """

    def interrupt(self, job: Job) -> None:
        """Ends the work on an abandoned job soon. Called from any thread."""

    def release(self, job: Job) -> None:
        """The job is over, however it ended."""

    def environment(self) -> dict[str, Any]:
        """For run.json."""

    def close(self) -> None:
        """Ends all work, and wakes every thread that waits for some."""
