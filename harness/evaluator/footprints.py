"""How much of a GPU's memory a job will want. A wrong guess costs only time: the row is then judged alone."""

import contextlib
import math
import threading
from dataclasses import asdict, replace

from harness.core.records import digest
from harness.core.result import Finding
from harness.evaluator.job import Job
from harness.evaluator.self_timing import reference_may_time_itself
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.protocol.judge import KEPT_SHARE_OF_MEMORY
from harness.protocol.worker import WeighCall

_USABLE_SHARE = 0.9
_CONTEXT_BYTES = 2 * 2**30  # a judge's and a worker's, with their libraries and the buffers that flush L2
_LIVE_COPIES, _KEPT_COPIES = 5, 25  # of a call's tensors: those at work, and the trials that are kept
_UNKNOWN_PART = 0.25
_WEIGHING_S = 10
_REMEMBERED = 4096


class Footprints:
    """Thread-safe. Each case is weighed once, by a call of its reference on tensors without values."""

    def __init__(self, session: Session, memory_bytes: int) -> None:
        self._session = session
        self._memory_bytes = memory_bytes
        self._known: dict[str, tuple[threading.Lock, list[float]]] = {}
        self._changing = threading.Lock()

    def part_for(self, job: Job) -> float:
        """Infinite for a job that needs the GPU alone."""
        problem = job.candidate.problem
        is_usual = job.purpose == "judge" and not (problem.is_script or problem.settings.sanitize)
        if not is_usual or reference_may_time_itself(problem):
            return math.inf
        key = digest(problem.content_hash, [asdict(job.setup(case, "meta")) for case in job.cases])
        with self._changing:
            if len(self._known) >= _REMEMBERED:
                del self._known[next(iter(self._known))]
            weighing, found = self._known.setdefault(key, (threading.Lock(), []))
        with weighing:
            if not found:
                found.append(self._weigh(job))
        return found[0]

    def _weigh(self, job: Job) -> float:
        stand_in = replace(job, builds=[], log=[], workers=[], kernel_folder=None, inductor_folder=None)
        part = 0.0
        with contextlib.closing(Worker(self._session, stand_in, "meta")) as worker:
            try:
                worker.await_ready()
                (link := worker.link()).allow(_WEIGHING_S)
                for case in job.cases:
                    weighed = link.ask("build", WeighCall(job.setup(case, "meta"), self._session.capability))
                    part = max(part, self._part(weighed.peak_bytes), 0 if weighed.finished else _UNKNOWN_PART)
            except Finding:
                return max(part, _UNKNOWN_PART)
        return part

    def _part(self, peak_bytes: int) -> float:
        kept = min(_KEPT_COPIES * peak_bytes, KEPT_SHARE_OF_MEMORY * self._memory_bytes)
        return (_CONTEXT_BYTES + kept + _LIVE_COPIES * peak_bytes) / (_USABLE_SHARE * self._memory_bytes)
