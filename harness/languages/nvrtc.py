"""CUDA that is compiled at run time, through NVIDIA's Python packages or through torch."""

from collections.abc import Sequence
from types import FrameType

from harness.languages.base import Language


class _Nvrtc(Language):
    def kernel_file(self, symbol: str, frames: Sequence[FrameType]) -> str | None:
        """torch's binary launches a jiterator function. Its own operators of that kind have no such frame."""
        if len(frames) > 1 and frames[0].f_globals.get("__name__") == "torch.cuda.jiterator":
            function = frames[0].f_locals.get("self")
            if function is not None and symbol.startswith(function.kernel_name):
                return frames[1].f_code.co_filename
        return None


LANGUAGE = _Nvrtc(
    name="nvrtc",
    title="NVRTC",
    modules=("cuda.bindings", "cuda.core"),
    launchers=("cuda.bindings", "cuda.core", "torch.cuda._utils", "torch.cuda.jiterator"),
    packages=("cuda-core", "cuda-bindings"),
    compile_functions=("torch.cuda._utils:_nvrtc_compile",),
)
