"""Where a job's rows go."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from harness.core.reads import Reads
from harness.core.records import Candidate
from harness.core.result import Result

_LOG_CHARS = 2**15


class Store(Protocol):
    """Calls come from several threads, but one at a time. A log's place is returned, if it has one."""

    def append(self, result: Result) -> None: ...

    def append_samples(self, key: tuple[str, str, str], samples: Mapping[str, Any]) -> None: ...

    def write_log(self, problem: str, solution: str, text: str) -> str | None: ...


@runtime_checkable
class KeepsReads(Protocol):
    """A store that also wants to know which files a row came from. It is told just before the row."""

    def append_reads(
        self, candidate: Candidate, result: Result, reads: Reads, problem_reads: Reads
    ) -> None: ...


@dataclass
class MemoryStore:
    """Takes a job's output in place of a run folder. `samples` are the last timed case's."""

    results: list[Result] = field(default_factory=list)
    samples: Mapping[str, Any] = field(default_factory=dict)
    log: str = ""

    def append(self, result: Result) -> None:
        self.results.append(result)

    def append_samples(self, key: tuple[str, str, str], samples: Mapping[str, Any]) -> None:
        self.samples = samples

    def write_log(self, problem: str, solution: str, text: str) -> None:
        self.log = f"{self.log}{text}\n"[-_LOG_CHARS:]
