"""Takes over torch's extension builds: torch writes the sources, the supervisor compiles, this loads."""

import ctypes
import functools
import importlib.util
import inspect
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.core.result import Finding, Status
from harness.languages.cuda import torch_private
from harness.languages.cuda.request import make_request
from harness.languages.cuda.torch_private import BuildCall
from harness.protocol.builds import BuildReply, BuildRequest
from harness.runtime.trees import tensors_in

_LOAD_INLINE: Callable[..., Any] = cpp_extension.load_inline


class BuildFailure(RuntimeError):
    """A RuntimeError, as torch raises, so that a candidate's own `except` behaves the same."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class Extensions:
    """`failures` keeps those that the candidate caught too. `guessed`: a stub stood in for a call."""

    def __init__(self, ask: Callable[[BuildRequest], BuildReply], runnable: bool) -> None:
        self.libraries: list[str] = []
        self.failures: list[BuildFailure] = []
        self.guessed = False
        self._ask = ask
        self._runnable = runnable
        self._arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST")
        self._flags_of_run = torch_private.implied_flags()
        self._temp_folder = tempfile.gettempdir()
        self._redirected: dict[str, str | None] = {}
        self._loaded: dict[str, ModuleType] = {}

    def install(self) -> None:
        @functools.wraps(_LOAD_INLINE)
        def load_inline(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(_LOAD_INLINE).bind(*args, **kwargs)
            chosen = call.arguments.get("build_directory")
            # In a shared folder workers would overwrite each other's main.cpp.
            # The chosen one may be missing only here, where the home folder starts empty.
            private = tempfile.mkdtemp(dir=self._temp_folder)
            self._redirected[private] = os.path.abspath(chosen) if chosen and os.path.isdir(chosen) else None
            call.arguments["build_directory"] = private
            return _LOAD_INLINE(*call.args, **call.kwargs)

        vars(cpp_extension).update(load_inline=load_inline)
        torch_private.take_over_builds(self._build)

    def _build(self, call: BuildCall) -> ModuleType | str:
        try:
            request = self._request(call)
            reply = self._ask(request)
            if reply.error:
                raise reply.error.to_finding()
            if reply.runtime:
                # Alone and first, so that the stand-in's at::Tensor in a candidate cannot replace torch's.
                ctypes.CDLL(reply.runtime, os.RTLD_NOW | os.RTLD_LOCAL)
            return self._load(request.name, reply.library, request.is_python_module)
        except Finding as finding:
            finding.details.setdefault("line", None)
            self.failures.append(BuildFailure(finding))
            raise self.failures[-1] from None

    def _request(self, call: BuildCall) -> BuildRequest:
        if not call.is_supported:
            message = "standalone programs and SYCL are not built; use a C++ or CUDA extension"
            raise Finding(Status.SKIPPED, "unsupported", message)
        # The compilers have the run's own already, but not what the candidate has set since.
        flags = {
            key: call.flags[key] + [flag for flag in implied if flag not in self._flags_of_run[key]]
            for key, implied in torch_private.implied_flags().items()
        }
        return make_request(
            call.name,
            [self._source(path) for path in call.paths],
            **flags,
            include_paths=call.include_paths,
            nvcc_flags=torch_private.nvcc_flags() if call.with_cuda else [],
            arch_flags=self._arch_flags(call.flags["cuda_cflags"]) if call.with_cuda else [],
            with_cuda=call.with_cuda,
            is_python_module=call.is_python_module,
            temp_folder=self._temp_folder,
        )

    def _arch_flags(self, cuda_cflags: list[str]) -> list[str]:
        try:
            return torch_private.arch_flags(cuda_cflags)
        except ValueError as error:
            if os.environ.get("TORCH_CUDA_ARCH_LIST") != self._arch_list:  # the candidate's own choice
                raise
            message = f"this torch cannot build for the GPU ({error}); install a newer one"
            raise Finding(Status.SKIPPED, "unsupported_gpu", message) from None

    def _source(self, path: str) -> dict[str, Any]:
        folder, name = os.path.split(path)
        try:
            text = Path(path).read_bytes().decode(errors="surrogateescape")
        except OSError as error:
            message = f"{path}: {error.strerror}; give source paths from Path(__file__).parent"
            raise Finding(Status.COMPILE_ERROR, "missing_source", message) from None
        return {"name": name, "text": text, "folder": self._redirected.get(folder, folder)}

    def _load(self, name: str, library: str | None, is_python_module: bool) -> ModuleType | str:
        """Loads even what will not be run, because only loading finds an undefined symbol."""
        module = None
        if library:
            try:
                if is_python_module:
                    module = self._import(name, library)
                else:
                    torch.ops.load_library(library)
            except (ImportError, OSError) as error:
                text = str(error.__cause__ or error).replace(library, name)
                if self._runnable or "libcuda.so" not in text:  # a missing driver matters only for running
                    raise _load_failure(name, text) from None
            if library not in self.libraries:
                self.libraries.append(library)
        if not is_python_module:
            # Calls through torch.ops reach no stub, so what they do here proves nothing either.
            self.guessed |= not (self._runnable and library)
            return library or ""
        return module if module and self._runnable else self._stub(name, module)

    def _import(self, name: str, library: str) -> ModuleType:
        if library not in self._loaded:
            # pybind11 hands back the earlier module for a name it has seen. Only the part after the
            # last dot has to match the library's PyInit function.
            taken = any(module.__name__ == name for module in self._loaded.values())
            unique = f"extension{len(self._loaded)}.{name}" if taken else name
            spec = importlib.util.spec_from_file_location(unique, library)
            assert spec and spec.loader
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            self._loaded[library] = module
        return self._loaded[library]

    def _stub(self, name: str, real: ModuleType | None) -> ModuleType:
        """For an extension that cannot run here. It lets `forward` go on, and so reach any other build."""

        def guess(*args: Any, **kwargs: Any) -> torch.Tensor | None:
            self.guessed = True
            return next(iter(tensors_in((args, kwargs))), None)

        def attribute(key: str) -> Any:
            if key.startswith("__"):
                raise AttributeError(key)
            value = getattr(real, key) if real else guess
            return guess if callable(value) else value

        stub = ModuleType(name)
        vars(stub)["__getattr__"] = attribute
        return stub


def _load_failure(name: str, text: str) -> Finding:
    if symbol := re.search(r"undefined symbol: ([^\s,]+)", text):
        message = (
            f"{name}: undefined symbol {_demangle(symbol[1])}; "
            "define it with exactly the declared signature, or link its library in extra_ldflags"
        )
        return Finding(Status.COMPILE_ERROR, "undefined_symbol", message)
    if "cannot open shared object" in text:
        return Finding(Status.SKIPPED, "missing_library", f"{text}; install it, or add it to LD_LIBRARY_PATH")
    hint = (
        "; pass functions=[...], or write PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)"
        if "PyInit" in text
        else ""
    )
    return Finding(Status.COMPILE_ERROR, "load", f"{name} does not load: {text}{hint}")


def _demangle(symbol: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    readable = demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    return readable.decode() if readable else symbol
