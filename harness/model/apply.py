"""harness.apply: puts the fastest judged solutions into a model."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from harness.core.errors import UsageError
from harness.core.result import Result
from harness.evaluator.job import Job
from harness.model.calls import Unsuitable
from harness.model.fitting import JudgedCase
from harness.model.loading import cached_builds, importing_from
from harness.model.state import borrowed, require_model
from harness.model.swap import Entry, Swap, as_original, swaps_in
from harness.model.tables import some, table
from harness.model.verdicts import Verdicts
from harness.protocol.worker import Load
from harness.runtime.models import Setup
from harness.worker import switches
from harness.worker.candidate_module import CandidateModule

_SHARED = "its instances share their weights"
_WAITS = (
    "Each call waits for the GPU to check its weights, which can cost the model all that it gains. "
    "If they will not change, pass frozen=True."
)


@dataclass(frozen=True)
class Replacement:
    """`speedup` is the judge's. `speedup_here` is over the module itself, on the host's clock."""

    problem: str
    case: str
    solution: str
    modules: tuple[str, ...]
    speedup: float
    speedup_here: float


class Applied:
    """`left` says why a problem, a case, a solution or a module is not in use. Leaving `with` undoes it."""

    def __init__(self, replaced: list[Replacement], left: Mapping[str, str], swaps: list[Swap]) -> None:
        self.replaced, self.left, self._swaps = tuple(replaced), left, swaps

    @property
    def solution_calls(self) -> int:
        return sum(swap.solution_calls for swap in self._swaps)

    @property
    def original_calls(self) -> int:
        """Calls of replaced modules that were not judged, and so ran the original."""
        return sum(swap.original_calls for swap in self._swaps)

    def undo(self) -> None:
        for swap in self._swaps:
            swap.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        rows = [
            [r.problem, r.case, r.solution, f"{r.speedup:.2f}x", f"{r.speedup_here:.2f}x", some(r.modules)]
            for r in self.replaced
        ]
        notes = [f"Left: {what}: {why}." for what, why in self.left.items()]
        if not rows:
            notes.insert(0, "Nothing was replaced.")
        elif any(swap.module.training for swap in self._swaps):
            notes.append("The model is in training mode, so it runs the originals until model.eval().")
        elif not all(swap.is_current() for swap in self._swaps if swap.entries):
            notes.append("Modules have changed since, and run the originals until apply() is called again.")
        if any(swap.waits_for_gpu for swap in self._swaps):
            notes.append(_WAITS)
        return table(["problem", "case", "solution", "judged", "here", "modules"], rows, notes)


def apply(
    model: nn.Module, run: str | os.PathLike[str], *, min_speedup: float = 1.0, frozen: bool = False
) -> Applied:
    """Replaces modules with the fastest solutions that passed in `run`, and prints what it did.

    `run` is a run's folder, or a workspace for its newest run. A call that was not judged runs the original.
    The solutions run in this process, unconfined. Raises UsageError if one has changed since its verdict.
    `frozen` promises that the weights will not change, so no call has to look at their values.
    """
    require_model(model, "apply")
    if not isinstance(min_speedup, int | float) or not min_speedup >= 0:
        raise UsageError(f"min_speedup cannot be {min_speedup!r}.", "Give a number from 0 up.")
    verdicts = Verdicts(run)
    plan = _Plan(model, min_speedup, frozen)
    cases = [[(row, verdicts.current(row)) for row in rows] for rows in plan.ranked(verdicts)]
    with borrowed(model), cached_builds(verdicts.workspace.settings):
        as_original(model)
        for solutions in cases:
            plan.add(solutions)
        replaced, entries = plan.finish()
    for earlier in swaps_in(model.modules()):
        earlier.remove()
    swaps = [Swap(module, table, frozen) for module, table in entries.items()]
    for swap in swaps:
        swap.install()
    for swap in swaps:  # one may be inside another
        swap.watch()
    print(applied := Applied(replaced, plan.left, swaps))
    return applied


class _Plan:
    """Works out what to replace, and changes nothing."""

    def __init__(self, model: nn.Module, min_speedup: float, frozen: bool) -> None:
        self.left: dict[str, str] = {}
        self._paths = {module: path for path, module in model.named_modules()}
        self._min_speedup = min_speedup
        self._frozen = frozen
        self._files: dict[str | None, CandidateModule] = {}
        self._chosen: list[tuple[Replacement, JudgedCase, dict[nn.Module, Entry]]] = []

    def ranked(self, verdicts: Verdicts) -> Iterator[list[Result]]:
        """Each case's usable rows. The fastest come first, since two problems may fit one module."""
        cases = defaultdict(list)
        self.left |= dict.fromkeys(verdicts.absent, f"its solutions are not in the run {verdicts.folder}")
        for row in sorted(verdicts.rows, key=lambda row: -(row.speedup or 0)):
            if row.problem not in verdicts.problems:
                self.left[row.problem] = f"{verdicts.workspace.root} has no such problem from harness.capture"
            elif fault := self._fault(row):
                self.left[_label(row)] = fault
            else:
                cases[row.problem, row.case].append(row)
        return iter(cases.values())

    def _fault(self, row: Result) -> str | None:
        if not row.scored:
            return (
                f"the problem cannot judge: {row.problem_flaw}" if row.problem_flaw else f"it is {row.status}"
            )
        if row.speedup is None:
            return "it was not timed"
        if row.speedup < self._min_speedup:
            return f"its speedup is {row.speedup:.2f}x"
        if row.device.startswith("cuda") and not torch.cuda.is_initialized():
            return "it was judged on a GPU, and the model is not on one"
        return None

    def add(self, solutions: list[tuple[Result, Job]]) -> None:
        """The rows of one case. A module gets the first solution that works for it."""
        row, job = solutions[0]
        try:
            with importing_from(*_folders(job)):
                case = JudgedCase(_setup(row, job), job.candidate.problem.settings)
        except Unsuitable as reason:
            self.left[f"{row.problem} ({row.case})"] = str(reason)
            return
        modules = self._modules_for(case, row)
        for row, job in solutions:
            if not modules:
                return
            try:
                with switches.kept():  # a solution that allows TF32 must not do so for the whole program
                    entries = self._build(case, modules, row, job)
                with switches.kept():
                    self._try_out(case, entries, row)
                return
            except Unsuitable as reason:
                self.left[_label(row)] = str(reason)
            except Exception as error:  # the judge's process had other libraries, or more memory
                self.left[_label(row)] = f"it fails here ({type(error).__name__}: {error})"

    def _modules_for(self, case: JudgedCase, row: Result) -> list[nn.Module]:
        taken = {module for _, other, entries in self._chosen if other.key == case.key for module in entries}
        similar = list(filter(case.resembles, self._paths))
        if not similar:
            self.left[f"{row.problem} ({row.case})"] = "no module has its class and such weights"
        found, reasons = [], defaultdict(list)
        for module in (each for each in similar if each not in taken):
            try:
                case.require_same(module)
                found.append(module)
            except Exception as reason:  # its own forward may refuse these inputs
                reasons[str(reason)].append(self._paths[module])
        self.left |= {f"{some(paths)} for {row.problem} ({row.case})": why for why, paths in reasons.items()}
        return found

    def _build(
        self, case: JudgedCase, modules: list[nn.Module], row: Result, job: Job
    ) -> dict[nn.Module, Entry]:
        if _setup(row, job).device != case.setup.device:
            raise Unsuitable("it was judged on another device than the fastest solution")
        with importing_from(job.candidate.path.parent, *_folders(job)):
            if row.file not in self._files:
                load = Load(
                    case.setup, str(job.candidate.path), job.source, case.setup.root, False, (0, 0), None
                )
                self._files[row.file] = CandidateModule(load)
            model_class = self._files[row.file].model_class(case.setup)
            return {module: case.build(module, model_class) for module in modules}

    def _try_out(self, case: JudgedCase, entries: dict[nn.Module, Entry], row: Result) -> None:
        """As the model will call them, with the process's own modules and switches."""
        moved = switches.moved()
        try:
            if not case.are_right(entries):
                raise Unsuitable(_SHARED)
        except ModuleNotFoundError as error:
            raise Unsuitable(f"it imports {error.name} in each call; move that to the file's top") from None
        if switch := min(set(switches.moved()) ^ set(moved), default=None):
            raise Unsuitable(f"each call sets {switch} for the whole program; put it back after the call")
        module, entry = next(iter(entries.items()))
        if (here := case.speedup(module, entry, self._frozen)) < self._min_speedup:
            reason = f"its speedup over the module itself is {here:.2f}x"
            if entry.weights and not self._frozen:
                reason += ", with the weights checked in each call; frozen=True leaves that out"
            raise Unsuitable(reason)
        found = Replacement(row.problem, row.case, row.solution, (), row.speedup or 0, here)
        self._chosen.append((found, case, entries))

    def finish(self) -> tuple[list[Replacement], dict[nn.Module, dict[Any, Entry]]]:
        """Checks them all again, since instances for another case have been made since."""
        replaced = []
        tables: defaultdict[nn.Module, dict[Any, Entry]] = defaultdict(dict)
        for each, case, entries in self._chosen:
            if not case.are_right(entries):
                self.left[_label(each)] = _SHARED
                continue
            replaced.append(replace(each, modules=tuple(self._paths[module] for module in entries)))
            for module, entry in entries.items():
                tables[module][case.key] = entry
        return replaced, tables


def _folders(job: Job) -> list[Path]:
    return [job.candidate.problem.reference.parent, *filter(None, [job.root])]


def _setup(row: Result, job: Job) -> Setup:
    if not job.cases:
        raise Unsuitable("its problem.yaml has no such case")
    setup = job.setup(job.cases[0], row.device.partition(":")[0])
    return Setup.of(replace(setup, backward=False))


def _label(row: Result | Replacement) -> str:
    return f"{row.problem}/{row.solution} ({row.case})"
