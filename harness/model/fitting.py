"""Fits the solutions of one judged case to the modules of a model."""

from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from harness.core.settings import Settings
from harness.model.aliases import aliases, to_copy
from harness.model.calls import Unsuitable, agree, best_seconds, layout
from harness.model.state import tensors_of
from harness.model.swap import ALIGNMENT, Entry, Swap, inner_hooks, key_of, textless_key_of
from harness.model.texts import is_placeholder, texts_in
from harness.model.trace import Trace, trace
from harness.runtime.models import Setup
from harness.runtime.trees import flatten, map_tensors, with_leaves
from harness.worker.watching import is_plain
from harness.worker.weights import assign, assigned_on_creation

_WARM_UP_CALLS = 16  # a solution may fold its weights in place only after some


class JudgedCase:
    """One case of a captured problem, with inputs as the judge drew them."""

    def __init__(self, setup: Setup, settings: Settings) -> None:
        self.setup = setup
        reference = setup.load_reference()
        self._agree = partial(agree, settings=settings, with_ties=hasattr(reference, "check_output"))
        self._record = reference.CAPTURED
        self._inputs = setup.make_inputs(reference, setup.seed)
        self._args, self._kwargs = reference.as_called(*self._inputs)
        self.key = key_of(self._args, self._kwargs)
        with torch.device("meta"):
            weights = reference.get_init_inputs()
        dtype = getattr(torch, setup.dtype) if setup.dtype else None
        self._layouts = [
            (*layout(each)[:2], dtype if dtype and each.is_floating_point() else each.dtype)
            for each in weights
        ]
        self._trace: Trace | None = None  # of the modules that are the same

    def resembles(self, module: nn.Module) -> bool:
        """Whether it has the class, and weights of the shapes, strides and dtypes that were judged."""
        if type(module).__name__ != self._record["class"]:
            return False
        own = tensors_of(module)
        weights = [own.get(path) for path in self._record["weights"]]
        return [is_plain(each) and layout(cast(torch.Tensor, each))[:3] for each in weights] == self._layouts

    def require_same(self, module: nn.Module) -> None:
        """The class does not show an epsilon or an activation function. The trace does."""
        if any(inner_hooks(module)):
            raise Unsuitable("a module inside it has a hook, which a solution would not call")
        device = torch.empty(0, device=self.setup.device).device
        if other := next((each.device for each in self._weights(module) if each.device != device), None):
            raise Unsuitable(f"it is on {other}, and the case was judged for {device}")
        found = trace(module, module.forward, self._args, self._kwargs)
        if found.digest != self._record["trace"]:
            raise Unsuitable("it does not run the operations that were captured")
        self._trace = found

    def build(self, module: nn.Module, model_class: Any) -> Entry:
        """As the judge does, copies the weights in by name if the solution is wrong without that."""
        assert self._trace
        weights = self._weights(module)
        fixed = {at: self._inputs[at] for at in self._record["fixed_inputs"]}
        expected = module.forward(*self._args, **self._kwargs)
        for by_name in ({}, dict(zip(self._trace.weights, weights, strict=True))):
            copies = [each.detach().clone() for each in weights]  # it may write into them
            solution = self._construct(model_class, copies, by_name)
            if self._agree(output := solution(*self._inputs), expected):
                break
        else:
            raise Unsuitable("it does not give the module's output with the module's weights")
        entry = Entry(solution, weights, fixed)
        wanted = aliases(expected, [*self._inputs, *weights])
        entry.copied = to_copy(aliases(output, [*self._inputs, *copies]), wanted)
        if entry.copied or _form(output) != _form(expected):
            entry.template = _template(expected)
        if aliases(entry(self._inputs), [*self._inputs, *copies]) != wanted:
            raise Unsuitable("the module's output shares memory with another tensor, and its own does not")
        if any(map(is_placeholder, texts_in((self._args, self._kwargs)))):
            entry.textless_key, entry.trace = textless_key_of(self._args, self._kwargs), self._trace
        if not by_name:
            for _ in range(_WARM_UP_CALLS):
                solution(*self._inputs)
            shared = list(map(_may_share, copies, weights))
            given = [_alias(w) if may else w.detach().clone() for w, may in zip(weights, shared, strict=True)]
            entry.solution = self._construct(model_class, given, {})
            entry(self._inputs)  # while its folder can still be imported from
        return entry

    def _construct(
        self, model_class: Any, weights: list[torch.Tensor], by_name: dict[str, torch.Tensor]
    ) -> Any:
        with assigned_on_creation(model_class, by_name):
            given: Any = SimpleNamespace(get_init_inputs=partial(list, weights))
            solution = self.setup.make_model(given, model_class)
        assign(tensors_of(solution) if isinstance(solution, nn.Module) else {}, by_name)
        return solution

    def are_right(self, entries: dict[nn.Module, Entry]) -> bool:
        """A solution that keeps weights in a global is right only for the module that came last."""
        return all(
            self._agree(entry(self._inputs), module.forward(*self._args, **self._kwargs))
            for module, entry in entries.items()
        )

    def speedup(self, module: nn.Module, entry: Entry, frozen: bool) -> float:
        """Over the module itself, which may take a fused path, and with all that a call costs the host."""
        ways = (module.forward, Swap(module, {self.key: entry}, frozen))
        calls = [partial(each, *self._args, **self._kwargs) for each in ways]
        before, after = best_seconds(calls, torch.device(self.setup.device))
        return before / after

    def _weights(self, module: nn.Module) -> list[torch.Tensor]:
        own = tensors_of(module)
        return [own[path] for path in self._record["weights"]]


def _may_share(copy: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether a solution that was given `copy` can be given the model's own memory."""
    return layout(copy) == layout(weight) and torch.equal(copy, weight) and weight.data_ptr() % ALIGNMENT == 0


def _alias(weight: torch.Tensor) -> torch.Tensor:
    """Unlike `detach`, gives an ordinary tensor for one that was made in inference mode."""
    alias = torch.empty(0, dtype=weight.dtype, device=weight.device)
    return alias.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())


def _template(expected: Any) -> Any:
    leaves = map_tensors(lambda t: t.new_empty_strided(t.shape, t.stride(), device="meta"), flatten(expected))
    return with_leaves(expected, leaves)


def _form(node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        return layout(node)
    if isinstance(node, dict):
        return type(node), [(key, _form(item)) for key, item in node.items()]
    if isinstance(node, list | tuple):
        return type(node), list(map(_form, node))
    return type(node)
