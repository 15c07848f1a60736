"""All that a solution could use to count its calls, as far as it can be seen from outside."""

import array
import ctypes
import gc
import sys
from _ctypes import CFuncPtr
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.live.whose import is_users
from harness.runtime.trees import raw_bytes
from harness.worker.watching import is_plain

_ARRAYS = (np.ndarray, bytearray, array.array, ctypes.Array, ctypes._SimpleCData)
_NATIVE = (ctypes.CDLL, CFuncPtr, torch.ScriptObject)
_HEADER = object.__basicsize__  # which has the count of references


class Snapshot:
    """The objects and tensors that `solution` leads to."""

    def __init__(self, solution: Any) -> None:
        self._held: dict[int, tuple[Any, list[Any]]] = {}  # kept alive, so that no id is used again
        self._tensors: list[torch.Tensor] = []
        self._bytes: list[bytes] = []
        pending = [solution]
        while pending:
            if id(node := pending.pop()) not in self._held:
                self._held[id(node)] = node, (parts := gc.get_referents(node) if _is_followed(node) else [])
                pending += parts
                if type(node) is torch.Tensor and is_plain(node):
                    self._tensors.append(raw_bytes(node).clone())
                elif issubclass(type(node), _ARRAYS):
                    self._bytes.append(node.tobytes() if isinstance(node, np.ndarray) else bytes(node))
                elif issubclass(type(node), Iterator):  # such as itertools.count, whose place is no object
                    self._bytes.append(ctypes.string_at(id(node), type(node).__basicsize__)[_HEADER:])

    @property
    def has_native_code(self) -> bool:
        """Whether it leads to compiled code that is not installed, whose variables cannot be read."""
        return any(_is_native(node) for node, _ in self._held.values())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and (self._bytes, self._ids()) == (other._bytes, other._ids())
            and all(map(torch.equal, self._tensors, other._tensors))
        )

    def _ids(self) -> dict[int, list[int]]:
        return {key: list(map(id, parts)) for key, (_, parts) in self._held.items()}


def _is_native(node: Any) -> bool:
    kind = type(node)
    if issubclass(kind, ModuleType):
        return str(vars(node).get("__file__")).endswith(".so") and is_users(node)
    if kind is BuiltinFunctionType:  # a method of a built-in type has no module
        return bool(node.__module__) and _is_users_name(node.__module__.partition(".")[0])
    return issubclass(kind, _NATIVE) or (type(kind).__name__ == "pybind11_type" and _is_followed(node))


def _is_users_name(name: str) -> bool:
    return name not in sys.modules or is_users(sys.modules[name])


def _is_followed(node: Any) -> bool:
    """Not into installed code, whose caches and statistics change in any call."""
    kind = type(node)
    if issubclass(kind, ModuleType):
        return is_users(node)
    is_code = issubclass(kind, type | FunctionType)
    name = str((node if is_code else kind).__module__)
    if not is_code and (issubclass(kind, nn.Module) or name.partition(".")[0] in sys.stdlib_module_names):
        return True
    return _is_users_name(name)
