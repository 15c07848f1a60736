"""Judges sources that are given as text, on processes that stay up between calls."""

import atexit
import contextlib
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.core.errors import MachineError
from harness.core.records import Candidate, digest
from harness.core.result import Result
from harness.core.settings import RUN_WIDE, Settings
from harness.discover import answers
from harness.discover.problem_file import read_problem
from harness.discover.workspace import load_config
from harness.engine.job import read_job
from harness.engine.local import LocalStages
from harness.engine.scheduler import Scheduler
from harness.engine.session import Session

_CALLS_BETWEEN_TRIMS = 1000


class _Rows:
    """Takes a pipeline's output in place of a run folder."""

    def __init__(self) -> None:
        self.results: list[Result] = []
        self.samples: Mapping[str, Any] = {}

    def append(self, result: Result) -> None:
        self.results.append(replace(result, file=None))

    def append_samples(self, key: tuple[str, str, str], samples: Mapping[str, Any]) -> None:
        self.samples = samples

    def write_log(self, problem: str, solution: str, text: str) -> None:
        return None


class _Engine:
    def __init__(self, settings: Settings) -> None:
        self._calls = 0
        with contextlib.ExitStack() as exits:
            self._session = exits.enter_context(Session(settings))
            self._scheduler = exits.enter_context(contextlib.closing(Scheduler(LocalStages(self._session))))
            self.close = exits.pop_all().close

    def judge(
        self, reference: str, source: str, config: Mapping[str, Any], flags: Mapping[str, Any]
    ) -> _Rows:
        """The reference's path follows from its text, so that the judge knows it again."""
        folder = self._session.scratch / f"problem-{digest(reference)}"
        folder.mkdir(exist_ok=True)
        candidate = folder / ("answer.md" if answers.is_raw(source) else "candidate.py")
        files = {folder / "reference.py": reference, candidate: source}
        rows = _Rows()
        try:
            for path, text in files.items():
                path.write_text(text, encoding="utf-8", errors="replace")
            problem = read_problem("reference", folder / "reference.py", config, flags)
            job = read_job(Candidate(problem, "candidate", candidate))
            self._scheduler.run([job], rows, lambda event: None)
        finally:
            for path in files:
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.rmdir()
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_TRIMS == 1:
            self._session.cache.trim()
        return rows


_engines: dict[str, _Engine] = {}
_turn = threading.Lock()
_inherited: list[object] = []


def evaluate_sources(
    reference: str, source: str, config_name: str | None, flags: Mapping[str, Any]
) -> tuple[Result, Mapping[str, Any]]:
    """The result, and its samples. A call that raises takes its processes down, and the next starts anew."""
    config = load_config(None, config_name) if config_name else {}
    settings = Settings(**{**config, **flags})
    key = digest([getattr(settings, name) for name in RUN_WIDE])
    with _turn:
        if key not in _engines:
            _engines[key] = _Engine(settings)
        try:
            rows = _engines[key].judge(reference, source, config, flags)
        except (MachineError, OSError, KeyboardInterrupt):
            _engines.pop(key).close()
            raise
    return rows.results[0], rows.samples


@atexit.register
def _close_all() -> None:
    while _engines:
        _engines.popitem()[1].close()


def _after_fork() -> None:
    """The parent's processes stay the parent's. They are kept from the collector, which would clean up."""
    global _turn
    _inherited.extend(_engines.values())
    _engines.clear()
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
