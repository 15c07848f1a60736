"""Nested inputs and outputs."""

import copy
import dataclasses
import enum
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.protocol.worker import Description
from harness.runtime.packed import Packed

SCALARS = (bool, int, float, str, type(None))
UPDATED = "the updated "  # begins the path of what a call has put into one of its arguments
_SEQUENCES = (list, tuple, deque)
_SPELT_OUT = (torch.dtype, enum.Enum, bytes, complex, slice, range)
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)

FieldNames = dict[str, list[str]]  # of each named tuple, by its path


class ByPath(dict[str, Any]):
    """Leaves that have their paths already. `names` are the `field_names` of the tree that they were in."""

    names: FieldNames | None = None


@dataclasses.dataclass
class Arguments:
    """All of a call's arguments, where they hold keywords or objects. No call can change them."""

    packed: Packed
    _ready: Any = dataclasses.field(default=None, repr=False)

    @cached_property
    def leaves(self) -> dict[str, Any]:
        return _flatten_arguments(*self.packed.unpack())

    def prepared(self) -> "Arguments":
        """Does ahead what would otherwise be timed with the first call."""
        self._ready = args, kwargs = self.packed.unpack()
        self.leaves = _flatten_arguments(args, kwargs)
        return self

    def take(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        ready, self._ready = self._ready, None
        args, kwargs = ready or self.packed.unpack()
        return args, kwargs


class Outcome(NamedTuple):
    """A call's output, and its arguments as it has left them."""

    output: Any
    before: Arguments
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def updates(self) -> dict[str, Any]:
        """What it has added, replaced or removed. Writes to a tensor are found from its memory."""
        old, new = self.before.leaves, _flatten_arguments(self.args, self.kwargs)
        found = {path: leaf for path, leaf in new.items() if path not in old or not _is_same(old[path], leaf)}
        gone = (path for path, leaf in old.items() if path not in new and not isinstance(leaf, tuple | None))
        return {UPDATED + path: leaf for path, leaf in (found | dict.fromkeys(gone, "removed")).items()}


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (not isinstance(old, torch.Tensor) and describe(old) == describe(new))


def _flatten_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, value in _by_name(args, kwargs).items():
        _collect(value, name, leaves, {}, ())
    return leaves


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {f"args[{index}]": each for index, each in enumerate(args)} | kwargs


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied once to each tensor, even one that stands twice."""
    return _map(function, tree, {})


def _map(function: Callable[[torch.Tensor], Any], node: Any, done: dict[int, Any]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would hold gigabytes until it is collected."""
    if isinstance(node, torch.Tensor):
        if id(node) not in done:
            done[id(node)] = function(node)
        return done[id(node)]
    if isinstance(node, list | tuple) and not isinstance(node, torch.Size):
        items = [_map(function, item, done) for item in node]
        return (
            node._make(items) if hasattr(node, "_make") else items if isinstance(node, list) else tuple(items)
        )
    if isinstance(node, dict):
        return {key: _map(function, item, done) for key, item in node.items()}
    if type(node) is Arguments:
        return Arguments(node.packed._replace(tensors=_map(function, node.packed.tensors, done)))
    return node


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, tree)
    return found


def flatten(tree: Any, path: str = "output") -> dict[str, Any]:
    """Leaves by their path, such as output[1]['mean'].keys. Lists and tuples count as the same."""
    if type(tree) is ByPath:
        return dict(tree)
    if type(tree) is Outcome:
        return flatten(tree.output, path) | tree.updates()
    leaves: dict[str, Any] = {}
    _collect(tree, path, leaves, {}, ())
    return leaves


def field_names(tree: Any, path: str = "output") -> FieldNames:
    """Paths go by position, so that a plain tuple can stand for a named one. These are what they omit."""
    if type(tree) is ByPath:
        return dict(tree.names or {})
    names: FieldNames = {}
    if type(tree) is Outcome:
        for name, value in _by_name(tree.args, tree.kwargs).items():
            names |= field_names(value, UPDATED + name)
        return field_names(tree.output, path) | names
    _collect(tree, path, {}, names, ())
    return names


def _collect(node: Any, path: str, leaves: dict[str, Any], names: FieldNames, above: tuple[int, ...]) -> None:
    if type(node) in SCALARS or isinstance(node, torch.Tensor):
        leaves[path] = node
    elif id(node) in above:
        leaves[path] = "an object that holds it"
    elif any(parts := _parts(node)):
        above += (id(node),)
        # The types in torch.return_types have no `_fields`.
        if isinstance(node, tuple) and (fields := getattr(node, "__match_args__", None)):
            names[path] = list(fields)
        for key, item in parts[0].items():
            _collect(item, f"{path}[{key!r}]", leaves, names, above)
        for name, value in parts[1].items():
            _collect(value, f"{path}.{name}", leaves, names, above)
    else:
        leaves[path] = _as_leaf(node)


def _parts(node: Any) -> tuple[Mapping[Any, Any], dict[str, Any]]:
    """Its items and its attributes. A dataclass counts as a dict of its fields."""
    if type(node) in _SEQUENCES or isinstance(node, tuple):
        return dict(enumerate(node)), {}
    if isinstance(node, (*SCALARS, torch.Tensor, *_SPELT_OUT, *_CODE)):
        return {}, {}
    state = object.__getstate__(node) if type(node).__module__ != "builtins" else None
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})  # type: ignore[call-overload]
    items: dict[Any, Any]
    if dataclasses.is_dataclass(node):
        items = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    elif isinstance(node, Mapping):
        items = dict(node)
        attributes.pop("data", None)  # where a UserDict keeps them
    else:
        items = dict(enumerate(node)) if isinstance(node, _SEQUENCES) else {}
    return items, {name: value for name, value in attributes.items() if name not in items}


def _as_leaf(node: Any) -> Any:
    """What two processes can compare of it."""
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, (*_SEQUENCES, Mapping)):
        return ()
    if isinstance(node, torch.device):  # an interpreter makes one up, and a tensor's own is compared anyway
        return "a device"
    if isinstance(node, set | frozenset):
        return repr(sorted(map(repr, node)))
    if isinstance(node, _CODE):
        return node.__name__
    return repr(node) if isinstance(node, _SPELT_OUT) else node


def with_leaves(tree: Any, leaves: Mapping[str, Any], path: str = "output") -> Any:
    """The inverse of `flatten`: an output of the same kind as `tree`, with other tensors and numbers."""
    if type(tree) is Outcome:
        return with_leaves(tree.output, leaves, path)
    if path in leaves:
        return leaves[path] if isinstance(tree, (*SCALARS, torch.Tensor, np.generic)) else tree
    items, attributes = _parts(tree)
    items = {key: with_leaves(item, leaves, f"{path}[{key!r}]") for key, item in items.items()}
    if isinstance(tree, tuple):
        return tree._make(items.values()) if hasattr(tree, "_make") else type(tree)(items.values())
    if isinstance(tree, Mapping) and not hasattr(tree, "__setitem__"):
        return items
    made = copy.copy(tree)
    for key, item in items.items():
        if dataclasses.is_dataclass(tree):
            object.__setattr__(made, key, item)
        if not dataclasses.is_dataclass(tree) or (isinstance(tree, Mapping) and key in tree):
            made[key] = item
    for key in tree if isinstance(tree, OrderedDict) else ():  # a ModelOutput is indexed by position too
        made.move_to_end(key)
    for name, value in attributes.items():
        object.__setattr__(made, name, with_leaves(value, leaves, f"{path}.{name}"))
    return made


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(leaf: Any) -> Description:
    """What must agree between two outputs before their values are worth comparing."""
    if isinstance(leaf, SCALARS):
        return {"kind": "scalar", "value": leaf}
    if type(leaf) not in (torch.Tensor, torch.nn.Parameter):
        subclass = " (a tensor subclass)" if isinstance(leaf, torch.Tensor) else ""
        return {"kind": "empty list" if isinstance(leaf, list | tuple) else type(leaf).__name__ + subclass}
    kind = "tensor" if leaf.layout is torch.strided else f"{leaf.layout} tensor"
    return {
        "kind": kind,
        "shape": list(leaf.shape),
        "dtype": dtype_name(leaf.dtype),
        "device": leaf.device.type,
    }


def encode(node: Any, place: Callable[[torch.Tensor], int]) -> Any:
    """Inputs as JSON, each tensor replaced by the index that `place` gives it."""
    if isinstance(node, torch.Tensor):
        return {"tensor": place(node)}
    if isinstance(node, SCALARS):
        return node
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, torch.dtype):
        return {"dtype": dtype_name(node)}
    if isinstance(node, Arguments):
        return {"packed": node.packed.to_text(), "tensors": list(map(place, node.packed.tensors))}
    if isinstance(node, list | tuple):
        return {"list" if isinstance(node, list) else "tuple": [encode(item, place) for item in node]}
    if isinstance(node, dict):
        return {"dict": [[encode(key, place), encode(item, place)] for key, item in node.items()]}
    raise TypeError(f"a {type(node).__name__} cannot be sent to a worker")


def encode_inputs(inputs: list[Any]) -> Any:
    """Tensors are numbered as `tensors_in` lists them."""
    order = {id(tensor): index for index, tensor in enumerate(tensors_in(inputs))}
    return encode(inputs, lambda tensor: order[id(tensor)])


def decode(node: Any, tensors: list[torch.Tensor]) -> Any:
    match node:
        case {"tensor": index}:
            return tensors[index]
        case {"dtype": name}:
            return getattr(torch, name)
        case {"packed": text, "tensors": indices}:
            return Arguments(Packed.from_text(text, [tensors[index] for index in indices])).prepared()
        case {"list": items}:
            return [decode(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(decode(item, tensors) for item in items)
        case {"dict": pairs}:
            return {decode(key, tensors): decode(item, tensors) for key, item in pairs}
    return node


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last, whatever its strides."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    length = (reach + 1) * tensor.element_size() if tensor.numel() else 0
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(
        tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size(), (length,), (1,)
    )


def count_bytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))
