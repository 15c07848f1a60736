"""A GPU MODE task: generate_input, ref_kernel and check_implementation."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from harness.protocol.worker import CaseSetup
from harness.runtime import torch_private
from harness.runtime.fake_gpu import fake_cuda, patched
from harness.runtime.models import load_module
from harness.runtime.sets.convention import Convention, Function, SetModel, run_reference
from harness.runtime.trees import tensors_in

_EMPTY = (torch.empty, torch.empty_like)
_BLANK = "kernelgauge: a buffer for the output"
_CAPABILITY = (9, 0)
_SEEDS, _NEAR_SEEDS = 2**30, 2**10


def define(modules: Mapping[str, str], setup: CaseSetup) -> dict[str, Any]:
    """A reference's names. `modules` has the text of the task's files, in the order of their import."""
    for name, source in modules.items():
        sys.modules[name] = _load(
            name, setup.reference if name == "reference" else f"{name}.py", source, setup.device
        )
    task = _Task(sys.modules["reference"], setup)

    class Model(SetModel):
        def forward(self, data: Any) -> Any:
            return task.call_reference(data)

    return {
        "Model": Model,
        "get_inputs": task.get_inputs,
        "get_init_inputs": lambda: [task],
        "check_output": task.check_output,
        "CHECK_KNOWS_ONLY_ITS_INPUTS": True,
    }


@functools.cache  # so that a candidate and its inputs share the task's classes
def _load(name: str, path: str, source: str, device: str) -> ModuleType:
    with _cuda_is(device):
        return load_module(name, path, source)


class _Task(Convention):
    """Many tasks pass an empty tensor for the output. It is made in the call, where guards can watch it."""

    def __init__(self, module: ModuleType, setup: CaseSetup) -> None:
        self._module = module
        self._device = setup.device
        self._arguments = setup.variables

    def bind(self, function: Function) -> Function:
        return lambda data: _narrowed(function(self._filled(data)), data)

    def call_reference(self, data: Any) -> Any:
        return _narrowed(run_reference(self._module.ref_kernel, self._device, self._filled(data)), data)

    def get_inputs(self) -> list[Any]:
        """Each draw has its own seed, as in a ranked run. torch's generator has just been seeded.

        A task may add its seed to the data, where a large one would round the rest away. So the task is
        given a seed near its own, and torch's generators get the large part.
        """
        shift = int(torch.randint(_SEEDS, (), device="cpu"))
        with _cuda_is(self._device), _shifted_seeds(shift) as seeds:
            data = self._generate(shift % _NEAR_SEEDS)
            return [data if seeds else self._generate(shift)]

    def _generate(self, shift: int) -> Any:
        arguments = dict(self._arguments)
        if isinstance(seed := arguments.get("seed"), int):
            arguments["seed"] = seed + shift
        with _Blanks() as blanks:
            data = self._module.generate_input(**arguments)
        return tuple(map(blanks.describe, data)) if type(data) is tuple else data

    def check_output(self, inputs: list[Any], output: Any, expected: Any) -> None:
        """Older tasks return only a message, which is empty for a right answer."""
        verdict = self._module.check_implementation(self._filled(inputs[0]), output)
        is_right, message = verdict if isinstance(verdict, tuple) else (not verdict, verdict)
        if isinstance(verdict, bool | torch.Tensor):
            is_right, message = bool(verdict), ""
        if not is_right:
            raise AssertionError(message)

    def _filled(self, data: Any) -> Any:
        if type(data) is not tuple:
            return data
        return tuple(
            torch.empty(each[1], dtype=getattr(torch, each[2]), device=self._device)
            if type(each) is tuple and each and type(each[0]) is str and each[0] == _BLANK
            else each
            for each in data
        )


def _narrowed(output: Any, data: Any) -> Any:
    """A reference may answer in float64 only to be exact. Its task then takes float32 as well."""
    is_wide = isinstance(output, torch.Tensor) and output.dtype is torch.float64
    if is_wide and all(each.dtype is not torch.float64 for each in tensors_in(data)):
        return output.float()
    return output


class _Blanks(TorchFunctionMode):
    """Knows the tensors that were allocated and never written."""

    def __init__(self) -> None:
        super().__init__()
        self._allocated: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _EMPTY:
            self._allocated.append(result)
        return result

    def describe(self, value: Any) -> Any:
        is_allocated = any(value is each for each in self._allocated)
        if is_allocated and value.is_contiguous() and not torch_private.write_count(value):
            return _BLANK, tuple(value.shape), str(value.dtype).removeprefix("torch.")
        return value


@contextlib.contextmanager
def _shifted_seeds(shift: int) -> Iterator[list[int]]:
    """Adds to each seed that a generator of torch's is given, and lists those seeds."""
    seeds: list[int] = []
    seed_all = torch.manual_seed

    def shifted(seed: int) -> int:
        seeds.append(seed)
        return int(seed) + shift

    class Generator(torch.Generator):
        def manual_seed(self, seed: int) -> torch.Generator:
            return super().manual_seed(shifted(seed))

    with patched(torch, Generator=Generator, manual_seed=lambda seed: seed_all(shifted(seed))):
        yield seeds


@contextlib.contextmanager
def _cuda_is(device: str) -> Iterator[None]:
    """Tasks name the GPU outright."""
    if device == "cuda":
        yield
        return
    real: Literal["cpu", "meta"] = "cpu" if device == "cpu" else "meta"
    with fake_cuda(real, _CAPABILITY), patched(torch, Generator=_HostGenerator):
        yield


class _HostGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> "_HostGenerator":
        return super().__new__(cls)
