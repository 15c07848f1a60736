"""The judges of one device. Each serves one problem and one job at a time, and is replaced if it fails."""

import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path

from harness.core.records import Problem
from harness.evaluator.hangs import Hangs
from harness.evaluator.judge_process import JudgeProcess
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.system.processes import Child

Key = tuple[Path, str, bool]


class JudgePool:
    """Thread-safe."""

    def __init__(self, session: Session, device: str) -> None:
        self.left_out: dict[tuple[str, str], list[str]] = {}  # stresses, by problem and case
        self.hangs = Hangs()
        self._session = session
        self._device = device
        self._fresh: dict[JudgeProcess, Key] = {}  # these have run nothing of their problem's
        self._lent: dict[JudgeProcess, Key] = {}
        self._used: dict[JudgeProcess, Key] = {}
        self._ending: list[JudgeProcess | Worker] = []
        self._is_closed = False
        self._changing = threading.Lock()

    def expect(self, problem: Problem) -> None:
        """Starts a judge for the problem, unless it has one."""
        with self._changing:
            if _key(problem) not in (self._fresh | self._lent | self._used).values():
                self._fresh[JudgeProcess(self._session, self._device, problem)] = _key(problem)

    def children(self) -> list[Child]:
        with self._changing:
            return [each.child for each in self._fresh | self._lent | self._used if each.is_open]

    def borrow(self, problem: Problem) -> JudgeProcess:
        """Idle judges that have run another reference end, or its threads and memory would be in the way."""
        key = _key(problem)
        with self._changing:
            unwanted = [each for each, served in self._used.items() if served != key]
            idle = [each for each, served in (self._used | self._fresh).items() if served == key]
            unwanted += [each for each in idle if not each.is_current()]
            process = next((each for each in idle if each not in unwanted), None)
            process = process or JudgeProcess(self._session, self._device, problem)
            self._forget([*unwanted, process])
            self._lent[process] = key
        for each in unwanted:
            self.end(each)
        return process

    def give_back(self, process: JudgeProcess) -> None:
        with self._changing:
            key = self._lent.pop(process)
            if process.is_open and not self._is_closed:
                self._used[process] = key
                return
        process.close()

    def keep_only(self, problems: Iterable[Problem]) -> None:
        """Ends the idle judges of all others."""
        wanted = set(map(_key, problems))
        with self._changing:
            ended = [each for each, key in (self._fresh | self._used).items() if key not in wanted]
            self._forget(ended)
        for process in ended:
            self.end(process)

    def end_used(self) -> None:
        """For a job that is alone, and is to find the memory as a lone job would."""
        with self._changing:
            ended, self._used = self._used, {}
        for process in ended:
            self.end(process)
        if ended:
            self.await_ending()

    def end(self, process: JudgeProcess | Worker) -> None:
        """Giving up a CUDA context takes 0.1 s. Only timing waits for that, or a row that needs the room."""
        process.kill()
        with self._changing:
            self._ending.append(process)

    def close(self) -> None:
        self._is_closed = True
        self.keep_only(())
        self.await_ending()

    def await_ending(self) -> None:
        with self._changing:
            ending, self._ending = self._ending, []
        for process in ending:
            process.close()

    def gpu_fault(self) -> str | None:
        """Why a new judge cannot have the GPU do a small sum."""
        with contextlib.closing(JudgeProcess(self._session, self._device, None)) as clean:
            return clean.gpu_fault()

    def _forget(self, processes: list[JudgeProcess]) -> None:
        for process in processes:
            self._fresh.pop(process, None)
            self._used.pop(process, None)


def _key(problem: Problem) -> Key:
    return problem.reference, problem.content_hash, problem.settings.timing
