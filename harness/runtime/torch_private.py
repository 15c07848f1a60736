"""All that judges and workers use of torch beyond its public API. Tried with torch 2.11 and 2.14.

tests/runtime/test_torch_internals.py fails when torch changes any of it.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["DeviceContext", "OpOverload", "OpOverloadPacket"]

without_torch_function = torch._C.DisableTorchFunction
without_modes = _disable_current_modes
run_backward = torch.autograd.Variable._execution_engine.run_backward
# Unlike the public names, a candidate cannot replace these. A torch without CUDA lacks the functions.
Event: Any = torch._C._CudaEventBase
synchronize: Any = getattr(torch._C, "_cuda_synchronize", None)
spin: Any = getattr(torch._C, "_cuda_sleep", None)


class DispatchMode(TorchDispatchMode):
    """One that does not import dynamo, which takes seconds. `hide_from_dynamo` does what that is for."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps torch.compile from compiling `function` and what it calls, without importing dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Inside, torch.compile has no effect. It does not import dynamo, which takes seconds."""
    is_used = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_used else contextlib.nullcontext()


def import_inductor() -> None:
    with contextlib.suppress(Exception):
        importlib.import_module("torch._inductor.compile_fx")


def inductor_may_use_graphs() -> bool:
    return "torch._inductor.cudagraph_trees" in sys.modules


def is_transformed() -> bool:
    """Whether a tracer, a mode, vmap or forward-mode autograd has to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def global_forward_hooks() -> list[dict[int, Any]]:
    return [torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks]


def write_count(tensor: torch.Tensor) -> int:
    """Grows with each operator that changes the tensor in place."""
    return tensor._version


def storage_address(storage: torch.UntypedStorage) -> int:
    """Of the C++ object, which all of a tensor's views share."""
    return int(storage._cdata)


def storage_users(address: int) -> int:
    return int(torch._C._storage_Use_Count(address))


def operator_names() -> set[str]:
    return set(torch._C._dispatch_get_all_op_names())


def operator_name(operator: OpOverload | OpOverloadPacket) -> str:
    """With its namespace, and without its overload."""
    return str(operator._schema.name if isinstance(operator, OpOverload) else operator._qualified_op_name)


def operator_arguments(operator: OpOverload) -> list[torch.Argument]:
    return operator._schema.arguments


def backend_kernel(operator: OpOverload, on_gpu: bool) -> Callable[..., Any] | None:
    """Calls the operator's own kernel for the device, past all modes. None if it has no such kernel."""
    key = torch._C.DispatchKey.CUDA if on_gpu else torch._C.DispatchKey.CPU
    if not torch._C._dispatch_has_kernel(name := operator.name()):
        return None
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key.name):
        return None
    return functools.partial(operator.redispatch, torch._C.DispatchKeySet(key))
