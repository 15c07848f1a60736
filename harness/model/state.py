"""Puts a model and the random generators back as they were."""

import contextlib
import copy
import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.core.errors import UsageError
from harness.runtime.torch_private import OpOverload, storage_address, uncompiled
from harness.runtime.trees import raw_bytes
from harness.worker.watching import Watcher, is_plain, leaves, written_by

_DEPTH = 4  # reaches the tensors in a module's cache object, and not all that a logger leads to
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, buffers and plain tensor attributes, and those of the modules inside it."""
    found: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    found.update(module.named_buffers(remove_duplicate=False))
    for prefix, inner in module.named_modules():
        for name, value in vars(inner).items():
            if isinstance(value, torch.Tensor):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def holders_in(module: nn.Module) -> list[Any]:
    """The lists, dicts, sets and objects' attributes that its own attributes lead to, such as a config's."""
    found: dict[int, Any] = {}
    for name, value in vars(module).items():
        if name not in _OF_EVERY_MODULE:
            _find_holders(value, found, _DEPTH - 1)
    return list(found.values())


def require_model(model: Any, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"{function}() was given a {type(model).__name__}.", "Give it an nn.Module.")
    for name, tensor in tensors_of(model).items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            hint = "Load its weights, or call a model with lazy modules once."
            raise UsageError(f"The model's {name} has no values yet.", hint)
        if not (tensor.is_cpu or tensor.is_cuda):
            raise UsageError(f"The model's {name} is on {tensor.device}.", "Move it to the CPU or to CUDA.")
    if is_autocast():
        hint = "Call it outside, and cast the model itself to the dtype that you want."
        raise UsageError(f"{function}() does not work under autocast.", hint)


def is_autocast() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


class State(Watcher):
    """A model as it is now. Inside `with`, each of its tensors is copied before an operator writes to it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        holders: dict[int, Any] = {}
        for module in model.modules():
            _find_holders(vars(module), holders, _DEPTH)
        self._holders = [(holder, copy.copy(holder)) for holder in holders.values()]
        held = (item for holder in holders.values() for item in _items(holder))
        self._tensors = {id(item): item for item in held if is_plain(item)}
        self._storages = set(map(_storage, self._tensors.values()))
        self._copies: dict[int, torch.Tensor] = {}
        self._random = _random_state()

    def copy_buffers(self) -> None:
        """A kernel that is no operator can write to them unseen. Parameters would double the memory."""
        for key, tensor in self._tensors.items():
            if not isinstance(tensor, nn.Parameter):
                self._copies[key] = raw_bytes(tensor).clone()

    def run_aten(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        for written in filter(is_plain, leaves(written_by(func, args, kwargs))):
            if _storage(written) in self._storages:
                for key, tensor in self._tensors.items():
                    if key not in self._copies and _storage(tensor) == _storage(written):
                        self._copies[key] = raw_bytes(tensor).clone()
        return func(*args, **kwargs)

    def has_changed(self) -> bool:
        return any(_differs(*pair) for pair in self._holders) or any(self._written())

    def has_drawn(self) -> bool:
        return bool(_comparable(self._random) != _comparable(_random_state()))

    def restore(self) -> None:
        for holder, saved in self._holders:
            if _differs(holder, saved):
                holder.clear()
                holder.extend(saved) if isinstance(holder, list) else holder.update(saved)
        for now, saved in self._written():
            now.copy_(saved)
        python, numpy, generators = self._random
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in generators:
            generator.set_state(state)

    def _written(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for key, saved in self._copies.items():
            if (now := raw_bytes(self._tensors[key])).shape == saved.shape and not torch.equal(now, saved):
                yield now, saved


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[State]:
    """Inside, there are no gradients and no torch.compile. Afterwards the model is as it was."""
    with torch.inference_mode(False), torch.no_grad(), uncompiled():
        state = State(model)
        state.copy_buffers()
        try:
            yield state
        finally:
            state.restore()


def _find_holders(value: Any, found: dict[int, Any], depth: int) -> None:
    if not isinstance(value, dict | list | set):
        is_data = not (callable(value) or isinstance(value, torch.Tensor | ModuleType))
        value = getattr(value, "__dict__", None) if is_data else None
    if value is not None and depth and id(value) not in found:
        found[id(value)] = value
        for item in _items(value):
            _find_holders(item, found, depth - 1)


def _items(holder: Any) -> Any:
    return holder.values() if isinstance(holder, dict) else holder


def _differs(holder: Any, saved: Any) -> bool:
    if len(holder) != len(saved) or isinstance(holder, set):
        return len(holder) != len(saved) or holder != saved
    if isinstance(holder, dict) and holder.keys() != saved.keys():
        return True
    return any(now is not then for now, then in zip(_items(holder), _items(saved), strict=True))


def _storage(tensor: torch.Tensor) -> int:
    return storage_address(tensor.untyped_storage())


def _random_state() -> tuple[Any, Any, list[tuple[torch.Generator, torch.Tensor]]]:
    generators = (torch.default_generator, *torch.cuda.default_generators)
    return random.getstate(), np.random.get_state(), [(each, each.get_state()) for each in generators]


def _comparable(state: Any) -> Any:
    python, (_, keys, *numpy), generators = state
    return python, keys.tobytes(), numpy, [each.numpy().tobytes() for _, each in generators]
