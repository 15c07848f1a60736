"""Guesses whether code times its own kernels. That decides only when it gets the GPU alone."""

import contextlib
import re
from collections.abc import Iterator

from harness.core.errors import UsageError
from harness.core.records import Problem
from harness.core.text import read_source
from harness.evaluator.job import Job
from harness.formats.helpers import helpers_of

# Such code may choose its kernels by timing them where a worker cannot notice, and badly beside other jobs.
_TIMES_ITSELF = re.compile(
    r"cudnn\.benchmark\s*=\s*[^F\s]|benchmark\s*=\s*True|cudnnFind|utils\.benchmark|torch\.Event"
    r"|[eE]ventElapsedTime|get_elapsed_time|event_elapsed_time|globaltimer|clock64"
    r"|perf_counter|monotonic|timeit|datetime|\btime(?:_ns)?\(|from time import"
    r"|chrono|clock_gettime|gettimeofday"
)
_TUNES = re.compile(r"autotune|torch\.compile")  # a worker notices these, but a judge does not


def may_time_itself(job: Job) -> bool:
    return any(map(_TIMES_ITSELF.search, _code_of(job)))


def reference_may_time_itself(problem: Problem) -> bool:
    with contextlib.suppress(UsageError):  # its judge will say so
        text = problem.source or read_source(problem.reference)
        return bool(_TUNES.search(text) or _TIMES_ITSELF.search(text))
    return False


def _code_of(job: Job) -> Iterator[str]:
    yield job.source
    for path in helpers_of(job.candidate.path, job.source):
        with contextlib.suppress(UsageError):  # it has gone since
            yield read_source(path)
