"""CuPy's RawKernel and RawModule, and the kernels that it makes from the user's expressions."""

import sys
from collections.abc import Sequence
from types import FrameType

from harness.languages.base import Language


class _CuPy(Language):
    def kernel_file(self, symbol: str, frames: Sequence[FrameType]) -> str | None:
        """An ElementwiseKernel is launched as an array operation is. It belongs to the code that holds it."""
        cupy = sys.modules.get("cupy")
        if not frames or cupy is None or not hasattr(cupy, "ElementwiseKernel"):
            return None
        caller = frames[0]
        attributes = getattr(caller.f_locals.get("self"), "__dict__", {})
        for held in (*caller.f_locals.values(), *attributes.values(), *caller.f_globals.values()):
            if type(held) in (cupy.ElementwiseKernel, cupy.ReductionKernel) and symbol.startswith(held.name):
                return caller.f_code.co_filename
        return None


LANGUAGE = _CuPy(
    name="cupy",
    title="CuPy",
    modules=("cupy", "cupyx"),
    # The rest of CuPy is a library of array operations.
    launchers=("cupy._core.raw", "cupy.cuda.function", "cupy._util", "cupy_backends", "cupyx.jit"),
    packages=("cupy-cuda13x", "cupy-cuda12x", "cupy"),
    variables=("CUPY_*",),
    cache_variables=("CUPY_CACHE_DIR",),
    compile_errors=("cupy.cuda.compiler.CompileException",),
    compile_functions=("cupy.cuda.compiler:_compile_module_with_cache",),
)
