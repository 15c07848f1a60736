"""Tells one call of a module from another, compares their outputs, and times them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from harness.core.settings import Settings
from harness.judge.closeness import outside
from harness.judge.reference import as_real
from harness.judge.tolerance import Bounds, bounds_for, magnitude, typical_values
from harness.runtime.trees import describe, flatten

PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_MOST_OUTSIDE = 0.02
_ROUNDS = 7
_ROUND_S = 0.002


class Unsuitable(Exception):
    """Says why a module cannot be captured or replaced, as a sentence about "it"."""


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a kernel may assume about a tensor. The stride of an axis of size 1 means nothing."""
    shape = tensor.shape
    strides = tensor.is_contiguous() or tuple(
        s for n, s in zip(shape, tensor.stride(), strict=True) if n != 1
    )
    return shape, strides, tensor.dtype, tensor.device


def signature(node: Any, tensors: list[torch.Tensor]) -> Any:
    """Equal for arguments that differ only in their tensors' values. Adds each tensor to `tensors` once."""
    kind = type(node)
    if kind in _TENSORS:
        for index, seen in enumerate(tensors):
            if seen is node:
                return index
        if node.is_nested or node.layout is not torch.strided:
            raise Unsuitable("it takes a sparse or nested tensor")
        tensors.append(node)
        return layout(node)
    if kind in PLAIN:
        return kind, node
    if kind in _SEQUENCES:
        return kind, *[signature(item, tensors) for item in node]
    if kind is dict:
        return kind, *[(key, signature(item, tensors)) for key, item in node.items()]
    raise Unsuitable(f"it takes a {kind.__name__}, which is neither a tensor nor a plain value")


def inputs_of(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """A call's tensors, in the order in which a captured `forward` takes them. Raises Unsuitable."""
    tensors: list[torch.Tensor] = []
    signature((args, kwargs), tensors)
    return tensors


def agree(actual: Any, expected: Any, settings: Settings, with_ties: bool = False) -> bool:
    """Whether two calls compute the same thing. It is no verdict, so it lets a few roundings go.

    Only `with_ties` may those few be off by more than a rounding of the largest value.
    """
    got, wanted = flatten(actual), flatten(expected)
    if {at: describe(leaf) for at, leaf in got.items()} != {at: describe(x) for at, x in wanted.items()}:
        return False
    for path, leaf in wanted.items():
        if isinstance(leaf, torch.Tensor):
            if leaf.is_cuda and settings.precision == "native":  # cuDNN uses TF32 unless it is told not to
                settings = replace(settings, precision="tf32")
            values = as_real(leaf).contiguous()
            bounds = bounds_for(values.dtype, magnitude(values), settings, margin=2)
            if outside(found := as_real(got[path]), values, bounds).sum() > _MOST_OUTSIDE * values.numel():
                return False
            peak = max(typical_values(values).abs().tolist(), default=0.0)
            widest = bounds_for(values.dtype, peak, replace(settings, atol=None), margin=2).atol
            if not with_ties and outside(found, values, Bounds(bounds.atol + widest, bounds.rtol)).any():
                return False
    return True


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def best_seconds(calls: Sequence[Callable[[], Any]], device: torch.device) -> list[float]:
    """The least time of each on the host's clock. They take turns, so a busy machine slows them alike."""

    def once(call: Callable[[], Any], count: int) -> float:
        wait_for(device)
        started = time.perf_counter()
        for _ in range(count):
            call()
        wait_for(device)
        return (time.perf_counter() - started) / count

    count = max(1, int(_ROUND_S / max(min(once(call, 1), once(call, 1)) for call in calls)))
    rounds = [[once(call, count) for call in calls] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]
