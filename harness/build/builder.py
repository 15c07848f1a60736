"""Answers a worker's build request: from the cache, or by running a recipe."""

import json
import os
import re
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.build.cache import BuildCache
from harness.build.diagnose import compile_error, is_repeatable, machine_fault
from harness.build.key import build_key
from harness.build.recipe import Recipe, stock_recipe
from harness.build.request import Request, read_request
from harness.build.runner import Runner
from harness.core.errors import MachineError
from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.core.wire import Message
from harness.system.processes import ForkServer, describe_exit
from harness.system.toolchain import Toolchain

_OUTCOME = "outcome.json"
_LOCK_POLL_S = 0.05


@dataclass(frozen=True)
class Build:
    """`reply` holds `library` (None if it was compiled but not linked) or `error`.

    `fault` is set when the failure is not an error in the candidate's sources or flags.
    """

    reply: Message
    kind: str = "cpp"
    host_only: bool = False
    path: str | None = None
    seconds: float = 0.0
    log: str = ""
    fault: Finding | None = None


@dataclass(frozen=True)
class _Outcome:
    """What an entry records. It knows nothing of the .py, which may change while the key does not."""

    log: str
    errors: str | None = None
    library_bytes: int | None = None


class Builder:
    """Thread-safe."""

    def __init__(
        self,
        toolchain: Toolchain,
        torch_facts: dict[str, Any],
        compilers: ForkServer,
        cache: BuildCache,
        settings: Settings,
    ) -> None:
        self._toolchain = toolchain
        self._torch = torch_facts
        self._cache = cache
        self._timeout = settings.build_timeout
        self._runner = Runner(compilers, settings.jobs or len(os.sched_getaffinity(0)))
        self._closed = threading.Event()

    def close(self) -> None:
        """Releases the threads that wait for another process's build."""
        self._closed.set()

    def build(self, request: Message, source: str) -> Build:
        """`source` is the candidate's .py, for line numbers."""
        try:
            wanted = read_request(request)
        except Finding as refusal:
            return Build({"error": refusal.to_fields()})
        kind = "cuda" if wanted.with_cuda else "cpp"
        try:
            recipe = stock_recipe(wanted, self._toolchain, self._torch)
            key = build_key(wanted, recipe, self._toolchain, self._torch)
            outcome, path, seconds = self._obtain(key, wanted, recipe)
        except (Finding, MachineError, OSError) as error:
            fault = self._as_fault(error)
            seconds, log = fault.details.pop("seconds", 0.0), fault.details.pop("log", "")
            # A worker may not report a timeout or a fault of the machine; the caller has it in `fault`.
            refused = fault.to_fields() | {"status": Status.SKIPPED.value}
            return Build({"error": refused}, kind, wanted.host_only, None, seconds, log, fault)
        reply: Message
        if outcome.errors is not None:
            reply = {"error": compile_error(outcome.errors, recipe.files, source).to_fields()}
        else:
            reply = {"library": recipe.library and str(self._cache.entry(key) / recipe.library)}
        return Build(reply, kind, wanted.host_only, path, seconds, outcome.log)

    def _obtain(self, key: str, request: Request, recipe: Recipe) -> tuple[_Outcome, str, float]:
        started = time.monotonic()
        while not (outcome := self._stored(key, recipe)):
            with self._cache.try_lock(key) as held:
                if held and not self._stored(key, recipe):
                    return self._make(key, request, recipe)
            if self._closed.wait(_LOCK_POLL_S):
                raise MachineError("The run is ending.")
            started = time.monotonic()
        return outcome, "cached", time.monotonic() - started

    def _stored(self, key: str, recipe: Recipe) -> _Outcome | None:
        """None for a missing entry, and for one that a crash or a cleaner has damaged."""
        if not (entry := self._cache.find(key)):
            return None
        try:
            outcome = _Outcome(**json.loads((entry / _OUTCOME).read_bytes()))
            if outcome.errors is None and recipe.library:
                return outcome if (entry / recipe.library).stat().st_size == outcome.library_bytes else None
        except (OSError, ValueError, TypeError):
            return None
        return outcome

    def _make(self, key: str, request: Request, recipe: Recipe) -> tuple[_Outcome, str, float]:
        with self._cache.workspace(key) as folder, self._cache.workspace(key) as entry:
            run = self._runner.run(recipe, folder, self._timeout)
            if failure := run.failure:
                if fault := machine_fault(failure, self._timeout):
                    fault.details.update(seconds=run.seconds, log=run.log)
                    raise fault
                output = failure.output or f"{failure.command[0]} {describe_exit(failure.code or 0)}"
                outcome = _Outcome(run.log, self._without_folders(output, folder, request))
                keep = is_repeatable(failure)
            elif recipe.library and not (folder / recipe.library).is_file():
                outcome, keep = _Outcome(run.log, "the linker made no library; check extra_ldflags"), False
            else:
                library = (folder / recipe.library).rename(entry / recipe.library) if recipe.library else None
                outcome, keep = _Outcome(run.log, None, library.stat().st_size if library else None), True
            if keep:
                (entry / _OUTCOME).write_text(json.dumps(asdict(outcome)))
                self._cache.publish(key, entry)
        return outcome, recipe.path, run.seconds

    def _without_folders(self, output: str, folder: Path, request: Request) -> str:
        known = [str(folder), *self._torch["include_paths"], *request.include_paths, request.temp_folder]
        known += [source.folder for source in request.sources]
        for name in sorted({name for name in known if name and name != "/"}, key=len, reverse=True):
            output = re.sub(rf"(?<![\w/.-]){re.escape(name)}/", "", output)
        return output

    def _as_fault(self, error: Exception) -> Finding:
        if isinstance(error, Finding):
            return error
        if isinstance(error, MachineError):
            return Finding(Status.HARNESS_ERROR, "build_stopped", f"{error.message} {error.hint}".strip())
        message = f"cannot build in {self._cache.root}: {error}; free some space, or set KERNELGAUGE_CACHE"
        return Finding(Status.HARNESS_ERROR, "cache", message)
