"""Makes one call of a forward and a backward pass. docs/problems.md has the rules.

The call's last argument is a Plan, so upstream gradients travel, and are guarded, as any input is.

Nothing here launches a kernel or copies a tensor inside the call. Autograd's own work is timed with it: the
cast of a gradient that has another dtype than its tensor, and in wall times its cost on the host.
"""

import itertools
from collections.abc import Callable, Container, Mapping
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

import torch

from harness.runtime import torch_private
from harness.runtime.calls import Wrapper
from harness.runtime.pairing import Mark, Twin, mark_parameters, pair_parameters, parameters_of
from harness.runtime.storages import clone_all
from harness.runtime.trees import ByPath, field_names, flatten, map_tensors, tensors_in

GRADIENT_OF = "the gradient of "
_NO_GRAD_FN = "has no grad_fn; give the kernel a backward pass with torch.autograd.Function"
_NOT_REACHED = "backward gave None for it, or forward does not pass it to autograd"
_NO_TWIN = "ModelNew has no trainable nn.Parameter with its name and shape, or with its values"
# torch.autograd.grad would import sympy, and would run the backward outside any TorchFunctionMode.
_run_backward = torch_private.run_backward


class Plan(TypedDict):
    """What the reference differentiates. Inputs are numbered as `tensors_in` lists them."""

    upstream: dict[str, Any]  # by the output's path
    inputs: list[int]
    written: list[int]
    parameters: dict[str, Mark]


class BothPasses(Wrapper):
    """Returns the outputs and the gradients by path. In place of a missing gradient stands the cause."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._twins: dict[str, Twin] | None = None

    def forward(self, *arguments: Any) -> ByPath:
        *inputs, plan = arguments
        if plan is None:  # a dry run has no reference to follow, and wants only the kernels compiled
            self.explore(inputs)
            return ByPath()
        outputs, sources = self._forward(inputs, plan["inputs"], plan["written"])
        if self._twins is None:  # only now, since a lazy module makes its parameters in its first call
            self._twins = pair_parameters(self.model, plan["parameters"])
        sources |= {name: twin.parameter for name, twin in self._twins.items()}
        fault = _fault_in(outputs, plan["upstream"])
        found = {} if fault else _backward(outputs, plan["upstream"], sources)
        found |= {name: twin.as_reference(found[name]) for name, twin in self._twins.items() if name in found}
        result = ByPath({path: _without_graph(leaf) for path, leaf in outputs.items()})
        result.names = outputs.names
        for name in [*(f"input {index}" for index in plan["inputs"]), *plan["parameters"]]:
            cause = fault or (_NOT_REACHED if name in sources else _NO_TWIN)
            result[GRADIENT_OF + name] = found.get(name, cause)
        return result

    def explore(self, inputs: list[Any]) -> Plan:
        """Differentiates all that can be. `upstream` holds only each gradient's shape and dtype."""
        tensors = tensors_in(inputs)
        floats = [
            index for index, each in enumerate(tensors) if each.is_floating_point() or each.is_complex()
        ]
        versions = [torch_private.write_count(each) for each in tensors]
        outputs, sources = self._forward(inputs, floats, floats)
        upstream = {
            path: torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
            for path, leaf in outputs.items()
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad
        }
        found = _backward(outputs, upstream, sources | parameters_of(self.model))
        return Plan(
            upstream={path: (each.shape, each.dtype) for path, each in upstream.items()},
            inputs=[index for index in floats if f"input {index}" in found],
            written=[
                index for index in floats if torch_private.write_count(tensors[index]) != versions[index]
            ],
            parameters=mark_parameters(self.model, found),
        )

    def _forward(
        self, inputs: list[Any], wanted: Container[int], written: Container[int]
    ) -> tuple[ByPath, dict[str, torch.Tensor]]:
        """The outputs by path, and the graph's leaves. These are new in each call, and share their memory."""
        sources, numbers = {}, itertools.count()

        def track(tensor: torch.Tensor) -> Any:
            if (index := next(numbers)) not in wanted:
                return tensor
            leaf = sources[f"input {index}"] = tensor.detach().requires_grad_()
            return _writable(leaf) if index in written else leaf

        with torch.enable_grad():
            outputs = ByPath(flatten(output := self.model(*map_tensors(track, inputs))))
        if not isinstance(output, torch.Tensor):  # this is timed too
            outputs.names = field_names(output)
        return outputs, sources


class _Writable(torch.autograd.Function):
    """Autograd lets nobody write to a leaf. This is the same memory, but no leaf, and costs no copy."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


_writable: Callable[[torch.Tensor], Any] = _Writable.apply


def _fault_in(outputs: dict[str, Any], upstream: dict[str, torch.Tensor]) -> str | None:
    for path, gradient in upstream.items():
        leaf = outputs.get(path)
        if not isinstance(leaf, torch.Tensor) or leaf.shape != gradient.shape:
            return f"{path} is not a tensor of shape {list(gradient.shape)}"
        if not leaf.requires_grad:
            return f"{path} {_NO_GRAD_FN}"
    return None


def _backward(
    outputs: dict[str, Any], upstream: dict[str, torch.Tensor], sources: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The gradients that exist. No `.grad` is touched, so nothing adds up between calls."""
    if not upstream or not sources:
        return {}
    with torch.autograd.set_multithreading_enabled(False):  # waking the GPU's thread would cost host time
        gradients = _run_backward(
            tuple(outputs[path] for path in upstream),
            tuple(upstream.values()),
            keep_graph=False,
            create_graph=False,
            inputs=tuple(sources.values()),
            allow_unreachable=True,
            accumulate_grad=False,
        )
    return {name: each for name, each in zip(sources, gradients, strict=True) if each is not None}


def _without_graph(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, torch.Tensor) and leaf.requires_grad else leaf


_explored: WeakKeyDictionary[Any, tuple[str, Plan]] = WeakKeyDictionary()


def draw_plan(
    owner: object, make_reference: Callable[[], BothPasses], inputs: list[Any], generator: torch.Generator
) -> Plan:
    """With new upstream gradients. `owner`'s reference is run only if the inputs are of a new kind."""
    kind = repr(map_tensors(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), inputs))
    if owner not in _explored or _explored[owner][0] != kind:
        _explored[owner] = kind, make_reference().explore(clone_all(inputs))
    plan = _explored[owner][1].copy()
    if not plan["inputs"] and not plan["parameters"]:
        raise ValueError(
            "`backward: true` is set, but no input or parameter gets a gradient from Model's outputs; "
            "set `backward: false` for this problem"
        )
    plan["upstream"] = {
        path: _normal(shape, dtype, generator) for path, (shape, dtype) in plan["upstream"].items()
    }
    return plan


def _normal(shape: torch.Size, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    drawn = dtype if dtype.itemsize > 1 else torch.float32  # randn lacks the 8-bit floats
    return torch.randn(shape, dtype=drawn, device=generator.device, generator=generator).to(dtype)


def missing_gradient(path: str, description: Mapping[str, Any]) -> str | None:
    """In words, if what a call returned at `path` should have been a gradient and is none."""
    if path.startswith(GRADIENT_OF) and description.get("kind") == "scalar":
        return f"{path} is missing: {str(description.get('value'))[:300]}"
    return None
