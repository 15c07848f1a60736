"""Takes the points of a grid through the evaluator, and then the fastest of them again."""

import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol

from harness.api import POINTS, Run
from harness.core.errors import UsageError
from harness.core.result import Finding, Result, Status
from harness.evaluator.evaluator import Evaluator
from harness.evaluator.events import Event, Finished, Planned
from harness.evaluator.job import Job, read_job
from harness.formats.helpers import solution_of
from harness.results.tuning import Tuning, read_tuning
from harness.tuning.grid import Grid, Point
from harness.tuning.helpers import Helpers
from harness.tuning.saving import lay_out, save_beside
from harness.tuning.search import Guided, InTurn, Search
from harness.tuning.standings import FINALISTS, Rows, Standings, why_hopeless

MOST_POINTS = 256  # that are tried without a budget
DROPPED = "dropped"
_FEW_POINTS = 16  # Optuna draws its first ten at random
_SHORT_TIMING_ROUNDS = 3
_MOST_RETRIALS = 2
_MOST_REPEATS = 2  # of a point whose time other work has spoilt
_SIGNAL_S = 0.1


class View(Protocol):
    def on_event(self, event: Event) -> None: ...

    def add_rows(self, rows: int, why: str) -> None: ...


@dataclass(frozen=True)
class _Trial:
    """`rows` are filled by the evaluator's threads, and read once the job has ended."""

    point: Point
    job: Job
    rows: dict[str, Result]


class Tuner:
    """The file is read once, so saving it meanwhile changes nothing."""

    def __init__(self, run: Run, budget_s: float | None) -> None:
        self._folder, self._settings = run.folder, run.workspace.settings
        self.candidate = run.candidates[0]
        problem, before = self.candidate.problem, read_tuning(run.folder.record, run.folder.path) or Tuning()
        if not problem.settings.timing:
            raise UsageError(f"{problem.name} has timing: false, so no point can win.", "Set it to true.")
        self._original = read_job(self.candidate)
        if finding := next(iter(self._original.settled.values()), None):
            raise UsageError(f"{self.candidate.path} cannot be tuned: {finding.message}", "Correct it first.")
        path, source = self.candidate.path, self._original.source
        self._helpers = Helpers(path, source)
        self.grid = Grid(run.folder.record["command"]["grid"], source, path, self._helpers.texts)
        self.grid.require_effect()
        self.budget_s = budget_s or before.budget_s
        self.standings = Standings([case.name for case in problem.cases], problem.settings.min_effect_percent)
        found = map(self.grid.find, before.points.values())
        self.points = {self.name(point): point for point in found if point is not None}
        self.own = None if (own := self.grid.own_point) is None else self.name(own)
        self.ran_out_of_time = False
        self._leader: Rows = {}
        self._started = time.monotonic()

    def name(self, point: Point) -> str:
        return f"{self.candidate.name}[{self.grid.label(point)}]"

    def run(self, view: View) -> None:
        self._keep_current_rows()
        size, cases = self.grid.size, len(self.standings.cases)
        count = size if self.budget_s else max(min(size, MOST_POINTS), len(self.points))
        try:
            with Evaluator(self._settings, self._original.expected_languages) as evaluator:
                self._folder.write_environment(environment := evaluator.environment())
                view.on_event(Planned(count * cases, len(self._folder), environment))
                self._search(evaluator, view, count)
                self._confirm(evaluator, view)
                self._folder.write_environment(evaluator.environment())
        except BaseException:
            self.standings.fresh.clear()  # half a comparison has no winner
            raise
        finally:
            self.store()

    def store(self, written: str | None = None) -> None:
        """Writes the `tune` entry of run.json."""
        standings = self.standings
        tuning = Tuning(
            budget_s=self.budget_s,
            points={name: self.grid.values(point) for name, point in self.points.items()},
            winner=standings.best(),
            best={case: name for case in standings.cases if (name := standings.best([case]))},
            written=written,
        )
        self._folder.update(tune=asdict(tuning))

    def save(self, name: str) -> Path:
        """Makes a new solution of a point."""
        saved = save_beside(self.candidate.path, self._helpers, self.grid.texts(self.points[name]))
        self.store(written=str(saved))
        return saved

    def _keep_current_rows(self) -> None:
        """A budget may end before a stored row is judged again, so one that is out of date goes now."""
        jobs = {name: self._job(point) for name, point in self.points.items()}

        def is_current(key: tuple[str, str, str]) -> bool:
            job = jobs.get(key[1])
            return job is not None and self._folder.is_done(job.candidate, key[2], job.source_hash)

        self._folder.forget(lambda key: not is_current(key))
        self.standings.add(self._folder.results())
        self._note_leader()

    def _search(self, evaluator: Evaluator, view: View, count: int) -> None:
        """Tries `count` points, or as many as the budget allows."""
        own = self.grid.own_point
        first = [*self.points.values(), *([] if own is None else [own])]
        is_guided = self.grid.size > (_FEW_POINTS if self.budget_s else MOST_POINTS)
        # With the same seed, a resumed search would repeat its draws.
        seed = (self.candidate.problem.settings.seed + len(self.points)) % 2**32
        search: Search = Guided(self.grid, first, seed) if is_guided else InTurn(self.grid, first)
        running: dict[Future[None], _Trial] = {}
        while count or running:
            # Few points wait where the next choice, or the budget, depends on the rows so far.
            room = 2 * max(evaluator.executor.builders, 1) if is_guided or self.budget_s else evaluator.window
            known = len(self.points)
            while count and len(running) < room:
                count -= 1
                point = search.ask()
                if trial := self._first_trial(point):
                    running[self._submit(trial, evaluator, view, may_drop=bool(self.budget_s))] = trial
                else:
                    search.tell(point, self.standings.time_us(self.name(point)))
            if len(self.points) > known:
                self.store()  # so that a run that is killed can be resumed
            for trial in self._collect(running):
                search.tell(trial.point, self.standings.time_us(trial.job.candidate.name))
            if (count or running) and self._is_time_to_confirm():
                self.ran_out_of_time, count = True, 0
                if self._leader:  # else the points that have begun are the only hope of a winner
                    break
        for trial in running.values():
            evaluator.cancel(trial.job)
        while running:
            self._collect(running)

    def _first_trial(self, point: Point) -> _Trial | None:
        """None if the folder has all its rows."""
        self.points[name := self.name(point)] = point
        rows = dict(self.standings.rows.get(name, {}))
        if len(rows) == len(self.standings.cases):
            return None
        job = self._job(point, set(self.standings.cases) - rows.keys(), short=True)
        return _Trial(point, job, rows)

    def _confirm(self, evaluator: Evaluator, view: View) -> None:
        """A point that fails now keeps that row, since no point is measured again once it has failed."""
        retrials, repeats = 0, Counter[str]()
        while True:
            is_late = self._seconds_left() < 0
            found = [each for each in self.standings.disturbed().items() if repeats[each[0]] < _MOST_REPEATS]
            disturbed = {} if is_late else dict(found[: FINALISTS if self.budget_s else None])
            contenders = disturbed or self.standings.contenders(self.own)
            is_enough = is_late or (retrials >= _MOST_RETRIALS and not disturbed)
            if not contenders or (is_enough and self.standings.best()):
                return
            repeats.update(disturbed.keys())
            retrials += not disturbed
            why = f"measuring {len(contenders)} of the points again"
            view.add_rows(sum(map(len, contenders.values())), why)
            points = {self.points[name]: cases for name, cases in contenders.items()}
            trials = (_Trial(point, self._job(point, cases), {}) for point, cases in points.items())
            running = {self._submit(trial, evaluator, view, may_drop=False): trial for trial in trials}
            while running:
                self._collect(running, are_fresh=True)

    def _job(self, point: Point, cases: Iterable[str] = (), short: bool = False) -> Job:
        """A `short` one has every check, and the fewest rounds of timing."""
        problem, wanted = self.candidate.problem, set(cases)
        if short:
            rounds = _SHORT_TIMING_ROUNDS
            problem = replace(
                problem, settings=replace(problem.settings, min_rounds=rounds, max_rounds=rounds)
            )
        path, texts = self.candidate.path, self.grid.texts(point)
        source = texts[path]
        if len(texts) > 1:  # compilers and imports read helpers from the disk
            path, source = lay_out(self._folder.path / POINTS, self._helpers, texts)
        solution = solution_of(path, source)
        return Job(
            candidate=replace(self.candidate, problem=problem, path=path, name=self.name(point)),
            cases=[case for case in problem.cases if case.name in wanted],
            source=solution.source,
            source_hash=solution.source_hash,
            root=problem.root,
            imports=solution.imports,
            warning=self._original.warning,
        )

    def _submit(self, trial: _Trial, evaluator: Evaluator, view: View, may_drop: bool) -> Future[None]:
        def drop_if_hopeless() -> None:
            """It might have been the best for a later case. On Ray, one that is on a node keeps its cases."""
            if may_drop and (why := why_hopeless(trial.rows, self._leader)):
                trial.job.settle_all(Finding(Status.SKIPPED, DROPPED, f"left out under --budget: {why}"))

        def on_event(event: Event) -> None:
            if isinstance(event, Finished):
                trial.rows[event.result.case] = event.result
                drop_if_hopeless()
            view.on_event(event)

        drop_if_hopeless()  # by its stored rows
        return evaluator.submit(trial.job, self._folder, on_event)

    def _collect(self, running: dict[Future[None], _Trial], are_fresh: bool = False) -> list[_Trial]:
        """Those that end within a moment. A longer wait would sleep through Ctrl-C and the budget."""
        ended = []
        for future in wait(running, _SIGNAL_S, FIRST_COMPLETED).done:
            future.result()
            ended.append(trial := running.pop(future))
            self.standings.add(trial.rows.values(), are_fresh)
            self._note_leader()
        return ended

    def _note_leader(self) -> None:
        """A copy, for the evaluator's threads."""
        self._leader = next((dict(self.standings.rows[name]) for name in self.standings.ranked()), {})

    def _seconds_left(self) -> float:
        return (self.budget_s or float("inf")) - (time.monotonic() - self._started)

    def _is_time_to_confirm(self) -> bool:
        """Up to half of the budget is kept for measuring again."""
        needed_s = (FINALISTS + 2) * sum(row.judge_s or 0 for row in self._leader.values())
        return self._seconds_left() < min(needed_s, (self.budget_s or 0) / 2)
