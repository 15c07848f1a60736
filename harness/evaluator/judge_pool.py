"""The judges of one device. Each problem has a process of its own, which is replaced whenever it fails."""

import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path

from harness.core.records import Problem
from harness.evaluator.judge_process import JudgeProcess
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.system.processes import Child

Key = tuple[Path, str]


class JudgePool:
    def __init__(self, session: Session, device: str) -> None:
        self._session = session
        self._device = device
        self._processes: dict[Key, JudgeProcess] = {}
        self._current: JudgeProcess | None = None
        self._ending: list[JudgeProcess | Worker] = []
        self._changing = threading.Lock()

    @property
    def current(self) -> JudgeProcess | None:
        return self._current if self._current and self._current.is_open else None

    def running(self, problem: Problem) -> JudgeProcess:
        """The judge that has taken up `problem`, or a new one if that has ended."""
        if not (self._current and self._current.is_open and self._current.child.is_running()):
            self._current = self._start(problem)
        return self._current

    def expect(self, problem: Problem) -> None:
        """Starts its process, which runs nothing of the problem's until it is asked for a row."""
        with self._changing:
            if _key(problem) not in self._processes:
                self._processes[_key(problem)] = JudgeProcess(self._session, self._device, problem)

    def waiting(self) -> list[Child]:
        with self._changing:
            return [
                each.child for each in self._processes.values() if each.is_open and each is not self._current
            ]

    def _start(self, problem: Problem) -> JudgeProcess:
        with self._changing:
            known = self._processes.get(key := _key(problem))
            if known and known.is_current():
                return known
            self._processes[key] = process = JudgeProcess(self._session, self._device, problem)
        if known:
            known.close()
        return process

    def keep_only(self, problems: Iterable[Problem]) -> None:
        """A judge that has served another problem ends, with whatever that did to it."""
        wanted = set(map(_key, problems))
        with self._changing:
            ended = [self._processes.pop(key) for key in list(self._processes) if key not in wanted]
        for process in ended:
            self.end(process)

    def end(self, process: JudgeProcess | Worker) -> None:
        """Giving up a CUDA context takes 0.1 s. Only timing waits for that, or a row that needs the room."""
        process.kill()
        with self._changing:
            self._ending.append(process)

    def close(self) -> None:
        self.keep_only(())
        self.await_ending()

    def await_ending(self) -> None:
        with self._changing:
            ending, self._ending = self._ending, []
        for process in ending:
            process.close()

    def discard(self) -> None:
        if process := self.current:
            process.close()

    def take_up(self, problem: Problem) -> None:
        """Only one judge at a time has run a reference, whose threads or memory would disturb another."""
        with self._changing:
            other = self._current and self._current is not self._processes.get(_key(problem))
        if other:
            self.discard()
        self._current = self._start(problem)

    def gpu_fault(self) -> str | None:
        """Why the GPU cannot do a small sum, if neither this judge nor a new one can have it done."""
        if (process := self.current) and process.gpu_fault() is None:
            return None
        self.discard()
        with contextlib.closing(JudgeProcess(self._session, self._device, None)) as clean:
            return clean.gpu_fault()


def _key(problem: Problem) -> Key:
    return problem.reference, problem.content_hash
