"""Finds the weights that live objects hold, so that the judge moves, casts and stresses them."""

from typing import Any

import torch
from torch import nn

from harness.runtime.torch_private import storage_address
from harness.runtime.weights import HELD, OWN

Weights = dict[str, torch.Tensor]


def weights_of(reference: Any, held: list[Any]) -> Weights:
    """A module's own keep their names. It may hold others too, as through a global."""
    if isinstance(reference, type):
        return {}
    if not isinstance(reference, nn.Module):
        return _of_held(held)
    own = _named(reference)
    known = set(map(_memory, own.values()))
    return own | {HELD + name: each for name, each in _of_held(held).items() if _memory(each) not in known}


def _of_held(held: list[Any]) -> Weights:
    """Those of the modules and parameters among these objects. Those of a single module keep their names."""
    modules = [each for each in held if isinstance(each, nn.Module)]
    inner = {id(part) for module in modules for part in (*module.children(), *module.parameters())}
    outer = [each for each in held if isinstance(each, nn.Module | nn.Parameter) and id(each) not in inner]
    if len(outer) == 1 and isinstance(outer[0], nn.Module):
        return _named(outer[0])
    whole = nn.Module()
    for index, each in enumerate(outer):
        setattr(whole, f"held{index}", each)
    return _named(whole)


def weights_beside(of_reference: Weights, candidate: Any, held: list[Any]) -> Weights:
    """Those of the reference that a candidate holds, by the reference's names, and then its own.

    A view counts as its weight, as with `weight.data`, since it follows what is written there.
    """
    found = {_memory(each) for each in held if isinstance(each, torch.Tensor)}
    shared = {name: weight for name, weight in of_reference.items() if _memory(weight) in found}
    given = set(map(id, of_reference.values()))
    own = weights_of(candidate, [each for each in held if not _is_among(each, given)])
    if isinstance(candidate, nn.Module):  # what it shows itself keeps its names
        shown = _named(candidate)
        taken = set(map(_memory, shown.values()))
        shared = {HELD + n if n in shown else n: w for n, w in shared.items() if _memory(w) not in taken}
    known, prefix = set(map(id, shared.values())), OWN if shared else ""
    return shared | {prefix + name: weight for name, weight in own.items() if id(weight) not in known}


def _is_among(value: Any, weights: set[int]) -> bool:
    """Whether it is one of these weights, or a module with no others."""
    return weights.issuperset(map(id, _named(value).values() if isinstance(value, nn.Module) else [value]))


def _named(module: nn.Module) -> Weights:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _memory(tensor: torch.Tensor) -> int:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return storage_address(tensor.untyped_storage()) if is_dense else id(tensor)
