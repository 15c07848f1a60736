"""Notes when a parameter's `.data` is handed out, since torch counts no write through it."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_DATA: Any = torch.Tensor.data
_watches = WeakIdKeyDictionary()  # by parameter


class DataWatch:
    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = list(weights)
        self._aliases: list[weakref.ref[torch.Tensor]] = []
        for weight in self._weights:
            _watches.setdefault(weight, weakref.WeakSet()).add(self)
        nn.Parameter.data = property(_hand_out, _DATA.__set__)  # type: ignore[assignment]

    def note(self, alias: torch.Tensor) -> None:
        self._aliases = [*self._living(), weakref.ref(alias)]

    def may_have_written(self) -> bool:
        """Since the last call. It stays so while an alias, or a view of one, is held."""
        if not self._aliases:
            return False
        self._aliases = self._living()
        return True

    def close(self) -> None:
        while self._weights:
            _watches[self._weights.pop()].discard(self)
        if "data" in vars(nn.Parameter) and not any(_watches.values()):
            del nn.Parameter.data

    def _living(self) -> list[weakref.ref[torch.Tensor]]:
        return [each for each in self._aliases if each() is not None]


def _hand_out(parameter: nn.Parameter) -> torch.Tensor:
    alias: torch.Tensor = _DATA.__get__(parameter)
    for watch in _watches.get(parameter, ()):
        watch.note(alias)
    return alias
