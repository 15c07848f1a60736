"""Numba's CUDA target."""

from collections.abc import Sequence
from types import FrameType

from harness.languages.base import Language


class _Numba(Language):
    def kernel_file(self, symbol: str, frames: Sequence[FrameType]) -> str | None:
        """Numba has kernels of its own, such as the one that assigns to a slice."""
        for frame in frames:
            if frame.f_globals.get("__name__") == "numba.cuda.dispatcher":
                kernel = frame.f_locals.get("self")
                function = getattr(kernel, "py_func", None)
                if function and getattr(kernel, "entry_name", None) == symbol:
                    return str(function.__code__.co_filename)
        return None


LANGUAGE = _Numba(
    name="numba",
    title="Numba",
    modules=("numba",),
    launchers=("numba", "numba_cuda"),
    packages=("numba-cuda", "numba"),
    variables=("NUMBA_*",),
    cache_variables=("NUMBA_CACHE_DIR",),
    compile_errors=("numba.core.errors.NumbaError", "numba.cuda.core.errors.NumbaError"),
    compile_functions=("numba.cuda.dispatcher:compile",),
)
