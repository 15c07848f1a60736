"""Runs kernels on the CPU, and refuses what the interpreter would get silently wrong."""

import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any, NoReturn

from harness.languages.triton.ahead import AbsentGpu, untimed

_INTERPRETED_CAPABILITY = (9, 0)


class InterpreterLimit(NotImplementedError):
    """The kernel may well be right, but only a GPU can tell."""


def interpret() -> None:
    """Makes this process run kernels in Triton's interpreter. Call it before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import Autotuner, driver, interpreter

    driver.set_active(AbsentGpu(_INTERPRETED_CAPABILITY))
    # Where all configs tie, the first that survives pruning is chosen.
    for name, method in untimed(lambda *_, **__: [0.0] * 3).items():
        setattr(Autotuner, name, method)
    _accept_what_a_gpu_does(interpreter)
    _skip_waits_for_other_kernels()
    _refuse_compiled_kernels()
    _refuse_libdevice()
    _refuse_bfloat16_arithmetic(interpreter)
    _widen_bfloat16_products(interpreter)


def _accept_what_a_gpu_does(interpreter: Any) -> None:
    run, patch_tensor = interpreter.InterpretedFunction.run, interpreter._patch_lang_tensor

    def run_any_grid(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        def as_tuple(meta: Any) -> tuple[int, ...]:
            return tuple(grid(meta) if callable(grid) else grid)

        run(function, *args, grid=as_tuple, warmup=warmup, **kwargs)
        return _NoBinary()

    def patch_index(tensor: Any, scope: Any) -> None:
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter.InterpretedFunction.run = run_any_grid
    interpreter._patch_lang_tensor = patch_index


class _NoBinary:
    """What a launch returns in place of the compiled kernel."""

    def __getattr__(self, name: str) -> NoReturn:
        raise InterpreterLimit(f"Triton's interpreter has no compiled kernel to read '{name}' from")


def _skip_waits_for_other_kernels() -> None:
    """They are inline assembly, and have nothing to do where each kernel ends before the next starts."""
    for path in ("triton.language.extra.cuda", "triton.language.extra.cuda.gdc"):
        for name in ("gdc_wait", "gdc_launch_dependents"):
            setattr(importlib.import_module(path), name, lambda: None)


def _refuse_compiled_kernels() -> None:
    """Gluon ignores the interpreter. Its launch would do nothing, and the output would look wrong."""
    from triton import JITFunction

    def refuse(function: Any, *_: Any, **__: Any) -> NoReturn:
        raise InterpreterLimit(f"{function.__name__} is not a @triton.jit kernel; Gluon has no interpreter")

    JITFunction.run = refuse


def _refuse_libdevice() -> None:
    """The interpreter lets these return None, which fails later and looks like the kernel's bug."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise InterpreterLimit(f"Triton's interpreter lacks libdevice.{name}")

        return refuse

    for path in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        module = importlib.import_module(path)
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            setattr(module, name, refusal(name))


def _refuse_bfloat16_arithmetic(interpreter: Any) -> None:
    """The interpreter holds bfloat16 as integers and computes on those, silently wrong."""

    def guard(owner: Any, name: str, unless_with: str | None = None) -> None:
        operation = getattr(owner, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            types = {str(getattr(getattr(arg, "dtype", arg), "scalar", "")) for arg in args}
            if "bf16" in types and unless_with not in types:
                raise InterpreterLimit("Triton's interpreter cannot compute in bfloat16")
            return operation(*args, **kwargs)

        setattr(owner, name, guarded)

    for name in ("binary_op", "unary_op", "create_dot", "create_fma", "create_clampf", "create_atomic_rmw"):
        guard(interpreter.InterpreterBuilder, name)
    guard(interpreter.InterpreterBuilder, "cast_impl", unless_with="fp32")
    guard(interpreter.ReduceScanOpInterface, "apply")


def _widen_bfloat16_products(interpreter: Any) -> None:
    """A tensor core multiplies exactly and adds in float32, so widening its operands changes nothing."""
    builder, dot = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_dot

    def widened(self: Any, *args: Any) -> Any:
        operands = (
            self.cast_impl(each, interpreter.tl.float32) if str(each.dtype.scalar) == "bf16" else each
            for each in args[:2]
        )
        return dot(self, *operands, *args[2:])

    builder.create_dot = widened
