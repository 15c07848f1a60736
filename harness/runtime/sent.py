"""Makes again, in a judge or a worker, the objects that the caller of `evaluate` has sent.

harness/live wrote these files before any worker started. A judge gets the reference's only.
"""

import functools
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from harness.runtime.models import WRITTEN_IN

_folder = Path()  # of the file that is being loaded
_made: dict[str, Any] = {}


def model_class(
    file: str, role: str, written_in: str, builds_late: bool = False, keeps_weights: bool = False
) -> type:
    """For the reference.py or the solution at `file`. Each instance is a new copy of all that was sent."""
    WRITTEN_IN.setdefault(file, []).append(written_in)

    def construct(_: type, /, *args: Any, **kwargs: Any) -> Any:
        value, weights = load(Path(file).with_name(f"{role}.pt"))
        if isinstance(value, type):
            return value(*args, **kwargs)
        if not isinstance(value, torch.nn.Module):
            return _Function(value, weights)
        own = set(map(id, (*value.parameters(), *value.buffers())))
        others = {name: each for name, each in weights.items() if id(each) not in own}
        return _WithHeld(value, _Function(value, others)) if others else value

    flags = {"builds_late": builds_late, "keeps_weights": keeps_weights}
    return type("Model", (), {"__new__": construct, **flags})


def inputs_of(file: str, model: Any, written_in: str) -> Any:
    """The `get_inputs` of a reference. Its `model` class learns the signature that they are matched to."""
    WRITTEN_IN.setdefault(file, []).append(written_in)
    function, signature = load(Path(file).with_name("inputs.pt"))[0]
    if signature:
        model.forward = staticmethod(lambda: None)
        model.forward.__signature__ = signature
    return function


def load(path: Path) -> tuple[Any, dict[str, torch.Tensor]]:
    """The object, and those of the reference's weights that it holds too, by the reference's names."""
    global _folder
    _folder = path.parent
    value, _, weights = torch.load(path, map_location=_place, weights_only=False)
    return value, weights


def _place(storage: Any, location: str) -> Any:
    """What was on any GPU goes to the one that this process sees."""
    is_wanted = location != "cpu" and os.environ.get("KERNELGAUGE_DEVICE") == "cuda"
    return storage.cuda() if is_wanted else storage


class _Function(torch.nn.Module):
    """Shows the weights that a callable holds from outside, so that they are moved, cast and stressed."""

    def __init__(self, function: Callable[..., Any], weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        vars(self)["forward"] = function
        for path, tensor in weights.items():
            *parents, name = path.split(".")
            owner: Any = self
            for parent in parents:
                owner = owner._modules.setdefault(parent, torch.nn.Module())
            (owner._parameters if isinstance(tensor, torch.nn.Parameter) else owner._buffers)[name] = tensor

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """In place, since the function would not see a new tensor."""
        for tensor in (*self.parameters(), *self.buffers()):
            if not (changed := fn(tensor.data)).is_meta:
                tensor.data = changed
        return self


class _WithHeld(torch.nn.Module):
    """Shows a module's own weights by their own names, and after them those that it holds from outside."""

    def __init__(self, module: torch.nn.Module, held: _Function) -> None:
        super().__init__()
        vars(self).update(forward=module, parts=(module, held))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        for part in self.children():
            yield from part.named_modules(*args, **kwargs)

    def children(self) -> Iterator[torch.nn.Module]:
        yield from vars(self)["parts"]


# The pickles call what follows.


def last(*values: Any) -> Any:
    return values[-1]


def bind(function: Any, name: str, value: Any) -> None:
    function.__globals__[name] = value


def module(alias: str, name: str, package: str | None) -> ModuleType:
    """Stands for a module of the user's. It is filled with what the sent code names, and nothing is run."""

    def lacking(attribute: str) -> Any:
        raise AttributeError(
            f"{name}.{attribute} was not sent to the worker, which gets only what code names"
        )

    sys.modules[alias] = made = ModuleType(alias)  # torch.compile looks a function's globals up by name
    vars(made).update(__package__=package, __getattr__=lacking)
    return made


def source(file: str, lines: list[str]) -> None:
    """For tracebacks, and for compilers that read a kernel's text. A notebook's cell is in no file."""
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def publish(cls: type) -> None:
    """Lets the class of an input go from the judge to the worker by its name."""
    name = "kernelgauge_classes_" + cls.__module__.replace(".", "_")
    setattr(sys.modules.setdefault(name, ModuleType(name)), cls.__name__, cls)
    cls.__module__ = name


def once(key: str, make: Callable[..., Any], *args: Any) -> Any:
    """All copies of a model share a kernel, as they do in a file, and so what it has compiled and tuned."""
    if key not in _made:
        _made[key] = make(*args)
    return _made[key]


def extension(name: str, file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, _folder / file)
    assert spec and spec.loader
    spec.loader.exec_module(made := importlib.util.module_from_spec(spec))
    return made


def cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
