"""One workload of a definition from SOL-ExecBench or FlashInfer Trace."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from safetensors import safe_open

from harness.core.definitions import Custom, Scalar, Stored, Suite, shape_of
from harness.protocol.worker import CaseSetup
from harness.runtime.models import load_module
from harness.runtime.sets import conduct, rules
from harness.runtime.sets.convention import Convention, Function, SetModel, run_reference
from harness.runtime.sets.draws import draw, dtype_of
from harness.runtime.sets.solution import EntryPoint
from harness.runtime.trees import tensors_in


def define(suite: str, setup: CaseSetup) -> dict[str, Any]:
    """A reference's names. The set's own rule judges only the lenient verdict."""
    case = _Case(msgspec.convert(json.loads(suite), Suite), setup)

    class Model(SetModel):
        def forward(self, *inputs: Any) -> Any:
            return case.call_reference(*inputs)

    return {
        "Model": Model,
        "get_inputs": case.get_inputs,
        "get_init_inputs": lambda: [case],
        "check_output": case.check_output if setup.lenient else None,
    }


class _Case(Convention):
    def __init__(self, suite: Suite, setup: CaseSetup) -> None:
        self._suite, self._definition = suite, suite.definition
        self._workload = suite.workloads[setup.variables["workload"]]
        self._sizes = suite.definition.sizes(self._workload.axes | setup.variables)
        self._device = setup.device
        self._module = load_module("kernelgauge_definition", setup.reference, suite.definition.reference)
        self._outputs = [
            (shape_of(each, self._sizes), dtype_of(each)) for each in suite.definition.outputs.values()
        ]
        self._as_sol_execbench = setup.lenient and not suite.is_flashinfer
        self._allocate = torch.zeros if setup.zeroes_outputs else torch.empty

    def call_reference(self, *inputs: Any) -> Any:
        return self._as_outputs(run_reference(self._module.run, self._device, *inputs))

    def bind(self, function: Function) -> Function:
        def with_destinations(*inputs: Any) -> Any:
            outputs = [
                self._allocate(shape, dtype=dtype, device=self._device) for shape, dtype in self._outputs
            ]
            function(*inputs, *outputs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        def returning(*inputs: Any) -> Any:
            return self._as_outputs(function(*inputs))

        bound = with_destinations if self._takes_destinations(function) else returning
        return conduct.watched(bound) if self._as_sol_execbench else bound

    def get_inputs(self) -> tuple[Any, ...]:
        given, made = self._workload.inputs, {}
        if entry_point := self._definition.custom_inputs_entrypoint:
            scalars = {name: each.value for name, each in given.items() if isinstance(each, Scalar)}
            made = getattr(self._module, entry_point)(self._sizes | scalars, torch.device(self._device))
        return tuple(self._input(name, made) for name in self._definition.inputs)

    def check_output(self, inputs: list[Any], output: Any, expected: Any) -> None:
        pairs = zip(self._definition.outputs, tensors_in(output), tensors_in(expected), strict=True)
        for name, actual, wanted in pairs:
            if self._suite.is_flashinfer:
                fault = rules.flashinfer(actual, wanted, self._definition)
            else:
                fault = rules.sol_execbench(actual, wanted, self._workload.tolerance)
            if fault:
                raise AssertionError(f"{name} {fault}")

    def _input(self, name: str, made: Mapping[str, Any]) -> Any:
        tensor, source = self._definition.inputs[name], self._workload.inputs.get(name)
        shape = shape_of(tensor, self._sizes)
        match source:
            case Scalar():
                return source.value
            case Custom():
                return made[name]
            case Stored() if self._device != "meta":  # only the judge may read the file
                with safe_open(source.path, "pt") as file:
                    value = file.get_tensor(source.tensor_key)
                if (list(value.shape), value.dtype) != (shape, dtype_of(tensor)):
                    found = f"{value.dtype} {list(value.shape)}"
                    raise ValueError(f"{source.path} has {found} for {name}, not {tensor.dtype} {shape}")
                return value
        if tensor.shape is None:
            return draw(name, tensor, [], "cpu", by_name=False).item()
        return draw(name, tensor, shape, self._device, by_name=not self._suite.is_flashinfer)

    def _takes_destinations(self, function: Function) -> bool:
        """A solution.json says so. A plain function does if it cannot be called with the inputs alone."""
        if isinstance(function, EntryPoint):
            return function.takes_destinations
        try:
            inspect.signature(function).bind(*self._definition.inputs)
        except TypeError:
            return True
        except ValueError:  # an extension's function has no signature
            pass
        return False

    def _as_outputs(self, returned: Any) -> Any:
        """One tensor or a tuple, from a dict, a sequence or numbers. What does not fit stays as it is."""
        names = self._definition.outputs
        if isinstance(returned, dict) and returned.keys() >= names.keys():
            returned = [returned[name] for name in names]
        values = returned if isinstance(returned, list | tuple) else [returned]
        if len(values) != len(names):
            return returned
        outputs = [
            torch.tensor(value, dtype=dtype, device=self._device) if isinstance(value, int | float) else value
            for value, (_, dtype) in zip(values, self._outputs, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
