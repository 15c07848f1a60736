"""Runs a model, divides it into modules that do not overlap, and times them where they run."""

import copy
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from harness.core.errors import UsageError
from harness.model.calls import Unsuitable, inputs_of, layout, signature, wait_for
from harness.model.state import State, tensors_of
from harness.model.swap import as_original
from harness.model.texts import without_unused_text
from harness.model.trace import NoWork, Trace, trace
from harness.runtime.storages import clone_all
from harness.runtime.trees import map_tensors, tensors_in

_MOST_LAYERS = 8  # in one problem. With more, it is a stage of the network, and no kernel
_RUNS = 5

Around = Callable[[nn.Module, Callable[..., Any], Any, dict[str, Any]], Any]


@dataclass(eq=False)
class Call:
    """All the calls with one trace and one set of shapes. The first stands for them."""

    module: nn.Module
    trace: Trace
    args: Any
    kwargs: dict[str, Any]
    inputs: list[torch.Tensor]
    weights: list[torch.Tensor]
    paths: dict[str, None] = field(default_factory=dict)
    count: int = 0
    seconds: float = 0.0  # of all of them
    host_seconds: float = 0.0


class Survey:
    """`seconds` is the time of one call of the model, and `calls` are its parts."""

    def __init__(self, model: nn.Module, args: Any, kwargs: dict[str, Any], state: State) -> None:
        self.calls: dict[Any, Call] = {}
        self.unsuitable: dict[str, str] = {}  # by the module's path
        self.seconds = 0.0
        self._model, self._arguments, self._state = model, (args, kwargs), state
        self._paths = {module: path for path, module in model.named_modules()}
        self._found: dict[tuple[nn.Module, Any], Call] = {}
        self._is_inside = False
        tensors = [*tensors_of(model).values(), *tensors_in(self._arguments)]
        self.device = next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))
        try:
            self._run(watched=True)
        except Exception as error:
            hint = "Give arguments that the model takes in eval mode, and that copy.deepcopy can copy."
            raise UsageError(f"The model cannot be called: {type(error).__name__}: {error}", hint) from error

    def small_modules(self) -> set[nn.Module]:
        """Single layers, and the modules that call only a few of those. The model itself is divided."""
        inside: defaultdict[nn.Module, set[nn.Module]] = defaultdict(set)
        stack: list[nn.Module] = []

        def note(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            if stack:
                inside[stack[-1]].add(module)
            stack.append(module)
            try:
                return forward(*args, **kwargs)
            finally:
                stack.pop()

        # A parametrization, such as weight_norm, is a part of its layer.
        layers = {each for each, path in self._paths.items() if "parametrizations" not in path.split(".")}
        self._run(dict.fromkeys(layers, note), watched=True)
        large = {m for m, called in inside.items() if len(called) > _MOST_LAYERS or called & inside.keys()}
        return layers - large - ({self._model} if inside else set())

    def record(self, chosen: Collection[nn.Module]) -> None:
        """Traces the outermost of `chosen`. Where one is unsuitable, those inside it get their turn."""

        def visit(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            try:
                with self._inside():
                    self._add(module, forward, args, kwargs)
                    return forward(*args, **kwargs)
            except Unsuitable as reason:
                if not isinstance(reason, NoWork):
                    self.unsuitable[self._paths[module]] = str(reason)
            return forward(*args, **kwargs)

        self._run(dict.fromkeys(chosen, visit), watched=True)

    def measure(self) -> None:
        """Each gets its least time over several runs. The whole is timed apart, since clocks cost time."""
        parts, wholes = zip(*((self._time_parts(), self._run()) for _ in range(_RUNS)), strict=True)
        for call in self.calls.values():
            call.seconds, call.host_seconds = min(each[call] for each in parts)
        self.seconds = max(min(wholes), sum(call.seconds for call in self.calls.values()))

    def _add(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        found = trace(module, forward, args, kwargs)
        own, called_as = tensors_of(module), signature((args, kwargs), [])
        found, (args, kwargs) = without_unused_text(found, module, forward, (args, kwargs))
        weights = [own[path] for path in found.weights.values()]
        key = (type(module), found.digest, signature((args, kwargs), []), *map(layout, weights))
        if key not in self.calls:
            args, kwargs = clone_all((args, kwargs))
            self.calls[key] = Call(module, found, args, kwargs, inputs_of(args, kwargs), weights)
        self._found[module, called_as] = call = self.calls[key]
        call.paths[self._paths[module]] = None
        call.count += 1

    def _time_parts(self) -> dict[Call, tuple[float, float]]:
        """On the device and on the host."""
        spans: list[tuple[Call, _Moment, _Moment]] = []

        def visit(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            try:
                call = self._found[module, signature((args, kwargs), [])]
            except (Unsuitable, KeyError):
                return forward(*args, **kwargs)
            with self._inside():
                start = _Moment(self.device)
                output = forward(*args, **kwargs)
                spans.append((call, start, _Moment(self.device)))
            return output

        self._run({module: visit for module, _ in self._found})
        parts = dict.fromkeys(self.calls.values(), (0.0, 0.0))
        for call, start, end in spans:
            parts[call] = (parts[call][0] + start.until(end), parts[call][1] + end.host - start.host)
        return parts

    def _run(self, arounds: Mapping[nn.Module, Around] = {}, watched: bool = False) -> float:
        """Returns the seconds. Hooks would not do: nn.TransformerEncoderLayer is not fused if it has one."""
        as_original(self._model)
        for module, around in arounds.items():
            vars(module)["forward"] = self._wrapped(module, module.forward, around)
        # The model may write into its arguments, as into a cache. deepcopy refuses a tensor with a history.
        given = tensors_in(self._arguments)
        copies = dict(zip(map(id, given), clone_all(map_tensors(torch.Tensor.detach, given)), strict=True))
        args, kwargs = copy.deepcopy(self._arguments, copies)
        wait_for(self.device)
        started = time.perf_counter()
        with self._state if watched else nullcontext():
            self._model(*args, **kwargs)
        wait_for(self.device)
        seconds = time.perf_counter() - started
        self._state.restore()
        return seconds

    def _wrapped(self, module: nn.Module, forward: Callable[..., Any], around: Around) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs) if self._is_inside else around(module, forward, args, kwargs)

        return wrapper

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False


class _Moment:
    """On a GPU it is a place in the stream, so that nothing has to wait."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))
        self.host = time.perf_counter()

    def until(self, end: "_Moment") -> float:
        if self._event is None or end._event is None:
            return end.host - self.host
        return float(self._event.elapsed_time(end._event)) / 1e3
