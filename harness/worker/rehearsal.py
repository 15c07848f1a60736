"""Runs a candidate with no GPU, only so that everything it compiles is compiled ahead of its turn."""

import ast
import contextlib
import sys
import traceback
from types import ModuleType
from typing import Any

from harness.core.wire import Message
from harness.runtime.models import Setup
from harness.runtime.trees import tensors_in
from harness.worker import triton_support
from harness.worker.candidate import import_model_class
from harness.worker.extensions import BuildFailure, Extensions
from harness.worker.pretend import pretend_cuda


class Rehearsal:
    """Calls are made on meta tensors, which have shapes but no values and take no time."""

    def __init__(self, extensions: Extensions) -> None:
        self._extensions = extensions
        self._disguise = contextlib.ExitStack()
        self._model_class: Any = None
        self._triton: Any = None

    def load(self, request: Message) -> Message:
        capability = tuple(request["capability"])
        self._disguise.enter_context(pretend_cuda("meta", capability))
        if "triton" in request["source"]:
            self._triton = self._disguise.enter_context(triton_support.precompile(capability))
        self._model_class = import_model_class(request["path"], request["source"])
        uses_triton = any(
            _is_from_triton(value) for value in vars(sys.modules["kernelgauge_candidate"]).values()
        )
        return {
            "triton": uses_triton,
            "compiles_late": uses_triton or _builds_in_a_function(request["source"]),
        }

    def rehearse(self, request: Message) -> Message:
        """Only a compiler's error counts: anything else may be due to the missing values."""
        setup = Setup(**request["setup"])
        elements, finished = 0, False
        try:
            reference = setup.load_reference()
            inputs = setup.make_inputs(reference, setup.seed)
            elements = sum(tensor.numel() for tensor in tensors_in(inputs))
            setup.make_model(reference, self._model_class)(*inputs)
            finished = True
        except Exception as error:
            from_compiler = isinstance(error, BuildFailure) or triton_support.is_compile_error(error)
            if from_compiler and not self._extensions.guessed:
                raise
            print("The rehearsal stopped early; what is left is compiled on first use:")
            print("".join(traceback.format_exception_only(error))[:500])
        return {
            "elements": elements,
            "finished": finished,
            "kernels": self._triton.compiled if self._triton else 0,
        }


def _is_from_triton(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    return str(home).partition(".")[0] == "triton"


def _builds_in_a_function(source: str) -> bool:
    functions = (
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.Lambda)
    )
    calls = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func).rpartition(".")[2] in ("load", "load_inline") for call in calls)
