"""Records the torch functions that one call of a module runs, as the source of a `forward`.

The source needs only torch. So it does not matter where the module's class is defined, and no judge or
worker has to import the user's packages. Two modules with the same source are the same problem.
"""

import ast
import dataclasses
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, resolve_name

from harness.core.records import digest
from harness.model.calls import PLAIN, Unsuitable, inputs_of
from harness.model.code import Names, Step, body_lines, method_call, parse
from harness.model.state import State, is_autocast, tensors_of
from harness.runtime import torch_private
from harness.runtime.storages import clone_all
from harness.runtime.trees import flatten, tensors_in
from harness.worker.watching import is_plain, leaves, operator_name

MAX_STEPS = 2000
_NAMESPACES = {"F": nn.functional, "torch": torch}
_ABOUT_LAYOUT = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "__len__"}
_ABOUT_LAYOUT |= {"is_contiguous", "is_floating_point", "is_complex", "get_device", "result_type", "type"}
_MAY_DO_NOTHING = ("to", "type", "float", "half", "bfloat16", "contiguous", "dropout", "alpha_dropout")


@dataclass(frozen=True)
class Trace:
    """`inputs` are in the order of `signature`. `weights` has each one's name here, and in the module."""

    inputs: tuple[str, ...]
    weights: Mapping[str, str]
    body: tuple[str, ...]
    arguments: str  # the call's (args, kwargs), in terms of `inputs`
    used: frozenset[str]
    containers: Any  # the types in its output, which `body` spells as plain ones

    @property
    def digest(self) -> str:
        return digest(self.inputs, list(self.weights.items()), self.body, self.arguments)[:16]


class NoWork(Unsuitable):
    """As with nn.Identity, nn.Flatten, and dropout in eval mode."""


def trace(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Trace:
    """Calls `forward` on copies, and undoes what that does to the module. Raises Unsuitable."""
    args, kwargs = clone_all((args, kwargs)) if inputs_of(args, kwargs) else (args, kwargs)
    inputs = inputs_of(args, kwargs)
    recorder = _Recorder(module, dict(zip(_input_names(forward, args, kwargs), inputs, strict=True)))
    arguments = ast.unparse(recorder.literal((args, kwargs), verbatim=True))
    counts = [torch_private.write_count(each) for each in inputs]
    effects = _Effects(module)
    try:
        with effects, recorder:
            output = forward(*args, **kwargs)
        faults = {
            "it changes its own attributes or buffers": effects.has_changed(),
            "it draws random numbers": effects.has_drawn(),
            "it writes into its input": counts != [torch_private.write_count(each) for each in inputs],
            "its shapes depend on its inputs' values": effects.has_dynamic_shapes,
        }
    finally:
        effects.restore()
    if fault := recorder.fault or next((text for text, holds in faults.items() if holds), None):
        raise Unsuitable(fault)
    body = tuple(body_lines(recorder.steps, recorder.literal(output, is_output=True)))
    if not effects.has_computed or not tensors_in(list(flatten(output).values())):
        raise NoWork("it computes nothing")
    return Trace(recorder.inputs, recorder.weights, body, arguments, frozenset(recorder.used), _types(output))


def _types(node: Any) -> Any:
    if isinstance(node, list | tuple | dict):
        return type(node), list(map(_types, node.values() if isinstance(node, dict) else node))
    return None if isinstance(node, torch.Tensor | int) else type(node)


def _input_names(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[str]:
    def walk(name: str, node: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(node, torch.Tensor):
            yield name, node
        elif isinstance(node, list | tuple | dict):
            for key, item in node.items() if isinstance(node, dict) else enumerate(node):
                yield from walk(f"{name}_{key}", item)

    parameters = inspect.signature(forward).parameters.values()
    known = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    named = [*zip([*known, *["x"] * len(args)], args, strict=False), *kwargs.items()]
    wishes: dict[int, str] = {}
    for wish, tensor in (pair for name, value in named for pair in walk(name, value)):
        wishes.setdefault(id(tensor), wish)
    return list(map(Names().new, wishes.values()))


class _Effects(State):
    """Sees the operators inside torch's functions."""

    has_computed = has_dynamic_shapes = False

    def run_aten(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch_private.without_torch_function():
            self.has_computed |= not func.is_view
            if operator_name(func) == "index":  # it has the tag, but only a mask selects by value
                self.has_dynamic_shapes |= any(each.dtype is torch.bool for each in tensors_in(args[1]))
            else:
                self.has_dynamic_shapes |= torch.Tag.dynamic_output_shape in func.tags
            return super().run_aten(func, args, kwargs)


class _Size(int):
    """A size that knows where it came from, so that the source says x.shape[0] and fits other shapes."""

    source: ast.expr
    recorder: "_Recorder"


def _size(value: int, source: ast.expr, recorder: "_Recorder") -> _Size:
    size = _Size(value)
    size.source, size.recorder = source, recorder
    return size


def _add_arithmetic(name: str, symbol: type[ast.operator]) -> None:
    def combine(left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return NotImplemented
        recorder = (left if isinstance(left, _Size) else right).recorder  # type: ignore[attr-defined]
        source = ast.BinOp(recorder.literal(left), symbol(), recorder.literal(right))
        return _size(getattr(operator, name)(int(left), int(right)), source, recorder)

    setattr(_Size, f"__{name}__", combine)
    setattr(_Size, f"__r{name}__", lambda right, left: combine(left, right))


for _name, _symbol in {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "floordiv": ast.FloorDiv}.items():
    _add_arithmetic(_name, _symbol)


class _Recorder(TorchFunctionMode):
    """A fault is kept and not raised, since the module might catch it."""

    def __init__(self, module: nn.Module, inputs: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.inputs = tuple(inputs)
        self.steps: list[Step] = []
        self.weights: dict[str, str] = {}
        self.used: set[str] = set()
        self.fault: str | None = None
        self._names, self._attributes = Names(inputs), Names(dir(nn.Module))
        self._paths = {id(tensor): path for path, tensor in reversed(tensors_of(module).items())}
        # Each tensor is kept alive, so that no other gets its id.
        self._known = {id(tensor): (name, tensor) for name, tensor in inputs.items()}
        floats = ((name, each.dtype) for name, each in inputs.items() if each.is_floating_point())
        self._spelt: dict[Any, str] = {dtype: f"{name}.dtype" for name, dtype in reversed(list(floats))}
        self._spelt |= {each.device: f"{name}.device" for name, each in reversed(inputs.items())}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.fault:
            try:
                return self._record(func, args, kwargs or {}, result)
            except Unsuitable as fault:
                self.fault = str(fault)
            except Exception as error:  # the other modules can still be captured
                self.fault = f"its call of {resolve_name(func) or func} cannot be recorded ({error!r})"
        return result

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        full_name = resolve_name(func) or ""
        name = full_name.removesuffix(".__get__").rpartition(".")[2] or str(getattr(func, "__name__", func))
        if name == "__setitem__":
            place = method_call("__getitem__", [self.literal(each) for each in args[:2]], [])
            self.steps.append(Step(place, self.literal(args[2])))
        elif not tensors_in(result):
            if name in ("shape", "size") and id(args[0]) in self._known.keys() | self._paths.keys():
                return self._sizes(args[0], result, [*args[1:], *kwargs.values()])
            if tensors_in((args, kwargs)) and not (name in _ABOUT_LAYOUT or full_name.endswith(".__get__")):
                raise Unsuitable(f"it hands a tensor's values or memory to Python, with {name}")
        elif not (args and result is args[0] and name.startswith(_MAY_DO_NOTHING) and name[-1] != "_"):
            if is_autocast():
                raise Unsuitable("it uses autocast")
            if len(self.steps) == MAX_STEPS:
                raise Unsuitable(f"it runs more than {MAX_STEPS} operations")
            value = self._call(func, full_name, name, args, kwargs)
            owners = (self._paths.get(id(each), "").rpartition(".")[0] for each in leaves((args, kwargs)))
            self.steps.append(Step(self._target(result, next(filter(None, owners), name)), value))
        return result

    def _sizes(self, tensor: torch.Tensor, result: Any, axis: list[int]) -> Any:
        def size(at: int) -> _Size:
            return _size(tensor.shape[at], parse(f"{ast.unparse(self.literal(tensor))}.shape[{at}]"), self)

        return size(axis[0]) if isinstance(result, int) else torch.Size(map(size, range(tensor.dim())))

    def _call(self, func: Any, full_name: str, name: str, args: Any, kwargs: dict[str, Any]) -> ast.expr:
        if kwargs and inspect.isfunction(inspect.unwrap(func)):  # torch's own wrappers pass every default on
            defaults = {key: each.default for key, each in inspect.signature(func).parameters.items()}
            kwargs = {key: each for key, each in kwargs.items() if each is not defaults.get(key, func)}
        values = [self.literal(each) for each in args]
        keywords = [ast.keyword(key, self.literal(each)) for key, each in kwargs.items()]
        if full_name.endswith(".__get__"):
            return ast.Attribute(values[0], name)
        if full_name.startswith("torch.Tensor."):
            return method_call(name, values, keywords)
        own_name = getattr(func, "__name__", name)
        for prefix, namespace in _NAMESPACES.items():
            if getattr(namespace, own_name, None) is func:
                return ast.Call(parse(f"{prefix}.{own_name}"), values, keywords)
        if full_name.startswith(("torch.", "aten.")):
            path = f"torch.ops.{full_name}" if full_name.startswith("aten.") else full_name
            return ast.Call(parse(path.replace("torch.nn.functional", "F")), values, keywords)
        if getattr(torch._C._VariableFunctions, own_name, None) is func:
            return ast.Call(parse(f"torch.ops.aten.{own_name}"), values, keywords)
        raise Unsuitable(f"it calls {full_name or name}, which is not one of torch's public functions")

    def _target(self, result: Any, wish: str) -> ast.expr:
        if isinstance(result, list | tuple):
            return ast.Tuple([self._target(each, wish) for each in result])
        if not isinstance(result, torch.Tensor):
            return ast.Name("_")
        if not is_plain(result):
            raise Unsuitable("it makes a tensor that is not dense")
        self._known[id(result)] = (name := self._names.new(wish), result)
        return ast.Name(name)

    def literal(self, node: Any, verbatim: bool = False, is_output: bool = False) -> ast.expr:
        """Unless `verbatim`, an input's dtype and device are taken from it, as the judge may change them."""

        def inner(item: Any) -> ast.expr:
            return self.literal(item, verbatim, is_output)

        if isinstance(node, torch.Tensor):
            name = self._name_of(node)
            self.used |= set() if verbatim else {name}
            return parse(name)
        if isinstance(node, _Size):
            return node.source if node.recorder is self else parse(repr(int(node)))
        if is_output and dataclasses.is_dataclass(node):
            node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        if isinstance(node, dict):
            return ast.Dict([inner(key) for key in node], [inner(item) for item in node.values()])
        if isinstance(node, list | tuple):
            items = ast.List if isinstance(node, list) else ast.Tuple
            made = items([inner(item) for item in node])
            return (
                ast.Call(parse("torch.Size"), [made], []) if verbatim and type(node) is torch.Size else made
            )
        if isinstance(node, slice):
            return ast.Call(ast.Name("slice"), [inner(node.start), inner(node.stop), inner(node.step)], [])
        if isinstance(node, torch.dtype | torch.device) and not verbatim and node in self._spelt:
            return parse(self._spelt[node])
        if isinstance(node, torch.device):
            return parse(f"torch.device({str(node)!r})")
        if isinstance(node, float):  # numpy's too
            return parse(repr(float(node)) if math.isfinite(node) else f"float('{node}')")
        if node is Ellipsis:
            return ast.Constant(...)
        if type(node) in (*PLAIN, complex, torch.memory_format, torch.layout):
            return parse(repr(node))
        raise Unsuitable(f"it {'returns' if is_output else 'gives torch'} a {type(node).__name__}")

    def _name_of(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._known:
            if id(tensor) not in self._paths:
                raise Unsuitable("it uses a tensor that is not an input, a weight or made by torch")
            if not is_plain(tensor):
                raise Unsuitable(f"its {self._paths[id(tensor)]} is no plain dense tensor")
            self.weights[name := self._attributes.new(self._paths[id(tensor)])] = self._paths[id(tensor)]
            self._known[id(tensor)] = (f"self.{name}", tensor)
        return self._known[id(tensor)][0]
