"""Answers a worker's build request: on the fast path where it can, else with torch's real headers."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.core.errors import MachineError
from harness.core.reads import Reads, merge
from harness.core.records import digest
from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.languages.cuda.diagnose import compile_error
from harness.languages.cuda.entries import Entries, Obtained, Order, Outcome
from harness.languages.cuda.fast.known_names import INCLUDE
from harness.languages.cuda.fast.path import FastPlan, plan_fast_build
from harness.languages.cuda.fast.shared import SharedBuilder
from harness.languages.cuda.fast.source import NeedsStock
from harness.languages.cuda.inputs import Inputs, Software
from harness.languages.cuda.key import build_key, mark_movable
from harness.languages.cuda.listing import Listed, with_lists
from harness.languages.cuda.placement import Device, find_device
from harness.languages.cuda.recipe import Recipe, can_link, stock_recipe
from harness.languages.cuda.request import Request, read_request
from harness.languages.cuda.runner import Failure, Runner
from harness.languages.cuda.target import resolve_native, unsupported_target, without_portable_ptx
from harness.languages.cuda.trimmed.path import TrimmedPlan, plan_trimmed_build
from harness.protocol.builds import BuildError, BuildReply, BuildRequest
from harness.system.cache import BuildCache
from harness.system.guarded_reads import only
from harness.system.processes import ForkServer
from harness.system.readable import HINT, Readable
from harness.system.toolchain import Toolchain

_EVERYTHING = Readable(everything=True)
_NARROWED = (
    "Building again for this GPU alone: -arch also asks for portable PTX, which lacks an instruction. "
    "To build outside kernelgauge, replace -arch with the -gencode flag of the next nvcc command.\n"
)


@dataclass(frozen=True)
class Build:
    """`fault` is set when the failure is not an error in the candidate's sources or flags.

    `device` is where its code needs the tensors, if it matters.
    `reads` has the user's files that the build read or looked for.
    """

    reply: BuildReply
    kind: str = "cpp"
    device: Device | None = None
    path: str | None = None
    seconds: float = 0.0
    log: str = ""
    fault: Finding | None = None
    reads: Reads = field(default_factory=dict)


def needs_cpu(builds: Sequence[Build]) -> bool:
    """Whether a candidate's C++ reads tensors on the host, and none of its extensions is for the GPU."""
    devices = {"cuda" if build.reply.error and build.kind == "cuda" else build.device for build in builds}
    return "cpu" in devices and "cuda" not in devices


@dataclass
class _Tries:
    """What the attempts at one request add up to."""

    readable: Readable
    since_ns: int = field(default_factory=time.time_ns)
    reads: Reads = field(default_factory=dict)
    log: str = ""
    seconds: float = 0.0
    cached: list[bool] = field(default_factory=list)
    device: Device | None = None


class Builder:
    """Thread-safe. `overlap` is the Runner's. `system` is what the fast path's shared steps may read.

    `capability` is that of the GPU to build for.
    """

    def __init__(
        self,
        toolchain: Toolchain,
        torch_facts: dict[str, Any],
        compilers: ForkServer,
        cache: BuildCache,
        settings: Settings,
        overlap: bool = False,
        system: Readable = _EVERYTHING,
        capability: tuple[int, int] | None = None,
    ) -> None:
        self._toolchain = toolchain
        self._torch = torch_facts
        self._cache = cache
        self._settings = settings
        self._capability = capability
        self._software = Software.of(toolchain, torch_facts)
        self._jobs = settings.jobs or len(os.sched_getaffinity(0))
        self._runner = Runner(compilers, self._jobs, overlap)
        self._entries = Entries(cache, self._runner)
        self._shared_builder = SharedBuilder(toolchain, torch_facts, self._entries, system)
        self.one_time = self._runner.one_time

    def close(self) -> None:
        """Releases the threads that wait for another process's build."""
        self._entries.close()

    def interrupt(self) -> None:
        """Ends the builds in progress with a fault, which is not cached."""
        self._runner.interrupt()

    def warm_up(self) -> str | None:
        """Makes what all fast builds share, unless the cache has it. Returns why there will be none."""
        try:
            self._require_fast_path()
            self._shared_builder.get()
        except NeedsStock as reason:
            return str(reason)
        return None

    def build(self, request: BuildRequest, source: str, readable: Readable = _EVERYTHING) -> Build:
        """`source` is the candidate's .py, for line numbers. `readable` is what its compilers may read."""
        try:
            wanted = read_request(request)
        except Finding as refusal:
            return Build(BuildReply(error=BuildError.of(refusal)))
        kind, tries = "cuda" if wanted.with_cuda else "cpp", _Tries(readable)
        try:
            reply, path = self._answer(wanted, source, tries)
            if reply.error and (
                narrowed := without_portable_ptx(wanted, reply.error.message, self._capability)
            ):
                tries.log += _NARROWED
                reply, path = self._answer(narrowed, source, tries)
            if tries.device == "cpu" and not can_link(wanted, self._torch):
                reply, path = self._answer(replace(wanted, needs_gpu=False), source, tries)
        except (Finding, MachineError, OSError) as error:
            fault = self._as_fault(error)
            seconds = tries.seconds + fault.details.pop("seconds", 0.0)
            log = tries.log + fault.details.pop("log", "")
            # A worker may not report a timeout or a fault of the machine; the caller has it in `fault`.
            refused = BuildReply(error=BuildError.of(Finding(Status.SKIPPED, fault.reason, fault.message)))
            return Build(refused, kind, None, None, seconds, log, fault, tries.reads)
        path = "cached" if all(tries.cached) else path
        kind = "cuda" if tries.device == "cuda" else kind
        return Build(reply, kind, tries.device, path, tries.seconds, tries.log, reads=tries.reads)

    def _answer(self, request: Request, source: str, tries: _Tries) -> tuple[BuildReply, str]:
        stock = stock_recipe(request, self._toolchain, self._torch)
        fast_errors = ""
        try:
            self._require_fast_path()
            plan = plan_fast_build(
                request, self._toolchain, self._torch, self._shared_builder, self._software, tries.readable
            )
            fast = self._try(request, plan.recipe, tries, plan)
            self._shared_builder.mark_used()
            if fast.outcome.gap:
                fast_errors = fast.outcome.errors or ""
                raise NeedsStock(fast.outcome.gap)
            return _reply(fast, plan.recipe, source, runtime=str(plan.shared.runtime)), plan.recipe.path
        except NeedsStock as reason:
            tries.log += f"Stock build of {request.name}: {reason}\n"
        if not self._settings.stock_build and (
            trimmed := plan_trimmed_build(request, stock, self._torch, self._jobs > 1, fast_errors)
        ):
            obtained = self._try(request, trimmed.recipe, tries, trimmed)
            if not obtained.outcome.gap:
                return _reply(obtained, stock, source), stock.path
            tries.log += f"Building {request.name} again with the whole headers: {obtained.outcome.gap}\n"
        return _reply(self._try(request, stock, tries), stock, source), stock.path

    def _require_fast_path(self) -> None:
        if self._settings.stock_build:
            raise NeedsStock("the stock_build setting asks for it")

    def _try(
        self, request: Request, recipe: Recipe, tries: _Tries, plan: FastPlan | TrimmedPlan | None = None
    ) -> Obtained:
        runtime = plan.shared.runtime if isinstance(plan, FastPlan) else None

        def review(outcome: Outcome, failure: Failure | None, folder: Path, listed: Listed) -> None:
            if runtime and failure and f"cannot find {runtime}" in failure.output:
                raise NeedsStock("the runtime was removed meanwhile")  # which is no outcome to keep
            if failure and (fault := unsupported_target(failure.output, self._capability, self._toolchain)):
                fault.details["log"] = outcome.log
                raise fault
            outcome.gap = plan.find_gap(failure, folder, listed) if plan else None
            if not failure:
                outcome.device = self._device(request, recipe, folder, listed, tries.readable)
            outcome.errors = outcome.errors and self._without_folders(outcome.errors, folder, request)

        recipe, movable = mark_movable(resolve_native(recipe, self._capability), request)
        key = build_key(recipe, self._toolchain, self._torch, movable)
        if isinstance(plan, TrimmedPlan):
            key = digest(key, plan.version)
        keyed = [str(INCLUDE), str(runtime.parent)] if runtime else []
        inputs = Inputs(request, tries.readable, self._software, movable, keyed, tries.since_ns)
        recipe = with_lists(recipe, self._toolchain)
        obtained = self._entries.obtain(
            Order(key, recipe, self._settings.build_timeout, tries.readable, inputs, review)
        )
        tries.log += obtained.outcome.log
        tries.seconds += obtained.seconds
        tries.device = obtained.outcome.device
        tries.cached.append(obtained.cached)
        tries.reads = merge(tries.reads, inputs.reads(obtained.outcome.inputs))
        return obtained

    def _device(
        self, request: Request, recipe: Recipe, folder: Path, listed: Listed, readable: Readable
    ) -> Device | None:
        """torch's libraries and the fast path's runtime serve both devices, so they tell nothing."""
        objects = [folder / f"{source.name}.o" for source in request.sources]
        products = [folder / name for name in recipe.products]
        linked = [Path(path).resolve() for path in listed.others if not self._software.holds(path)]
        own = [path for path in linked if str(path.parent) not in recipe.needs]
        return find_device(objects, products + own, readable | only(folder))

    def _without_folders(self, output: str, folder: Path, request: Request) -> str:
        known = [str(folder), *self._torch["include_paths"], *request.include_paths, request.temp_folder]
        known += [str(INCLUDE), *(source.folder for source in request.sources)]
        for name in sorted({name for name in known if name and name != "/"}, key=len, reverse=True):
            output = re.sub(rf"(?<![\w/.-]){re.escape(name)}/(\./)?", "", output)
        return output

    def _as_fault(self, error: Exception) -> Finding:
        if isinstance(error, Finding):
            return error
        if isinstance(error, MachineError):
            return Finding(Status.HARNESS_ERROR, "build_stopped", f"{error.message} {error.hint}".strip())
        message = f"cannot build in {self._cache.root}: {error}; free some space, or set KERNELGAUGE_CACHE"
        return Finding(Status.HARNESS_ERROR, "cache", message)


def _reply(obtained: Obtained, recipe: Recipe, source: str, runtime: str | None = None) -> BuildReply:
    if obtained.outcome.errors is not None:
        error = compile_error(obtained.outcome.errors, recipe.files, source)
        if obtained.outcome.was_refused:
            error.message += f"\nThe compiler may not read a file; {HINT}"
        return BuildReply(error=BuildError.of(error))
    assert obtained.entry
    return BuildReply(str(obtained.entry / recipe.products[0]), runtime) if recipe.products else BuildReply()
