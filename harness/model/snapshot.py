"""All that a solution could use to count its calls, as far as it can be seen from outside."""

import array
import ctypes
import gc
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.live.whose import is_users
from harness.runtime.trees import raw_bytes
from harness.worker.watching import is_plain

_ARRAYS = (np.ndarray, bytearray, array.array, ctypes.Array, ctypes._SimpleCData)
_HEADER = object.__basicsize__  # which has the count of references
_LOADED, _WRITABLE = 1, 2  # an ELF segment's type and flag


class Snapshot:
    """The objects and tensors that `solution` leads to, and the static variables of `libraries`."""

    def __init__(self, solution: Any, libraries: Iterable[str]) -> None:
        self._statics = [ctypes.string_at(*part) for each in libraries for part in _writable_parts(each)]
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

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and (self._statics, self._bytes, self._ids()) == (other._statics, other._bytes, other._ids())
            and all(map(torch.equal, self._tensors, other._tensors))
        )

    def _ids(self) -> dict[int, list[int]]:
        return {key: list(map(id, parts)) for key, (_, parts) in self._held.items()}


def _is_followed(node: Any) -> bool:
    """Not into installed code, whose caches and statistics change in any call."""
    kind = type(node)
    if issubclass(kind, ModuleType):
        return is_users(node)
    is_code = issubclass(kind, type | FunctionType)
    name = str((node if is_code else kind).__module__)
    if not is_code and (issubclass(kind, nn.Module) or name.partition(".")[0] in sys.stdlib_module_names):
        return True
    return name not in sys.modules or is_users(sys.modules[name])


def _writable_parts(library: str) -> Iterator[tuple[int, int]]:
    """Their addresses and sizes. A handle of glibc's begins with the library's address."""
    base = ctypes.c_size_t.from_address(ctypes.CDLL(library, os.RTLD_NOLOAD)._handle).value
    table, count = struct.unpack("<32xQ16xH", ctypes.string_at(base, 58))
    for kind, flags, start, size in struct.iter_unpack(
        "<II8xQ16xQ8x", ctypes.string_at(base + table, 56 * count)
    ):
        if kind == _LOADED and flags & _WRITABLE:
            yield base + start, size
