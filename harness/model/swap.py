"""What stands in for a module's `forward`. All of it runs on every call, so it is kept cheap."""

import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from harness.model.calls import Unsuitable, signature
from harness.model.checksums import checksums_of
from harness.model.state import borrowed, holders_in, is_autocast
from harness.model.texts import trace_if_same, with_texts
from harness.model.trace import Trace
from harness.runtime import torch_private
from harness.runtime.trees import flatten, with_leaves

ALIGNMENT = 16  # of the widest load. The judge's inputs all have it
_MOST_TEXTS = 32  # that are traced for one module. Where each call has another, that would never pay
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@dataclass
class Entry:
    """A solution for one signature of one module."""

    solution: Callable[..., Any]
    weights: list[torch.Tensor]  # the module's
    fixed: dict[int, torch.Tensor]  # inputs, by position, that were judged with these values alone
    template: Any = None  # the original's output, where the solution's has other containers or strides
    copied: Collection[str] = ()  # outputs that share memory, where the original's do not
    # Where the problem has a placeholder for text: its key with no text, and the operations that were judged.
    textless_key: Any = None
    trace: Trace | None = None

    def __call__(self, inputs: list[torch.Tensor]) -> Any:
        output = self.solution(*inputs)
        if self.template is None:
            return output
        given, wanted = flatten(output), flatten(self.template)
        given |= {path: given[path].clone() for path in self.copied}
        return with_leaves(self.template, {path: _like(given[path], leaf) for path, leaf in wanted.items()})


def _like(value: Any, template: Any) -> Any:
    """The model's next step may be a view, which needs the original's strides, with or without gaps."""
    if not isinstance(value, torch.Tensor) or value.stride() == template.stride():
        return value
    dense = _dense_strides(template.shape, template.stride())
    return value if value.stride() == dense else value.new_empty_strided(value.shape, dense).copy_(value)


@functools.cache
def _dense_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """An expanded axis goes outermost, so that it parts no two that a view could merge."""
    order = sorted(range(len(shape)), key=lambda axis: (strides[axis] != 0, -strides[axis]))
    return torch.empty_permuted(shape, order, device="meta").stride()


def inner_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The tables of the hooks that a solution would not call."""
    tables = [vars(inner)[name] for inner in list(module.modules())[1:] for name in _HOOKS]
    return [*tables, *torch_private.global_forward_hooks()] if tables else []


class _Attributes(dict[str, Any]):
    """A swapped module's `__dict__`. Torch makes shallow copies and DataParallel's replicas with `copy`."""

    def copy(self) -> dict[str, Any]:
        copied = dict(self)
        if isinstance(swap := copied.get("forward"), Swap):  # it would call the first module
            swap.take_out_of(copied)
        return copied


class Swap:
    """Calls a solution where it was judged, and the original otherwise."""

    def __init__(self, module: nn.Module, entries: dict[Any, Entry], frozen: bool) -> None:
        self.module, self.entries = module, entries
        self._first: Callable[..., Any] = module.forward
        self._was_own, self._of_class = "forward" in vars(module), type(module).forward
        self._modules = list(module.modules())
        self.solution_calls = self.original_calls = 0
        self._by_text: dict[Any, Entry | None] = {}  # for calls with text that was not judged
        self._with_placeholders = [entry for entry in entries.values() if entry.trace]
        self._weights = list({id(w): w for entry in entries.values() for w in entry.weights}.values())
        # Torch counts no write to a weight that was made in inference mode.
        self._counted = [each for each in self._weights if not each.is_inference()]
        self._stamps = self._stamp()
        self._memory = [each.detach() for each in self._weights]  # so that other weights get other addresses
        # No test of a solution can show that it will never keep a copy of the weights.
        self._checksums = checksums_of(self._weights) if self._weights and not frozen else None
        functools.update_wrapper(self, self.original, updated=())  # callers read its signature
        self.watch()

    @property
    def original(self) -> Callable[..., Any]:
        """Looked up each time, since libraries patch a class's `forward`."""
        now = type(self.module).forward
        return self._first if self._was_own or now == self._of_class else MethodType(now, self.module)

    @property
    def waits_for_gpu(self) -> bool:
        return self._checksums is not None and self._weights[0].is_cuda

    def __getattr__(self, name: str) -> Any:
        """torch.export reads these from a module's `forward`."""
        if name not in ("__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def watch(self) -> None:
        """Notes the attributes that the solutions were made for."""
        modules = [vars(each) for each in self.module.modules()]
        tables = [each[name] for each in modules for name in _TABLES] + inner_hooks(self.module)
        tables += {id(each): each for inner in self.module.modules() for each in holders_in(inner)}.values()
        self._live = [*modules, *tables]
        self._saved = [*(each | {"training": False} for each in modules), *map(copy.copy, tables)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs: list[torch.Tensor] = []
        try:
            entry = self.entries.get(key := signature((args, kwargs) if kwargs else args, inputs))
            if entry is None and self._with_placeholders:
                entry = self._for_other_text(key, args, kwargs, inputs)
        except Unsuitable:
            entry = None
        if entry is not None and self._may_call(entry, inputs):
            is_same, output = self._guarded(functools.partial(_without_gradients, entry, inputs))
            if is_same:
                self.solution_calls += 1
                return output
        self.original_calls += 1
        return self.original(*args, **kwargs)

    def _guarded(self, call: Callable[[], Any]) -> tuple[bool, Any]:
        if self._checksums is None:
            return True, call()
        guarded = self._checksums.guarded
        if torch.compiler.is_compiling():  # it must neither trace the sums nor leave them out
            guarded = torch.compiler.disable(guarded)
        is_same, output = guarded(call)
        if not is_same:
            self._saved = []
        return is_same, output

    def _for_other_text(
        self, key: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]
    ) -> Entry | None:
        """A placeholder shows only that the captured text changed nothing, so each other one is traced."""
        if key in self._by_text or len(self._by_text) >= _MOST_TEXTS or torch_private.is_transformed():
            return self._by_text.get(key)
        if threading.active_count() > 1:  # a trace rewinds the whole program's random numbers
            return None
        textless = textless_key_of(args, kwargs)
        for entry in self._with_placeholders:
            if entry.trace and entry.textless_key == textless and self._may_call(entry, inputs):
                with borrowed(self.module):
                    as_original(self.module)
                    is_same = trace_if_same(entry.trace, self.module, self.original, (args, kwargs))
                self._by_text[key] = entry if is_same else None
                if is_same:
                    return entry
        return None

    def is_current(self) -> bool:
        """Whether the module is in eval mode, with the attributes and weights that it had."""
        return self._looks_current() and self._guarded(lambda: None)[0]

    def _looks_current(self) -> bool:
        """By all but the weights' values."""
        try:
            return self._live == self._saved and self._stamp() == self._stamps
        except (RuntimeError, ValueError):  # `==` has met another tensor or array in place of one
            return False

    def _may_call(self, entry: Entry, inputs: list[torch.Tensor]) -> bool:
        if torch_private.is_transformed() or _needs_gradient(inputs + self._weights):
            return False
        for tensor in inputs:
            if tensor.data_ptr() % ALIGNMENT or tensor.is_neg() or tensor.is_conj():
                return False
        if is_autocast() or not self._looks_current():
            return False
        if (self._checksums or entry.fixed) and _is_captured():  # a graph's replays would not be checked
            return False
        return not entry.fixed or all(torch.equal(inputs[at], real) for at, real in entry.fixed.items())

    def _stamp(self) -> list[Any]:
        places = [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in self._weights]
        code = [getattr(type(each), "forward", None) for each in self._modules]
        return [*places, *map(torch_private.write_count, self._counted), *code]

    def install(self) -> None:
        vars(self.module)["forward"] = self  # a Swap of a module around this one watches the old table
        self.module.__dict__ = _Attributes(vars(self.module))

    def take_out_of(self, attributes: dict[str, Any]) -> None:
        attributes["forward"] = self.original
        if not self._was_own:
            del attributes["forward"]

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            self.take_out_of(vars(self.module))
        self._checksums = None
        self.entries, self._memory = {}, []  # someone may have wrapped it since, and still call it
        self._by_text, self._with_placeholders = {}, []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the original."""
        if self._was_own:
            return functools.partial, (self.original,)
        return functools.partial, (type(self.module).forward, self.module)


def _without_gradients(entry: Entry, inputs: list[torch.Tensor]) -> Any:
    if not torch.is_grad_enabled():
        return entry(inputs)
    with torch.no_grad():  # the solution's own parameters would ask for gradients
        return entry(inputs)


def _is_captured() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _needs_gradient(tensors: list[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def key_of(args: Any, kwargs: dict[str, Any]) -> Any:
    """As a Swap looks it up."""
    return signature((args, kwargs) if kwargs else args, [])


def textless_key_of(args: Any, kwargs: dict[str, Any]) -> Any:
    return key_of(*with_texts(lambda _: "", (args, kwargs)))


def swaps_in(modules: Iterable[nn.Module]) -> list[Swap]:
    return [found for each in modules if isinstance(found := vars(each).get("forward"), Swap)]


def as_original(model: nn.Module) -> None:
    """Puts a borrowed model in eval mode, with no solutions in it."""
    for swap in swaps_in(model.modules()):
        vars(swap.module)["forward"] = swap.original
    for module in model.modules():
        module.training = False
