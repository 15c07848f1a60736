"""Fits the solutions of one judged case to the modules of a model."""

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from harness.core.settings import Settings
from harness.model.calls import Unsuitable, agree, best_seconds, layout
from harness.model.state import tensors_of
from harness.model.swap import ALIGNMENT, Entry, Swap, inner_hooks, key_of
from harness.model.trace import trace
from harness.runtime.models import Setup
from harness.runtime.torch_private import storage_address
from harness.runtime.trees import flatten, map_tensors, tensors_in, with_leaves
from harness.worker.watching import is_plain
from harness.worker.weights import assign, assigned_on_creation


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
        self._names: list[str] = []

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
        self._names = list(found.weights)

    def build(self, module: nn.Module, model_class: Any, follows: bool) -> Entry:
        """As the judge does, copies the weights in by name if the solution is wrong without that."""
        weights = self._weights(module)
        fixed = {at: self._inputs[at] for at in self._record["fixed_inputs"]}
        expected = module.forward(*self._args, **self._kwargs)
        for by_name in ({}, dict(zip(self._names, weights, strict=True))):
            solution, output = self._construct(model_class, weights, by_name)
            if self._agree(output, expected):
                is_shared = not (by_name or any(each.data_ptr() % ALIGNMENT for each in weights))
                return Entry(
                    solution, weights, fixed, _template(output, expected), not (follows and is_shared)
                )
        raise Unsuitable("it does not give the module's output with the module's weights")

    def follows_weights(self, module: nn.Module, model_class: Any) -> bool:
        """Whether after a write that torch does not count, it gives just what a new instance gives."""
        weights = [each.detach().clone() for each in self._weights(module)]
        if not all(map(torch.is_floating_point, weights)):  # indices and masks cannot safely be changed
            return False
        solution, _ = self._construct(model_class, weights, {})
        for weight in weights:
            weight.data.copy_(weight.double() * 1.25 + 2**-5)
        after = [each.clone() for each in tensors_in(solution(*self._inputs))]
        fresh = tensors_in(self._construct(model_class, weights, {})[1])
        return all(torch.equal(*pair) for pair in zip(after, fresh, strict=True))

    def _construct(
        self, model_class: Any, weights: list[torch.Tensor], by_name: dict[str, torch.Tensor]
    ) -> tuple[Any, Any]:
        """A solution, and its first output."""
        copies = [each.detach().clone() for each in weights]  # a constructor may write into them
        with assigned_on_creation(model_class, by_name):
            given: Any = SimpleNamespace(get_init_inputs=partial(list, copies))
            solution = self.setup.make_model(given, model_class)
        assign(tensors_of(solution) if isinstance(solution, nn.Module) else {}, by_name)
        output = solution(*self._inputs)
        _share_memory(solution, copies, weights)  # only now, since a first call may write into them
        return solution, output

    def are_right(self, entries: dict[nn.Module, Entry]) -> bool:
        """A solution that keeps weights in a global is right only for the module that came last."""
        return all(
            self._agree(entry(self._inputs), module.forward(*self._args, **self._kwargs))
            for module, entry in entries.items()
        )

    def speedup(self, module: nn.Module, entry: Entry) -> float:
        """Over the module itself, which may take a fused path, and with all that a call costs the host."""
        ways = (module.forward, Swap(module, {self.key: entry}))
        calls = [partial(each, *self._args, **self._kwargs) for each in ways]
        before, after = best_seconds(calls, torch.device(self.setup.device))
        return before / after

    def _weights(self, module: nn.Module) -> list[torch.Tensor]:
        own = tensors_of(module)
        return [own[path] for path in self._record["weights"]]


def _share_memory(solution: Any, copies: Iterable[torch.Tensor], weights: Iterable[torch.Tensor]) -> None:
    """Where the solution holds a weight as it is, or a view of one, it gets the model's own memory."""
    originals = {
        storage_address(copy.untyped_storage()): weight
        for copy, weight in zip(copies, weights, strict=True)
        if layout(copy) == layout(weight) and weight.data_ptr() % ALIGNMENT == 0 and torch.equal(copy, weight)
    }
    for tensor in filter(is_plain, tensors_of(solution).values() if isinstance(solution, nn.Module) else ()):
        weight = originals.get(storage_address(tensor.untyped_storage()))
        if weight is not None and weight.dtype == tensor.dtype:
            offset = int(weight.storage_offset() + tensor.storage_offset())
            tensor.data = tensor.new_empty(0).set_(
                weight.untyped_storage(), offset, tensor.shape, tensor.stride()
            )


def _template(output: Any, expected: Any) -> Any:
    """None if the solution's output can be handed on as it is."""
    if _form(output) == _form(expected):
        return None
    leaves = map_tensors(lambda each: torch.empty_like(each, device="meta"), flatten(expected))
    return with_leaves(expected, leaves)


def _form(node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        return layout(node)
    if isinstance(node, list | tuple | dict):
        return type(node), [_form(item) for item in (node.items() if isinstance(node, dict) else node)]
    return type(node)
