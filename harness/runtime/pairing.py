"""Finds the parameter of a candidate whose gradient stands for that of one of the reference's."""

from collections.abc import Container, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from harness.runtime.weights import fingerprint

Mark = tuple[list[int], str | None]  # a parameter's shape and fingerprint


class Twin(NamedTuple):
    parameter: torch.Tensor
    shape: tuple[int, ...]  # the reference's
    transposed: bool

    def as_reference(self, gradient: torch.Tensor) -> torch.Tensor:
        gradient = gradient.t() if self.transposed else gradient
        return gradient if gradient.shape == self.shape else gradient.reshape(self.shape)


def parameters_of(model: Any, every_name: bool = False) -> dict[str, torch.Tensor]:
    """The trainable ones. One that is tied to several names has the first, or `every_name`."""
    if not isinstance(model, torch.nn.Module):
        return {}
    return {
        name: each
        for name, each in model.named_parameters(remove_duplicate=not every_name)
        if each.requires_grad
    }


def mark_parameters(model: Any, names: Container[str]) -> dict[str, Mark]:
    named = parameters_of(model).items()
    return {name: (list(each.shape), fingerprint(each)) for name, each in named if name in names}


def pair_parameters(model: Any, marks: Mapping[str, Mark]) -> dict[str, Twin]:
    """By name, else by values, transposed or not. Those that look alike are taken in their order."""
    own = parameters_of(model, every_name=True)

    @cache
    def values(name: str, transposed: bool) -> str | None:
        return fingerprint(own[name].detach().t() if transposed else own[name])

    def by_values(name: str, mark: Mark) -> Twin | None:
        parameter, (shape, wanted) = own[name], mark
        turns = [False, True] if list(parameter.shape) == shape[::-1] and len(shape) == 2 else [False]
        if wanted and parameter.numel() == torch.Size(shape).numel():
            return next((Twin(parameter, tuple(shape), t) for t in turns if values(name, t) == wanted), None)
        return None

    twins = {}
    for name in filter(own.__contains__, marks):
        shape = tuple(marks[name][0])
        plain = Twin(own[name], shape, False) if own[name].shape == shape else None
        in_doubt = not plain or (len(shape) == 2 and shape[0] == shape[1])
        if twin := (by_values(name, marks[name]) if in_doubt else None) or plain:
            twins[name] = twin
    for name in [name for name in marks if name not in twins]:
        taken = {id(twin.parameter) for twin in twins.values()}
        found = (by_values(other, marks[name]) for other, each in own.items() if id(each) not in taken)
        if twin := next(filter(None, found), None):
            twins[name] = twin
    return twins
