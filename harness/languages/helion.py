"""Helion."""

from collections.abc import Sequence
from types import FrameType

from harness.languages.base import Language


class _Helion(Language):
    def kernel_file(self, symbol: str, frames: Sequence[FrameType]) -> str | None:
        """Its host code may call torch too, so the name must be the kernel's."""
        for frame in frames:
            if frame.f_globals.get("__name__") == "helion.runtime.kernel":
                called = frame.f_locals.get("self")
                function = getattr(getattr(called, "kernel", called), "fn", None)  # bound, or not yet
                if function and symbol == f"_helion_{function.__name__}":
                    return str(function.__code__.co_filename)
        return None


LANGUAGE = _Helion(
    name="helion",
    title="Helion",
    modules=("helion",),
    packages=("helion",),
    variables=("HELION_*",),
    cache_variables=("HELION_CACHE_DIR",),
    compile_errors=("helion.exc.BaseError",),
    compile_functions=("helion.runtime.kernel:bind", "helion.runtime.kernel:compile_config"),
)
