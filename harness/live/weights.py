"""Finds the weights that live objects hold, so that the judge moves, casts and stresses them."""

from typing import Any

import torch
from torch import nn

from harness.runtime.torch_private import storage_address

Weights = dict[str, torch.Tensor]


def weights_of(reference: Any, held: list[Any]) -> Weights:
    """A function has those of the modules that it holds. If that is one module, they keep their names."""
    if isinstance(reference, type):
        return {}
    if isinstance(reference, nn.Module):
        return _named(reference)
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
    known, prefix = set(map(id, shared.values())), "own." if shared else ""
    own = weights_of(candidate, held).items()
    return shared | {prefix + name: weight for name, weight in own if id(weight) not in known}


def _named(module: nn.Module) -> Weights:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _memory(tensor: torch.Tensor) -> int:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return storage_address(tensor.untyped_storage()) if is_dense else id(tensor)
