"""Loads files and makes models and inputs, the same way for the reference and for a candidate."""

import ast
import linecache
import math
import random
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from harness.core.text import read_source
from harness.protocol.worker import CaseSetup
from harness.runtime.backward import BothPasses, Plan, draw_plan
from harness.runtime.calls import Unpacking, as_inputs
from harness.runtime.storages import map_storages
from harness.runtime.trees import map_tensors, tensors_in

LARGE_ELEMENTS = 2**20
REFERENCE = "kernelgauge_reference"  # its module, where the classes of inputs are looked up
# For a file that stands for live objects, the user's files and cells that those are written in.
WRITTEN_IN: dict[str, list[str]] = {}
# With one seed for all, a layer's weights and a dropout mask would be functions of the first input.
_SEED_OFFSETS = {"inputs": 0, "weights": 1_000_000, "call": 2_000_000, "upstream": 3_000_000}
_MAX_TRIALS = 2000
_FACTORIES = (torch.empty, torch.rand, torch.randn, torch.randint)
_ARITHMETIC = ("add", "sub", "mul", "div")


def load_module(
    name: str,
    path: str,
    source: str | None = None,
    root: str | None = None,
    variables: Mapping[str, Any] = {},
    given: Mapping[str, Any] = {},
) -> ModuleType:
    """Runs a file, with `variables` taking the place of its top-level ones so that derived values follow."""
    source = read_source(Path(path)) if source is None else source
    # Compilers read a kernel's text through linecache: they get what runs, even if the file is saved again.
    linecache.cache[path] = (len(source), None, [line + "\n" for line in source.split("\n")], path)
    tree = ast.parse(source, path)
    tree.body = [part for statement in tree.body for part in (statement, *_overrides(statement, variables))]
    module = ModuleType(name)
    vars(module).update(given, __file__=path)
    sys.modules[name] = module
    sys.path += [folder for folder in (str(Path(path).parent), root) if folder and folder not in sys.path]
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _overrides(statement: ast.stmt, variables: Mapping[str, Any]) -> list[ast.stmt]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    names = (n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return [ast.parse(f"{name} = {variables[name]!r}").body[0] for name in names if name in variables]


def line_in(error: BaseException, path: str) -> int | None:
    """The innermost line of `path` that an exception passed through."""
    if isinstance(error, SyntaxError) and error.filename == path:
        return error.lineno
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == path]
    return lines[-1] if lines else None


def written_in(path: str) -> list[str]:
    return WRITTEN_IN.get(path, [path])


def seed_all(seed: int, purpose: str = "inputs") -> None:
    seed += _SEED_OFFSETS[purpose]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


class _LargeOnDevice(TorchFunctionMode):
    """Makes large tensors on the device, where drawing them is a thousand times faster.

    Small ones stay on the CPU, as the code expects: it may hand them to numpy or read them from C++.
    """

    def __init__(self, device: str, least: int) -> None:
        super().__init__()
        self.device = device
        self.least = least

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a constructor may warm a model up, and Dynamo traces this too
            return func(*args, **kwargs)
        if func in _FACTORIES and kwargs.get("device") is None and kwargs.get("out") is None:
            size = kwargs.get("size", args[-1] if args and isinstance(args[-1], list | tuple) else args)
            if math.prod(size) >= self.least:
                kwargs = kwargs | {"device": self.device}
        elif getattr(func, "__name__", "") in _ARITHMETIC and any(t.is_cuda for t in tensors_in(args)):
            args = map_tensors(lambda tensor: tensor.to(self.device), args)  # large meets small
        return func(*args, **kwargs)


class Setup(CaseSetup):
    """Makes what a CaseSetup describes."""

    @classmethod
    def of(cls, setup: CaseSetup) -> "Setup":
        return cls(**vars(setup))

    def load_reference(self) -> ModuleType:
        seed_all(self.seed)
        given = {"__setup__": self}  # for a reference that a format has generated
        return load_module(REFERENCE, self.reference, self.source, self.root, self.variables, given)

    def make_inputs(self, reference: ModuleType, seed: int, all_on_device: bool = False) -> list[Any]:
        if self.draws == "kernelbench" and 0 <= (trial := seed - self.seed) < _MAX_TRIALS:
            seeds = torch.randint(2**32 - 1, (trial + 1,), generator=torch.Generator().manual_seed(self.seed))
            seed = int(seeds[-1])
        given = self._draw(reference.get_inputs, seed, "inputs", 0 if all_on_device else LARGE_ELEMENTS)
        inputs = list(self._place(as_inputs(given, reference.Model, self.device)))
        return [*inputs, self._plan(reference, inputs, seed)] if self.backward else inputs

    def make_model(self, reference: ModuleType, model_class: Any) -> Any:
        seed_all(self.seed)
        arguments = self._place(getattr(reference, "get_init_inputs", list)())
        args, kwargs = ((), arguments) if isinstance(arguments, dict) else (arguments, {})
        model = self._draw(lambda: model_class(*args, **kwargs), self.seed, "weights")
        if isinstance(model, torch.nn.Module):
            model.to(self.device)
            if self.dtype:
                cast_floats(model, getattr(torch, self.dtype))
            if self.mode == "eval":
                model.eval()
        return BothPasses(Unpacking(model)) if self.backward else Unpacking(model)

    def _plan(self, reference: ModuleType, inputs: list[Any], seed: int) -> Plan | None:
        if self.device == "meta":
            return None
        generator = torch.Generator(self.device).manual_seed(seed + _SEED_OFFSETS["upstream"])
        return draw_plan(reference, lambda: self.make_model(reference, reference.Model), inputs, generator)

    def draws_on_host(self, purpose: str) -> bool:
        return self.draws == "kernelbench" or (purpose == "weights" and self.weights_on_host)

    def _draw(self, make: Callable[[], Any], seed: int, purpose: str, least: int = LARGE_ELEMENTS) -> Any:
        on_device = self.device != "cpu" and not (least and self.draws_on_host(purpose))
        purpose = "inputs" if self.draws == "kernelbench" else purpose  # which has one seed for all
        seed_all(seed, purpose)
        if on_device:
            try:
                with _LargeOnDevice(self.device, least):
                    return make()
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):  # it may need its tensors on the CPU; if not, it fails again
                seed_all(seed, purpose)
        return make()

    def _place(self, tree: Any) -> Any:
        def move(stored: torch.Tensor) -> torch.Tensor:
            dtype = getattr(torch, self.dtype) if self.dtype and stored.is_floating_point() else None
            return stored.to(device=self.device, dtype=dtype)

        return map_storages(move, map_tensors(lambda each: each.detach().resolve_conj().resolve_neg(), tree))


def cast_floats(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Unlike `Module.to`, leaves complex tensors alone."""
    model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
