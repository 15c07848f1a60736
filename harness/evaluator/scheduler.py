"""Moves jobs from their build to a runner to their store, on one machine or on many."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from harness.core.errors import MachineError
from harness.core.result import Result, Status
from harness.evaluator.events import Activity, Finished, OnEvent, ignore
from harness.evaluator.executor import DeviceRunner, Executor, Outcome, RunnerAbsent, RunnerLost
from harness.evaluator.job import Job
from harness.evaluator.queues import Submission, Unbuilt
from harness.evaluator.runner_pool import RunnerPool, RunnerSlot
from harness.evaluator.store import KeepsReads, Store
from harness.languages.cuda.forecast import may_build_slowly

_WINDOW, _WINDOW_PER_RUNNER = 128, 16  # jobs in flight, which bounds the supervisor's memory
_MOST_LOSSES = 3  # a candidate may be what takes runners down
_SIGNAL_S = 0.1
_LEAVING_S = 2  # a runner that waits for another run's lock cannot be woken


class BuildAgain(Exception):
    """From a runner: the cases that are left need a new build, by no fault of the job or the runner."""


class Scheduler:
    """Thread-safe. Each case of a submitted job gets one row, unless it is cancelled or its future fails."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.retired: dict[str, str] = {}  # why, by runner
        self._lock = threading.RLock()
        self._storing = threading.Lock()
        self._closed = False
        self._submissions: dict[int, Submission] = {}
        self._unbuilt = Unbuilt()
        self._pools: defaultdict[str, RunnerPool] = defaultdict(RunnerPool)
        self._threads: list[threading.Thread] = []
        self._quiet = False
        # Python's exit would wait for a ThreadPoolExecutor's builds before anything could close this.
        self._builders: list[threading.Thread] = []
        self._to_build: SimpleQueue[tuple[Submission, bool] | None] = SimpleQueue()
        try:
            executor.start(self._add)
        except BaseException:
            Scheduler.close(self)
            raise

    @property
    def window(self) -> int:
        """How many jobs in flight keep everything busy."""
        runners = sum(len(pool.slots) for pool in list(self._pools.values()))
        return max(_WINDOW, _WINDOW_PER_RUNNER * runners + 2 * self.executor.builders)

    def runners(self) -> dict[str, bool]:
        """Whether each one that is in service is busy."""
        with self._lock:
            return {name: name in pool.busy for pool in self._pools.values() for name in pool.slots}

    def environment(self) -> dict[str, Any]:
        environment = self.executor.environment()
        notes = [f"{name} was retired: {why}" for name, why in dict(self.retired).items()]
        return environment | {"notes": [*environment.get("notes", ()), *notes]}

    def submit(self, job: Job, store: Store, on_event: OnEvent = ignore) -> Future[None]:
        """Never waits, so the caller keeps to `window`. The future ends once the last row is stored."""
        submission = Submission(job, store, on_event)
        submission.done.set_running_or_notify_cancel()
        with self._lock:
            if self._closed:
                raise MachineError("The evaluator has been closed.", "")
            self._submissions[id(job)] = submission
            self._unbuilt.queue.append(submission)
            self._dispatch()
        return submission.done

    def cancel(self, job: Job) -> None:
        """It gives no more rows, and its future ends soon."""
        job.abandon()
        self.executor.interrupt(job)
        with self._lock:
            if not (submission := self._submissions.get(id(job))):
                return
            in_pools = (pool.withdraw(submission) for pool in self._pools.values())
            if not (self._unbuilt.withdraw(submission) or any(in_pools)):
                return
            self._dispatch()
        self._finish(submission)

    def run(self, jobs: Iterable[Job], store: Store, on_event: OnEvent = ignore) -> None:
        """Submits jobs as there is room, and waits for them. A second call finds the judges warm.

        The jobs are one batch, so long builds may start ahead of their turn. `submit` alone keeps the order.
        """
        ended: SimpleQueue[Future[None]] = SimpleQueue()
        in_flight = 0
        for job in jobs:
            self.submit(job, store, on_event).add_done_callback(ended.put)
            if may_build_slowly(job.source):
                self._hurry(job)
            in_flight += 1
            while in_flight >= self.window or not ended.empty():
                _next(ended).result()
                in_flight -= 1
        for _ in range(in_flight):
            _next(ended).result()

    def close(self) -> None:
        """No row is stored after this begins, since it would say only that its worker was killed."""
        with self._storing:
            self._closed = True
        with self._lock:
            for slot in (slot for pool in self._pools.values() for slot in pool.slots.values()):
                slot.dismiss()
            for _ in self._builders:
                self._to_build.put(None)
        self.executor.close()
        for thread in self._builders:
            thread.join()
        deadline = time.monotonic() + _LEAVING_S
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))
        for submission in list(self._submissions.values()):
            self._finish(submission)

    def _hurry(self, job: Job) -> None:
        with self._lock:
            if submission := self._submissions.get(id(job)):
                self._unbuilt.hurry(submission)

    def _add(self, runner: DeviceRunner) -> None:
        slot = RunnerSlot(runner)
        with self._lock:
            if not self._closed:
                self._pools[runner.kind].add(slot)
                self.retired.pop(runner.name, None)
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                for _ in range(runner.capacity):
                    thread = threading.Thread(target=self._serve, args=(slot,), name=runner.name, daemon=True)
                    self._threads.append(thread)
                    thread.start()
                self._dispatch()

    def _dispatch(self) -> None:
        """Starts all that can start. Runs under the lock, after every change."""
        if self._closed:
            return
        quiet = [pool for pool in self._pools.values() if pool.needs_quiet and pool.has_work]
        others = [pool for pool in self._pools.values() if not pool.needs_quiet]
        self._quiet = self._quiet and bool(quiet)
        if self._quiet and not any(pool.busy for pool in quiet) and self._kept_waiting(others):
            self._quiet = False
            for submission in (submission for pool in quiet for submission in pool.waiting):
                submission.since = time.monotonic()
        is_due = any(pool.waiting.is_overdue for pool in quiet)
        if not (self._quiet or is_due):
            while self._unbuilt.queue and len(self._unbuilt.building) < self.executor.builders:
                if len(self._builders) <= len(self._unbuilt.building):
                    (thread := threading.Thread(target=self._serve_builds, daemon=True)).start()
                    self._builders.append(thread)
                self._to_build.put((self._unbuilt.start(self.executor.builders), len(self._submissions) == 1))
        # Until the builds have ended, the quiet cannot begin anyway.
        if not self._quiet and (self._unbuilt.building or not is_due):
            for pool in others:
                pool.start_jobs()
        if quiet and not self._unbuilt.building and not any(pool.busy for pool in others):
            self._quiet = True
            for pool in quiet:
                pool.start_jobs()

    def _kept_waiting(self, others: list[RunnerPool]) -> bool:
        return any(pool.slots and pool.waiting.is_overdue for pool in others)

    def _serve_builds(self) -> None:
        while (handed := self._to_build.get()) and not self._closed:
            self._build(*handed)
            del handed

    def _build(self, submission: Submission, alone: bool) -> None:
        kind, failure = None, None
        try:
            submission.on_event(Activity(submission.job.candidate, "building"))
            built = [] if submission.job.abandoned else self.executor.build(submission.job, alone)
            submission.on_event(Activity(submission.job.candidate, "waiting"))
            if isinstance(built, str):
                kind = built
            else:
                self._keep_all(submission, built)
        except BaseException as error:
            failure = error
        with self._lock:
            self._unbuilt.end(submission)
            if submission.job.abandoned:
                kind = None
            elif kind is not None:
                self._pools[kind].waiting.add(submission)
                self._watch_for_desertion(kind)
            self._dispatch()
        if kind is None:
            self._finish(submission, failure)

    def _serve(self, slot: RunnerSlot) -> None:
        while handed := slot.inbox.get():
            self._judge(slot, *handed)
            del handed  # or an idle runner would keep its last job

    def _judge(self, slot: RunnerSlot, submission: Submission, upcoming: list[Job]) -> None:
        failure, goes_back = None, False
        try:
            submission.on_event(Activity(submission.job.candidate, "judging"))
            if not submission.job.abandoned:
                self._keep_all(submission, slot.runner.judge(submission.job, upcoming))
        except RunnerLost as loss:
            submission.losses += not isinstance(loss, RunnerAbsent)
            return self._retire(slot, submission, str(loss))
        except BuildAgain:
            goes_back = True
        except BaseException as error:
            failure = error
        with self._lock:
            self._pools[slot.runner.kind].rest(slot)
            if goes_back:
                self._unbuilt.queue.appendleft(submission)
            self._dispatch()
        if not goes_back:
            self._finish(submission, failure)

    def _keep_all(self, submission: Submission, outcomes: Iterable[Outcome]) -> None:
        """A case leaves the job once it is stored, so that a retry neither loses nor doubles a row."""
        job, store = submission.job, submission.store
        try:
            for outcome in outcomes:
                result = outcome.result
                with self._storing:
                    if self._closed or job.abandoned:
                        return
                    if outcome.log:
                        submission.log = store.write_log(result.problem, result.solution, outcome.log)
                    if outcome.samples:
                        store.append_samples(result.key, outcome.samples)
                    if submission.log:
                        result = replace(result, log=submission.log)
                    if isinstance(store, KeepsReads):
                        store.append_reads(job.candidate, result, outcome.reads, outcome.problem_reads)
                    store.append(result)
                    job.cases = [case for case in job.cases if case.name != result.case]
                    submission.on_event(Finished(result))
        finally:
            getattr(outcomes, "close", lambda: None)()

    def _retire(self, slot: RunnerSlot, submission: Submission, why: str) -> None:
        name, kind = slot.runner.name, slot.runner.kind
        retried = submission.job.cases and submission.losses < _MOST_LOSSES
        with self._lock:
            if retried:
                self._pools[kind].waiting.add(submission)
            if self._pools[kind].slots.get(name) is slot:  # or another of its jobs has found out
                self.retired[name] = why
                self._pools[kind].retire(slot)
            self._watch_for_desertion(kind)
            self._dispatch()
        if not retried:
            message = f"{submission.losses} judges were lost while they held it; the last was {name}: {why}"
            try:
                self._keep_all(submission, fault_rows(submission.job, "judge_lost", message))
                self._finish(submission)
            except BaseException as error:
                self._finish(submission, error)

    def _watch_for_desertion(self, kind: str) -> None:
        pool = self._pools[kind]
        if not pool.slots and pool.deserted_since is None:
            since = pool.deserted_since = time.monotonic()
            timer = threading.Timer(self.executor.patience_s, self._give_up, (kind, since))
            timer.daemon = True
            timer.start()

    def _give_up(self, kind: str, since: float) -> None:
        with self._lock:
            if self._pools[kind].deserted_since != since:
                return
            stranded = list(self._pools.pop(kind).waiting)
            causes = "".join(f" {name}: {why}." for name, why in list(self.retired.items())[-4:])
        hint = "Finished rows are kept. Mend the device, then run again with --resume."
        for submission in stranded:
            self._finish(submission, MachineError(f"No judge is left for {kind}.{causes}", hint))

    def _finish(self, submission: Submission, failure: BaseException | None = None) -> None:
        with self._lock:
            if self._submissions.pop(id(submission.job), None) is None:
                return
        if self._closed:
            failure = MachineError("The evaluator was closed before the job ended.", "")
        try:
            self.executor.release(submission.job)
            if not self._closed:
                submission.on_event(Activity(submission.job.candidate, "done"))
        except BaseException as error:
            failure = failure or error
        if failure:
            submission.done.set_exception(failure)
        else:
            submission.done.set_result(None)


def _next(ended: SimpleQueue[Future[None]]) -> Future[None]:
    """A wait with no end would sleep through a signal that another thread receives."""
    while True:
        with contextlib.suppress(Empty):
            return ended.get(timeout=_SIGNAL_S)


def fault_rows(job: Job, reason: str, message: str) -> list[Outcome]:
    """A harness_error for each case that is left."""
    fields: dict[str, Any] = {"reason": reason, "message": message, **job.identity()}
    return [
        Outcome(Result(case=case.name, device="none", status=Status.HARNESS_ERROR, **fields))
        for case in job.cases
    ]
