"""Triton in a worker. It is imported late, because TRITON_INTERPRET must be set before its first import."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.profile import Launch
from harness.core.result import Finding, Status
from harness.languages.base import Hooks
from harness.languages.cubin import Unreadable, compiled_kernels
from harness.languages.triton import ahead, autotuning, errors, interpreter
from harness.runtime.fake_gpu import patched


class TritonHooks(Hooks):
    _gpu: ahead.AbsentGpu | None = None

    def warm_up(self, on_gpu: bool, is_expected: bool) -> None:
        os.environ.pop("TRITON_INTERPRET", None)
        steps: list[Callable[[], None]] = [ahead.accept_any_path, autotuning.install] if on_gpu else []
        if is_expected:
            steps += [ahead.warm_compiler, ahead.warm_driver] if on_gpu else [ahead.hash_compiler_apart]
        for step in steps:
            # What fails here fails again in a worker, where it has a log.
            with contextlib.suppress(Exception):
                step()

    def building_ahead(self, capability: tuple[int, int]) -> contextlib.AbstractContextManager[object]:
        self._gpu = ahead.AbsentGpu(capability)
        return ahead.precompile(self._gpu)

    def compiled(self) -> int:
        return self._gpu.compiled if self._gpu else 0

    def prepare(self, interpreted: bool) -> None:
        if interpreted:
            interpreter.interpret()
            self._note_errors(sys.modules["triton.runtime.interpreter"].InterpretedFunction, "run")
        elif "triton" in sys.modules:
            self._note_errors(sys.modules["triton"].JITFunction, "_do_compile")

    def explain(self, error: BaseException) -> Finding | None:
        if errors.is_interpreter_limit(error):
            message = (
                f"Triton's interpreter cannot run it, so it needs a GPU ({type(error).__name__}: {error})"
            )
            return Finding(Status.SKIPPED, "interpreter_limit", message)
        if errors.is_compile_error(error):
            return Finding(Status.COMPILE_ERROR, "triton", errors.error_text(error))
        return None

    def error_line(self, error: BaseException, path: str) -> int | None:
        return errors.error_line(error, path)

    @contextlib.contextmanager
    def launches(self) -> Iterator[dict[Any, tuple[int, ...]]]:
        launched: dict[Any, tuple[int, ...]] = {}
        if "triton" not in sys.modules:
            yield launched
            return
        from triton.compiler import CompiledKernel

        original: Callable[..., Any] = CompiledKernel.launch_metadata

        def noting(kernel: Any, grid: Any, *args: Any) -> Any:
            launched[kernel] = (*map(int, grid), 1, 1)[:3]
            return original(kernel, grid, *args)

        with patched(CompiledKernel, launch_metadata=noting):
            yield launched

    def describe(self, kernel: Any, grid: Any, capability: tuple[int, int]) -> Launch:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(kernel.kernel)
            found = [each for each in compiled_kernels(cubin.name, capability) if each.symbol == kernel.name]
        if not found:
            raise Unreadable(f"cuobjdump does not find {kernel.name} in what Triton compiled")
        block = 32 * kernel.metadata.num_warps, 1, 1
        return replace(found[0], grid=grid, block=block, dynamic_shared_bytes=kernel.metadata.shared)

    def _note_errors(self, owner: Any, name: str) -> None:
        """Adds nothing to a launch on the GPU."""
        method = getattr(owner, name)

        def noting(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except Exception as error:
                self.caught = self.caught or error
                raise

        setattr(owner, name, noting)
