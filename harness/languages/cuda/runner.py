"""Runs recipes, with a bound on the number of compilers across all of them."""

import contextlib
import shlex
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.result import Finding
from harness.languages.cuda.one_time import OneTimeBuild
from harness.languages.cuda.recipe import Command, Recipe
from harness.system.processes import Child, ForkServer, python_command
from harness.system.readable import Readable

_NICE = 10  # a judge that is timing gets the CPU first


@dataclass(frozen=True)
class Failure:
    """The first command to fail. `code` is None when it ran out of time."""

    command: Command
    code: int | None
    output: str
    exceeded: Finding | None = None  # the limit that it was killed for passing


@dataclass
class Run:
    """`seconds` sums each stage's longest command, so waiting for a free core is not in it."""

    readable: Readable
    prefix: Command
    wrappers: dict[str, Command]
    log: str = ""
    seconds: float = 0.0
    failure: Failure | None = None
    children: list[Child] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Runner:
    """With `overlap`, nvcc takes two cores to end sooner, which pays only while cores are idle."""

    def __init__(self, compilers: ForkServer, jobs: int, overlap: bool = False) -> None:
        self.one_time = OneTimeBuild()
        self._compilers = compilers
        self._slots = threading.Semaphore(jobs)
        self._overlap = overlap and jobs > 1
        self._extensions: dict[Path, Run] = {}

    def interrupt(self) -> None:
        """Kills the compilers now at work on extensions. What all fast builds share goes on."""
        for run in list(self._extensions.values()):
            with run.lock:
                for child in run.children:
                    child.kill()

    def run(self, recipe: Recipe, folder: Path, timeout: float, readable: Readable) -> Run:
        for name, text in recipe.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode(errors="surrogateescape"))
        prefix = ("env", *map("=".join, recipe.env.items())) if recipe.env else ()
        run = Run(readable | Readable(installed=recipe.needs), prefix, recipe.wrappers)
        if recipe.path in ("fast", "stock"):
            self._extensions[folder] = run
        else:
            self.one_time.begin(recipe)
        try:
            for stage in recipe.stages:
                if not run.failure:
                    run.seconds += self._stage(stage, folder, max(timeout - run.seconds, 0.0), run)
        finally:
            self.one_time.end(recipe)
            self._extensions.pop(folder, None)
        return run

    def _quickest(self, command: Command, run: Run) -> Sequence[str]:
        if command[-4:-3] == ("-c",) and command[-3] in run.wrappers:
            return [*run.wrappers[command[-3]], *command]
        if self._overlap and Path(command[0]).name == "nvcc":
            return [*python_command("harness.languages.cuda.overlap:main"), *command]
        return command

    def _stage(self, commands: Sequence[Command], folder: Path, timeout: float, run: Run) -> float:
        with ThreadPoolExecutor(len(commands)) as pool:
            return max(list(pool.map(lambda command: self._command(command, folder, timeout, run), commands)))

    def _command(self, command: Command, folder: Path, timeout: float, run: Run) -> float:
        with self._slots:
            with run.lock:
                if run.failure:
                    return 0.0
                child = self._compilers.execute(
                    [*run.prefix, *self._quickest(command, run)], folder, nice=_NICE, readable=run.readable
                )
                run.children.append(child)
            started, code = time.monotonic(), None
            with child:
                with contextlib.suppress(TimeoutError):
                    code = child.wait(timeout)
                with run.lock:
                    run.children.remove(child)
            with run.lock:
                # One that was stopped has not listed the files that its output may quote.
                output = "" if run.failure and code != 0 else child.output()
                run.log += f"$ {shlex.join(command)}\n{output}"
                if (code != 0 or child.exceeded) and not run.failure:
                    run.failure = Failure(command, code, child.output(), child.exceeded)
                    for sibling in run.children:
                        sibling.kill()
            self.one_time.finish_step(command)
            return time.monotonic() - started
