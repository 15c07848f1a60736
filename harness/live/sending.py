"""Writes an object to a file, with all of the user's code that it uses. runtime/sent.py reads it.

No module of the user's is run again: a script would start over, and a file may have changed since.
"""

import contextlib
import functools
import importlib
import linecache
import marshal
import pickle
import pkgutil
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from harness.languages import language_of
from harness.languages.triton import sending as kernels
from harness.live.refusals import refusal
from harness.live.weights import Weights
from harness.live.whose import extension_file, is_users, users_module
from harness.runtime import sent
from harness.runtime.torch_private import OpOverload, OpOverloadPacket

_CACHED = type(functools.cache(len))
_MARSHAL_WITHOUT_SHARING = 2  # the same code then gives the same bytes
_registering = threading.Lock()


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Later:
    """Is worked out only when the pickler comes to it, and so knows all that went before."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __reduce__(self) -> tuple[Any, ...]:
        return sent.last, (self._make(),)


class Sender:
    """Writes one object to `folder`/`role`.pt, and notes what its code names."""

    def __init__(self, folder: Path, role: str) -> None:
        self.path = folder / f"{role}.pt"
        self.names: set[str] = set()  # of globals and attributes
        self.binaries: dict[Path, _Call] = {}
        self.weights: Weights = {}
        self._role = role
        self._met: list[Any] = []  # which also keeps their ids from being used again
        self._imported: set[str] = set()
        self._stand_ins: dict[ModuleType, _Call] = {}
        self._used_whole: dict[ModuleType, set[str]] = {}  # with the names that have been sent of each
        self._files: set[str] = set()
        self._owed: list[_Call] = []

    @property
    def language_modules(self) -> list[str]:
        return sorted(filter(language_of, self._imported | (self.names & sys.modules.keys())))

    def send(self, value: Any, what: str, find_weights: Callable[[list[Any]], Weights] | None = None) -> None:
        """`what` names it in errors. `find_weights` is given all the objects that it holds."""
        sender = self

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, obj: Any) -> Any:
                return sender._reduce(obj, super().reducer_override)

        def held() -> Weights:
            self.weights = find_weights(self._met) if find_weights else {}
            return self.weights

        payload = value, _Later(self._rest), _Later(held)
        pickling: Any = SimpleNamespace(Pickler=Pickler, __name__="cloudpickle")
        with self.path.open("wb") as file:
            try:
                torch.save(payload, file, pickling, pickle_protocol=pickle.HIGHEST_PROTOCOL)
            except OSError:
                raise
            except Exception as error:  # an object's own __reduce__ may raise anything
                raise refusal(what, self._met, error) from None

    def _reduce(self, obj: Any, default: Callable[[Any], Any]) -> Any:
        if type(obj) in (_Call, _Later):
            return NotImplemented
        self._met.append(obj)
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name
            return marshal.loads, (marshal.dumps(obj, _MARSHAL_WITHOUT_SHARING),)
        if isinstance(obj, torch.nn.Module) and vars(obj).get("_compiled_call_impl"):
            raise pickle.PicklingError("torch drops the effect of .compile(); use torch.compile(module)")
        if type(obj).__module__ == "torch._ops" and (name := _operator_name(obj)):
            return pkgutil.resolve_name, (f"torch:{name}",)
        if isinstance(obj, ModuleType):
            return self._module(obj) or default(obj)
        if isinstance(obj, type | BuiltinFunctionType) and (binary := extension_file(obj.__module__)):
            return getattr, (self._extension(obj.__module__, binary), obj.__name__)
        if function := kernels.function_of(obj):
            return self._kernel(obj, function)
        if isinstance(obj, _CACHED) and users_module(obj.__module__):
            return sent.cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, FunctionType | type):
            with _by_value(users_module(obj.__module__)):
                reduced = default(obj)
            if reduced is NotImplemented:
                self._imported.add(obj.__module__)
                return reduced
            return self._class(obj, reduced) if isinstance(obj, type) else self._function(obj, reduced)
        return default(obj)

    def _module(self, module: ModuleType) -> Any:
        if not is_users(module):
            self._imported.add(name := module.__name__)
            # cloudpickle does not know modules of other classes, such as torch.backends.cudnn.
            return (importlib.import_module, (name,)) if sys.modules.get(name) is module else None
        if binary := extension_file(module.__name__, module):
            return sent.last, (self._extension(module.__name__, binary),)
        self._used_whole[module] = set()
        return sent.last, (self._stand_in(module),)

    def _stand_in(self, module: ModuleType) -> _Call:
        if module not in self._stand_ins:
            alias = f"kernelgauge_{self._role}_{len(self._stand_ins)}"
            self._stand_ins[module] = _Call(sent.module, alias, module.__name__, module.__package__)
        return self._stand_ins[module]

    def _extension(self, name: str, binary: Path) -> _Call:
        if binary not in self.binaries:
            copy = f"{self._role}-{len(self.binaries)}-{binary.name}"
            shutil.copyfile(binary, self.path.with_name(copy))
            self.binaries[binary] = _Call(sent.once, str(binary), sent.extension, name, copy)
        return self.binaries[binary]

    def _function(self, function: FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        """The user's functions keep sharing their globals with their module, and keep their text."""
        make, (code, namespace, *rest), *state = reduced
        home = users_module(function.__globals__.get("__name__"))
        if home and vars(home) is function.__globals__:
            namespace = _Call(vars, self._stand_in(home))
        self.names.update(_names_in(code))
        if (file := code.co_filename) not in self._files:
            self._files.add(file)
            if lines := linecache.getlines(file, function.__globals__):
                namespace = _Call(sent.last, _Call(sent.source, file, lines), namespace)
        return make, (code, namespace, *rest), *state

    def _class(self, cls: type, reduced: Any) -> Any:
        if (home := users_module(cls.__module__)) and vars(home).get(cls.__qualname__) is cls:
            self._owed.append(_Call(sent.publish, cls))
        return reduced

    def _kernel(self, kernel: Any, function: FunctionType) -> Any:
        self._imported.add("triton")
        home = sys.modules.get(function.__module__)
        if home and not is_users(home) and vars(home).get(function.__name__) is kernel:
            return getattr, (home, function.__name__)
        for name in kernels.named_in_annotations(function):
            self._owed.append(_Call(sent.bind, function, name, function.__globals__[name]))
        make, args = kernels.recipe(kernel)
        return sent.once, (f"{self._role} {len(self._met)}", make, *args)

    def _rest(self) -> list[Any]:
        """Of a module that is used as an object, only the names go that some sent code has."""
        owed, self._owed = self._owed, []
        for module, done in self._used_whole.items():
            names = sorted(name for name in self.names & vars(module).keys() - done if name[:2] != "__")
            done.update(names)
            owed += [_Call(setattr, module, name, vars(module)[name]) for name in names]
        return [*owed, _Later(self._rest)] if owed else []


def _operator_name(value: Any) -> str | None:
    """For torch.ops and all that is below it."""
    if isinstance(value, ModuleType):
        return value.__name__.removeprefix("torch.")
    return f"ops.{value}" if isinstance(value, OpOverload | OpOverloadPacket) else None


def _names_in(code: CodeType) -> Iterator[str]:
    """Strings count too, for getattr."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


@contextlib.contextmanager
def _by_value(module: ModuleType | None) -> Iterator[None]:
    """cloudpickle keeps this choice for the whole process, where others may use it."""
    with _registering, contextlib.ExitStack() as exits:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            exits.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
