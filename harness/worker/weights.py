"""Gives a candidate the reference's weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules import module as hooks

from harness.runtime.weights import named_weights


def assign(weights: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]) -> None:
    for name, weight in weights.items():
        if name in values and weight.numel() == values[name].numel():
            weight.data.copy_(values[name].reshape(weight.shape))


@contextlib.contextmanager
def assigned_on_creation(model_class: Any, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Sets each weight as the constructor attaches it, so that what it derives from them follows."""

    def attached(owner: torch.nn.Module, name: str, part: Any) -> None:
        if type(owner) is model_class and part is not None:
            inside = {f"{name}.{key}": weight for key, weight in named_weights(part).items()}
            assign({name: part} if isinstance(part, torch.Tensor) else inside, values)

    with (
        hooks.register_module_module_registration_hook(attached),
        hooks.register_module_parameter_registration_hook(attached),
        hooks.register_module_buffer_registration_hook(attached),
    ):
        yield
