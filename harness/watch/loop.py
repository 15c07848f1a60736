"""Takes each save through the evaluator, on processes that stay up."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from harness.core.errors import UsageError
from harness.core.reads import UNSETTLED, Reads, record
from harness.core.records import Candidate
from harness.core.result import Result
from harness.evaluator.evaluator import Evaluator
from harness.evaluator.events import Activity, Event, Finished
from harness.evaluator.job import Job, read_job
from harness.results.run_folder import RunFolder, log_folder
from harness.watch.files import Files, Snapshot
from harness.watch.history import Gain, History, Save
from harness.watch.journal import SAVES, Journal
from harness.watch.target import Target


@dataclass(frozen=True)
class Row:
    result: Result
    over_last: Gain | None
    over_best: Gain | None


@dataclass
class Judged:
    """`prepare_s` is its import and builds. Both times count from when the save was taken up."""

    save: Save
    rows: list[Row] = field(default_factory=list)
    prepare_s: float = 0.0
    total_s: float = 0.0


class View(Protocol):
    def ready(self, environment: dict[str, Any]) -> None: ...

    def note(self, text: str) -> None: ...

    def begin(self, save: Save, candidate: Candidate) -> None: ...

    def row(self, row: Row) -> None: ...

    def end(self, judged: Judged, best: Save | None) -> None: ...


class _Inbox:
    """Holds the newest save. One that differs from the save being judged ends that judging."""

    def __init__(self, files: Files, evaluator: Evaluator) -> None:
        self._files = files
        self._evaluator = evaluator
        self._changed = threading.Condition()
        self._newest: Snapshot | None = None
        self._judging: tuple[Snapshot, Job] | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator["_Inbox"]:
        stop = threading.Event()
        self._thread = threading.Thread(target=self._files.follow, args=(self._put, stop), daemon=True)
        self._thread.start()
        try:
            yield self
        finally:
            stop.set()
            self._thread.join()

    def take(self) -> Snapshot:
        with self._changed:
            while self._newest is None:
                if not self._changed.wait(1) and not self._thread.is_alive():
                    raise RuntimeError("the thread that watches the files has ended")
            snapshot, self._newest = self._newest, None
        return snapshot

    @contextlib.contextmanager
    def overtaking(self, snapshot: Snapshot, job: Job) -> Iterator[None]:
        with self._changed:
            self._judging = snapshot, job
            self._overtake()
        try:
            yield
        finally:
            with self._changed:
                self._judging = None

    def _put(self, snapshot: Snapshot) -> None:
        with self._changed:
            self._newest = snapshot
            self._overtake()
            self._changed.notify()

    def _overtake(self) -> None:
        if self._judging and self._newest and not self._newest.agrees_with(self._judging[0]):
            self._evaluator.cancel(self._judging[1])


class Watch:
    def __init__(self, target: Target, output: Path, view: View, is_new: bool = False) -> None:
        settings, candidate = target.workspace.settings, target.candidate
        command = {
            "name": "watch",
            "targets": [str(candidate.path)],
            "cases": list(target.cases),
            "set": target.variables,
        }
        outputs = (SAVES, log_folder(candidate.problem.name))
        self._journal = Journal(RunFolder.create(output, command, asdict(settings), outputs, is_new))
        self._target = target
        self._view = view
        self._files = Files(candidate.path, candidate.problem.reference)
        self._history = History(settings.min_effect_percent)
        self._seen: Snapshot | None = None  # the last to reach the evaluator

    @property
    def best(self) -> Save | None:
        return self._history.best

    def run(self) -> None:
        """Until it is interrupted, or the machine fails."""
        folder = self._journal.folder
        try:
            with Evaluator(replace(self._target.workspace.settings, ray=None), interactive=True) as evaluator:
                folder.write_environment(environment := evaluator.environment())
                self._view.ready(environment)
                with _Inbox(self._files, evaluator).open() as inbox:
                    while True:
                        self._take_up(inbox, evaluator)
        finally:
            if self._seen:
                folder.close("finished")
            else:
                folder.discard()

    def _take_up(self, inbox: _Inbox, evaluator: Evaluator) -> None:
        snapshot, path = inbox.take(), self._target.candidate.path
        started, started_ns = time.monotonic(), time.time_ns()
        if snapshot.source is None:
            return self._view.note(f"{path} is gone or cannot be read; waiting for it.")
        try:
            candidate = self._target.read()
        except UsageError as error:
            return self._view.note(f"error: {error.message}" + (f"\nfix: {error.hint}" if error.hint else ""))
        job = replace(read_job(candidate), narrows_reads=True)
        if not (now := self._files.confirm(snapshot)):
            return None  # the job may hold a later save, which is on its way
        is_new_problem = self._start_afresh_if_needed(now, candidate)
        judged = Judged(self._journal.begin(path, snapshot.source))
        self._view.begin(judged.save, candidate)
        with inbox.overtaking(now, job):
            evaluator.run([job], self._journal, lambda event: self._on_event(event, judged, started))
        judged.total_s = time.monotonic() - started
        is_whole = len(judged.rows) == len(candidate.problem.cases)
        self._seen = self._follow_record(now, started_ns, is_whole, is_new_problem)
        self._conclude(self._seen, judged, is_whole)
        if job.device == "cuda" and evaluator.session:
            evaluator.session.start_spare_worker()

    def _start_afresh_if_needed(self, snapshot: Snapshot, candidate: Candidate) -> bool:
        before, self._seen = self._seen, snapshot
        if before and before.same_problem(snapshot):
            return False
        self._history = History(candidate.problem.settings.min_effect_percent)
        if before:
            self._view.note("The problem has changed, so earlier saves are no longer compared.")
            self._journal.mark_best(None)
        return True

    def _follow_record(
        self, before: Snapshot, since_ns: int, is_whole: bool, is_new_problem: bool
    ) -> Snapshot:
        """Watches what the save has read. Returns those files as they were when it was judged."""

        def as_judged(reads: Reads, known: Reads, keep_known: bool) -> Reads:
            # A refused file is unsettled too, and must not count as a change each time.
            reads = reads | record([path for path in reads if reads[path] == UNSETTLED], since_ns)
            return reads | {path: seen for path, seen in known.items() if keep_known or path in reads}

        # A save that ended early has not come to all its files, and may not have run the reference.
        reads, problem_reads = self._journal.reads, self._journal.problem_reads
        helpers = as_judged(reads, before.helpers, keep_known=not is_whole)
        problem = as_judged(problem_reads, before.problem, not (is_whole and is_new_problem))
        self._files.track(helpers, problem)
        return Snapshot(before.source, before.helpers | helpers, before.problem | problem)

    def _on_event(self, event: Event, judged: Judged, started: float) -> None:
        if isinstance(event, Activity) and event.stage == "waiting":
            judged.prepare_s = time.monotonic() - started
        elif isinstance(event, Finished):
            result = judged.save.rows[event.result.case] = event.result
            judged.rows.append(Row(result, self._history.over_last(result), self._history.over_best(result)))
            self._view.row(judged.rows[-1])

    def _conclude(self, snapshot: Snapshot, judged: Judged, is_whole: bool) -> None:
        """Workers get the file's text from the job, but read helpers and the reference from the disk."""
        now = replace(self._files.read(), source=snapshot.source)
        if not (is_whole and now.agrees_with(snapshot)):
            return self._view.note(f"Save {judged.save.number} was overtaken by a change.")
        self._history.add(judged.save)
        self._journal.mark_best(self.best)
        self._view.end(judged, self.best)
