"""Notes when a parameter's `.data` is handed out, since torch counts no write through it."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from harness.runtime.torch_private import storage_address, storage_users

_DATA: Any = torch.Tensor.data
# By a parameter's id, since swap_tensors refuses one that has a weak reference.
_watches: dict[int, tuple[weakref.ref["DataWatch"], ...]] = {}
_changing = threading.RLock()  # the garbage collector may close a watch at any point


class DataWatch:
    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = {id(weight): weight for weight in weights}
        self._users_before: dict[int, int] = {}  # of the memory of each weight that was handed out
        own = weakref.ref(self)
        with _changing:
            _watches.update({key: (*_watches.get(key, ()), own) for key in self._weights})
            nn.Parameter.data = property(_hand_out, _DATA.__set__)  # type: ignore[assignment]
        self.close = weakref.finalize(self, _forget, own, list(self._weights))

    def note(self, weight: torch.Tensor) -> None:
        self._users_before.setdefault(id(weight), _users(weight))

    def may_have_written(self) -> bool:
        """Since the last call. It stays so while more tensors share the memory than before."""
        if not self._users_before:
            return False
        for key, before in list(self._users_before.items()):
            if _users(self._weights[key]) <= before:
                self._users_before.pop(key, None)
        return True


def _users(weight: torch.Tensor) -> int:
    return storage_users(storage_address(weight.untyped_storage()))


def _hand_out(parameter: nn.Parameter) -> Any:
    for each in _watches.get(id(parameter), ()):
        if watch := each():
            watch.note(parameter)
    return _DATA.__get__(parameter)


def _forget(watch: weakref.ref[DataWatch], keys: list[int]) -> None:
    with _changing:
        for key in keys:
            if others := tuple(each for each in _watches.get(key, ()) if each is not watch):
                _watches[key] = others
            else:
                _watches.pop(key, None)
        if not _watches and "data" in vars(nn.Parameter):
            del nn.Parameter.data
