"""What a worker does for the judge. Each public method answers one kind of request."""

import contextlib
import gc
import itertools
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from harness import languages
from harness.core.profile import NCU_VARIABLE
from harness.core.result import Finding, Status
from harness.languages.cuda.extensions import Extensions
from harness.protocol import worker as messages
from harness.protocol.worker import Called, Layout
from harness.runtime.arena import Arena
from harness.runtime.cuda_memory import DriverError
from harness.runtime.fake_gpu import fake_cuda
from harness.runtime.models import Setup, load_module, seed_all
from harness.runtime.storages import clone_all
from harness.runtime.timer import as_if_timed
from harness.runtime.torch_private import uncompiled
from harness.runtime.trees import decode, describe, field_names, flatten, map_tensors, raw_bytes, tensors_in
from harness.runtime.weights import named_weights, possible_state, summarise
from harness.worker import kernels, profiler, switches
from harness.worker.candidate_module import CandidateModule
from harness.worker.data_flow import DataFlow
from harness.worker.faults import as_failure, classify
from harness.worker.gpu_flow import GpuDataFlow
from harness.worker.guards import GuardedMemory, PoisonedMemory
from harness.worker.skipping import Skipper, Spares
from harness.worker.stock import Stock
from harness.worker.timed_calls import TimedCalls
from harness.worker.weights import assign, assigned_on_creation

_MAX_REPEATS = 32
_REPEAT_S = 0.02
_PIECE = 2**26


class CandidateRunner:
    def __init__(self, extensions: Extensions, device: str) -> None:
        self._extensions = extensions
        self._device = device
        self._fake_gpu: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self._path = ""
        self._module: CandidateModule | None = None
        self._model: Any = None
        self._has_been_called = self._is_interpreted = False
        self._held: dict[str, Any] = {}
        self._arena: Arena | None = None
        self.timed = TimedCalls(device)
        self._traced = kernels.Trace()
        self._skipper: Skipper | None = None
        self._spares: list[dict[str, Any]] = []

    @property
    def instruments(self) -> list[object]:
        """The objects whose methods make its answers."""
        return [each for each in (self, self._arena, *self.timed.instruments) if each]

    def load(self, request: messages.Load) -> messages.Loaded:
        self._set_up(request)
        with self._fake_gpu():
            self._module = CandidateModule(request)
        return messages.Loaded([])

    def run_script(self, request: messages.RunScript) -> messages.SelfChecked:
        self._set_up(load := request.load)
        seed_all(request.seed)
        with self._fake_gpu(), torch.enable_grad():  # as when it is run by itself
            sys.argv = [load.path]
            held = load_module("kernelgauge_script", load.path, load.source, load.root).run(
                **request.arguments
            )
        if isinstance(held, torch.Tensor | np.generic) and math.prod(held.shape) == 1:
            held = held.item()
        if not isinstance(held, bool):
            message = (
                f"run() returned {type(held).__name__}; it must return whether its check held, as a bool"
            )
            raise Finding(Status.RUNTIME_ERROR, "no_verdict", message)
        return messages.SelfChecked(held)

    def construct(self, request: messages.Construct) -> messages.Constructed:
        self._model = None
        self.timed.release()
        setup = Setup.of(request.setup)
        reference = setup.load_reference()
        given = self._receive(request.layout)[0] if request.layout else {}
        with self._fake_gpu():
            assert self._module
            model_class = self._module.model_class(setup)
            memory = PoisonedMemory() if request.poisoned else contextlib.nullcontext()
            with memory, assigned_on_creation(model_class, given):
                self._model = setup.make_model(reference, model_class)
        assign(named_weights(self._model), {name: given[name] for name in request.keep})
        state = possible_state(self._model) if request.with_state else {}
        keeps_weights = getattr(model_class, "keeps_weights", False) is True
        return messages.Constructed(summarise(named_weights(self._model)), summarise(state), keeps_weights)

    def attach(self, request: messages.Attach, fd: int) -> messages.Attached:
        self.release()
        if request.on_gpu and os.environ.get(NCU_VARIABLE):
            os.close(fd)
            return messages.Attached(
                "Nsight Compute saves and restores memory, which must be this process's own"
            )
        try:
            self._arena = Arena(request.size, self._device, fd, request.on_gpu)
        except DriverError as error:
            return messages.Attached(str(error))
        return messages.Attached()

    def release(self) -> None:
        if self._arena:
            self._arena.close()
        self._arena = None
        self.timed.release()

    def call(self, request: messages.Call) -> Called:
        ways = {
            "guarded": self._call_guarded,
            "traced": self._call_traced,
            "repeated": self._repeat,
            "held": self._call_and_hold,
        }
        return ways.get(request.mode, self._call)(request.layout)

    def follow(self, request: messages.Follow) -> messages.Followed:
        inputs = self._receive(request.layout)
        gc.collect()  # an earlier model's tensors would pass for given ones

        def follow_calls() -> Any:
            # Inductor's kernels write as a candidate's do. Its own kernels run without torch.compile too.
            with uncompiled(), flow.following():
                return [self._run(inputs) for _ in range(request.calls)][-1]

        try:
            flow = (
                GpuDataFlow(request, tensors_in(inputs), self._extensions.libraries, self._traced.activities)
                if self._device == "cuda"
                else DataFlow(request, tensors_in(inputs))
            )
            output = as_if_timed(follow_calls, self._device)
            state = possible_state(self._model)
            return flow.conclude(flatten(output), [state[name] for name in request.state if name in state])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            traceback.print_exc()
            return messages.Followed(error=f"{type(error).__name__}: {error}")

    def skip_own_kernels(self) -> None:
        self._skipper = Skipper(self._extensions.libraries)

    def call_skipping(self, request: messages.CallSkipping) -> Called:
        self._spares = []
        if not request.keeps_spares:
            return self._call_traced(request.layout)
        spares = Spares(request.layout)
        with uncompiled():
            reply, output = self._trace(request.layout, spares)
        self._spares = spares.in_place_of(flatten(output))
        return reply

    def hand_in_spare(self, request: messages.HandInSpare) -> Called:
        return self._deliver_leaves(self._spares.pop(), request.layout) if self._spares else Called(None, [])

    def call_again(self, request: messages.CallAgain) -> messages.CalledAgain:
        stock = Stock(request.new_paths, request.most_ahead)
        held, self._held, started = self._held, {}, time.monotonic()
        for calls in itertools.count(1):
            stock.note(flatten(self._run(self._receive(request.layout))))
            if self._device == "cuda":
                torch.cuda.synchronize()  # or the host's time would not bound the GPU's
            # Two at least, for buffers that take turns.
            is_enough = calls >= request.calls or (calls > 1 and time.monotonic() - started > _REPEAT_S)
            if is_enough and not stock.wants_more_calls:
                break
        with contextlib.suppress(RuntimeError):  # torch.compile's graphs refuse what they have overwritten
            self._deliver_leaves(held, request.layout)
        return messages.CalledAgain(max(stock.longest, self.timed.take_made_ahead(request.new_paths)))

    def read_state(self, request: messages.ReadState) -> None:
        assert self._arena
        self._arena.pull()
        state = possible_state(self._model)
        for name, slot in request.layout["outputs"].items():
            if name in state and list(state[name].shape) == slot["shape"]:
                self._arena.view(slot).copy_(state[name])
        self._arena.push()

    def record(self, request: messages.Record) -> messages.Profiled:
        return profiler.record(
            self._model, self._receive(request.layout), request, self._extensions.libraries
        )

    def call_counted(self, request: messages.CountedCall) -> None:
        inputs = self._receive(request.layout)
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            self._run(inputs)
            torch.cuda.synchronize()

    def warm_up(self, request: messages.WarmUp) -> messages.WarmedUp:
        assert self._arena
        return self.timed.warm_up(request, self._model, self._receive(request.layout), self._arena)

    def _set_up(self, request: messages.Load) -> None:
        self._path = request.path
        for hooks in languages.hooks().values():
            hooks.prepare(request.interpreted)
        if request.interpreted:
            self._is_interpreted = True
            self._fake_gpu = partial(fake_cuda, "cpu", request.capability)
        kernels.install(self._device)

    def _call(self, layout: Layout) -> Called:
        inputs = self._receive(layout)
        if not os.environ.get("KERNELGAUGE_SANITIZER"):
            return self._deliver(self._run(inputs), layout)
        # The sanitizer knows allocations, and to it the arena is a single one.
        separate = clone_all(inputs)
        output = self._run(separate)
        for staged, used in zip(tensors_in(inputs), tensors_in(separate), strict=True):
            raw_bytes(staged).copy_(raw_bytes(used))
        return self._deliver(output, layout)

    def _call_and_hold(self, layout: Layout) -> Called:
        """An output that is a view of an input is copied, since the judge writes the next inputs there."""
        arena, output = self._arena, self._run(self._receive(layout))
        assert arena
        self._held = map_tensors(lambda each: each.clone() if arena.holds(each) else each, flatten(output))
        return self._deliver(output, layout)

    def _call_guarded(self, layout: Layout) -> Called:
        """New tensors are poisoned and have guard bands."""
        is_first = not self._has_been_called
        try:
            return self._call_with_guards(layout)
        except Exception as error:  # if the guards are not the cause, the plain call fails too
            if is_first and self._works_with_guards(layout):  # unless only a first call does
                raise
            reply = self._call(layout)
            reply.notes.append(f"guard bands on outputs could not be applied ({type(error).__name__})")
            return reply

    def _call_with_guards(self, layout: Layout) -> Called:
        inputs = self._receive(layout)
        with GuardedMemory() as guards:
            output = self._run(inputs)
        reply = self._deliver(output, layout)
        reply.overrun = guards.violation()
        return reply

    def _works_with_guards(self, layout: Layout) -> bool:
        with contextlib.suppress(Exception):
            return bool(self._call_with_guards(layout))
        return False

    def _call_traced(self, layout: Layout) -> Called:
        return self._trace(layout, contextlib.nullcontext())[0]

    def _trace(self, layout: Layout, around: contextlib.AbstractContextManager[Any]) -> tuple[Called, Any]:
        """Also gives the output."""
        inputs = self._receive(layout)

        def trace_call() -> Any:
            with kernels.trace(self._device, self._extensions.libraries) as self._traced, around:
                return self._run(inputs)

        output, trace = as_if_timed(trace_call, self._device), self._traced
        reply = self._deliver(output, layout)
        errors = [*self._extensions.failures, *(hooks.caught for hooks in languages.hooks().values())]
        error = next(filter(None, errors), None)
        caught = as_failure(classify(error, self._path, False, [])) if error else None
        reply.origin = messages.Origin(
            trace.own,
            trace.own_share,
            trace.languages,
            trace.unavailable,
            trace.unjoined,
            caught,
            trace.busy_us,
            len(trace.activities),
        )
        return reply, output

    def _repeat(self, layout: Layout) -> Called:
        """Repeats the last call, and delivers the outputs furthest from those, if any differ."""
        assert self._arena
        started = time.monotonic()
        worst: dict[str, Any] = {}
        furthest = 0.0
        for _ in range(_MAX_REPEATS):
            output = self._run(self._receive(layout))
            leaves = flatten(output)
            gaps = [
                _gap(leaves.get(path), self._arena.view(slot)) for path, slot in layout["outputs"].items()
            ]
            if (gap := max(gaps, default=0.0)) > furthest:
                worst, furthest = map_tensors(torch.clone, leaves), gap
            if time.monotonic() - started > _REPEAT_S:
                break
        return self._deliver_leaves(worst, layout) if furthest else Called(None, [])

    def _run(self, inputs: list[Any]) -> Any:
        self._has_been_called = True
        # torch.compile would ask the driver about the GPU that an interpreter only pretends to have.
        with uncompiled() if self._is_interpreted else contextlib.nullcontext(), self._fake_gpu():
            return self._model(*inputs)

    def _receive(self, layout: Layout) -> list[Any]:
        assert self._arena
        self._arena.pull()
        seed_all(layout["seed"], "call")
        return list(decode(layout["tree"], [self._arena.view(slot) for slot in layout["inputs"]]))

    def _deliver(self, output: Any, layout: Layout) -> Called:
        reply = self._deliver_leaves(flatten(output), layout)
        reply.field_names = field_names(output)
        return reply

    def _deliver_leaves(self, leaves: dict[str, Any], layout: Layout) -> Called:
        """Copies on the same stream, as a user's next operation would: unjoined work is not waited for."""
        assert self._arena
        described = {path: describe(leaf) for path, leaf in leaves.items()}
        for path, slot in layout["outputs"].items():
            found = described.get(path, {"kind": "missing"})
            if (found["kind"], found.get("shape"), found.get("dtype")) == (
                "tensor",
                slot["shape"],
                slot["dtype"],
            ):
                with torch.no_grad():
                    self._arena.view(slot).copy_(leaves[path])
        self._arena.push()
        switched = switches.moved()
        notes = [f"it changed {', '.join(switched)}, which the reference does not see"] if switched else []
        return Called(described, notes)


def _gap(leaf: Any, first: torch.Tensor) -> float:
    if not isinstance(leaf, torch.Tensor) or (leaf.shape, leaf.device) != (first.shape, first.device):
        return math.inf
    if torch.equal(leaf, first):
        return 0.0
    if not leaf.is_floating_point() or leaf.element_size() < 2:
        return math.inf
    pieces = zip(leaf.reshape(-1).split(_PIECE), first.reshape(-1).split(_PIECE), strict=True)
    return max(
        float((new - old).abs_().nan_to_num_(0.0).max())
        if torch.equal(new.isnan(), old.isnan())
        else math.inf
        for new, old in pieces
    )
