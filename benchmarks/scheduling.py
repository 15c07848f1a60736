"""What scheduling and storing cost by themselves: `python benchmarks/scheduling.py`.

The real scheduler writes a real run folder, with a log and samples for each row. Building and judging are
replaced by a stand-in that answers at once. Each size runs in the same process, one after the other.
Then one client streams jobs through a real service. They fail before they need a worker or a judge.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from _common import begin, make_parser, report, unused
from _service import service_client

from harness.core.records import Candidate, Case, Problem
from harness.core.result import Result, Status
from harness.core.settings import Settings
from harness.evaluator.executor import DeviceRunner, Outcome
from harness.evaluator.job import Job
from harness.evaluator.scheduler import Scheduler
from harness.results.run_folder import RunFolder

_PROBLEMS = 250
_SAMPLES = {"reference_us": [[12.345] * 15] * 5, "candidate_us": [[10.123] * 15] * 5}


class InstantRunner:
    kind, capacity, needs_quiet = "cuda", 1, False

    def __init__(self, name: str) -> None:
        self.name = name

    def judge(self, job: Job, upcoming: Sequence[Job]) -> Iterator[Outcome]:
        for case in job.cases:
            result = Result(case=case.name, device=self.name, status=Status.PASS, **job.identity())
            yield Outcome(result, _SAMPLES, "Seconds in the worker: load 0.01")


class InstantExecutor:
    patience_s = 0.0

    def __init__(self, runners: int) -> None:
        self.builders = 16
        self._runners = runners

    def start(self, add: Callable[[DeviceRunner], None]) -> None:
        for index in range(self._runners):
            add(InstantRunner(f"cuda:{index}"))

    def build(self, job: Job, alone: bool) -> str:
        return "cuda"

    def interrupt(self, job: Job) -> None: ...

    def release(self, job: Job) -> None: ...

    def environment(self) -> dict[str, Any]:
        return {}

    def close(self) -> None: ...


def results_a_second(count: int, runners: int, path: Path) -> float:
    problems = [
        Problem(f"p{n}", Path("reference.py"), (Case(),), Settings(), str(n)) for n in range(_PROBLEMS)
    ]
    candidates = (Candidate(problems[n * _PROBLEMS // count], f"s{n}", Path("s.py")) for n in range(count))
    started = time.monotonic()
    folder = RunFolder.create(path, {}, {})
    with contextlib.closing(Scheduler(InstantExecutor(runners))) as scheduler:
        scheduler.run((Job(each, [Case()]) for each in candidates), folder, lambda event: None)
    folder.close("finished")
    seconds = time.monotonic() - started
    if sum(1 for _ in folder.results()) != count:
        sys.exit(f"{path} does not hold {count} results.")
    return count / seconds


def jobs_a_second(count: int, folder: Path) -> float:
    folder.mkdir()
    with service_client(folder) as client:
        if not client:
            sys.exit(f"The service did not start. See {folder / 'log'}.")
        started = time.monotonic()
        tasks = (
            (f"no_model = {n * _PROBLEMS // count}", f"class ModelNew: ...  # {n}") for n in range(count)
        )
        return sum(1 for _ in client.evaluate_many(tasks)) / (time.monotonic() - started)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--results", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    parser.add_argument("--runners", type=int, nargs="+", default=[8, 1000])
    parser.add_argument("--service-jobs", type=int, nargs="+", default=[2000, 10_000])
    args = parser.parse_args()
    work, _ = begin(args)
    summary = {
        f"results a second on {runners} runners": {
            count: results_a_second(count, runners, unused(work / f"{runners}-{count}"))
            for count in args.results
        }
        for runners in args.runners
    }
    summary["jobs a second through the service"] = {
        count: jobs_a_second(count, unused(work / f"service-{count}")) for count in args.service_jobs
    }
    report(summary, {}, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
