"""Start-up that is paid before the fork, and compiling for a GPU that is not there."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from harness.core.lines import as_in_ptx
from harness.runtime.fake_gpu import SHARED_KIB, device_properties, note_guess, patched

_MOST_THREADS = 8  # other candidates are built meanwhile, and each compile takes memory
_PRINT_KEY = "from triton.runtime.cache import triton_key; print(triton_key(), end='')"

_known: dict[str, Callable[[], str]] = {}  # in place of functions of triton.runtime.cache


@functools.cache
def accept_any_path() -> None:
    """PTX names the kernel's file, and ptxas refuses all but ASCII."""
    from triton.backends.nvidia.compiler import CUDABackend

    assemble = CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda backend, ptx, *rest: assemble(backend, as_in_ptx(ptx), *rest)


def warm_compiler() -> None:
    from triton.compiler import make_backend
    from triton.runtime.cache import triton_key
    from triton.runtime.jit import native_specialize_impl

    triton_key()  # hashes the whole compiler library
    for capability in SHARED_KIB:
        backend = make_backend(_target(capability))
        backend.hash()  # runs ptxas for its version
        backend.parse_options({}).hash()  # hashes libdevice
    native_specialize_impl(backend, torch.empty(1), False, True, True)  # imports Gluon


def hash_compiler_apart() -> None:
    """For a process that must not import Triton. Each dry run would take half a second over it."""
    key = subprocess.check_output([sys.executable, "-P", "-c", _PRINT_KEY], text=True)
    _known["triton_key"] = lambda: key


def warm_driver() -> None:
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    # Left to choose a driver, Triton would call torch.cuda.is_available().
    driver.set_active(CudaDriver())


def _target(capability: Sequence[int]) -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", capability[0] * 10 + capability[1], 32)


class AbsentGpu:
    """A Triton driver whose launches do nothing.

    Everything up to the launch is Triton's own code, so cache keys are those of a real launch.
    """

    def __init__(self, capability: Sequence[int]) -> None:
        self._capability = (capability[0], capability[1])
        self._kernels: list[tuple[Any, str]] = []  # each one's @jit function and cache key
        gpu = device_properties(self._capability)
        properties = {
            "max_shared_mem": gpu.shared_memory_per_block_optin,
            "max_num_regs": gpu.regs_per_multiprocessor,
            "multiprocessor_count": gpu.multi_processor_count,
            "warpSize": gpu.warp_size,
        }

        def give_properties(device: int) -> dict[str, int]:
            if not sys._getframe(1).f_globals["__name__"].startswith("triton."):
                note_guess()
            return properties

        self.utils = SimpleNamespace(
            get_device_properties=give_properties,
            # module, function, registers, spills, most threads
            load_binary=lambda *_: (None, None, 32, 0, gpu.max_threads_per_block),
        )

    @property
    def compiled(self) -> int:
        """How many kernels are ready in the cache, those that were there already included."""
        return len({key for _, key in self._kernels})

    def get_current_target(self) -> Any:
        return _target(self._capability)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        from triton.backends.nvidia import driver

        known = self.compiled
        self._kernels.append((getattr(source, "fn", None), metadata.hash))
        # Triton 3.6 compiles a C stub for each signature, which needs libcuda but no GPU.
        if self.compiled > known and hasattr(driver, "make_launcher"):
            with contextlib.suppress(Exception):
                driver.library_dirs()
                driver.CudaLauncher(source, metadata)
        return lambda *_: None

    def forget(self) -> None:
        """Drops the kernels that Triton holds in memory, since their launchers do nothing."""
        from triton.compiler.compiler import max_shared_mem

        max_shared_mem.cache_clear()
        for function, _ in self._kernels:
            getattr(function, "device_caches", {}).clear()


@contextlib.contextmanager
def precompile(gpu: AbsentGpu) -> Iterator[None]:
    """Inside, a launch only compiles, into TRITON_CACHE_DIR; an autotuned one for every config."""
    from triton.runtime import Autotuner, cache, driver

    def compile_only(launch: Callable[[], None], **_: Any) -> list[float]:
        launch()
        return [0.0] * 3

    accept_any_path()
    vars(cache).update(_known)
    tuning = untimed(compile_only) | {"run": _compiling_side_by_side(Autotuner.run)}
    with patched(driver, _active=gpu), patched(Autotuner, **tuning), _without_dynamo():
        try:
            yield
        finally:
            gpu.forget()


def _compiling_side_by_side(run: Callable[..., Any]) -> Callable[..., Any]:
    """Gives an Autotuner.run that first fills the cache from threads. Errors show in the run that follows."""
    from triton import AsyncCompileMode, JITFunction

    threads, launch = min(int(os.environ.get("KERNELGAUGE_JOBS", "1")), _MOST_THREADS), JITFunction.run

    def without_launch(function: Any, *args: Any, **kwargs: Any) -> Any:
        return launch(function, *args, **kwargs | {"warmup": True})

    def run_twice(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with (
            contextlib.suppress(Exception),
            patched(tuner, cache=dict(tuner.cache)),
            patched(JITFunction, run=without_launch),
            ThreadPoolExecutor(threads) as pool,
            AsyncCompileMode(pool, ignore_errors=True),
        ):
            run(tuner, *args, **kwargs)
        return run(tuner, *args, **kwargs)

    return run_twice if threads > 1 else run


def untimed(bench: Callable[..., list[float]]) -> dict[str, Any]:
    """Autotuner methods that put `bench` in place of timing, and keep its figures off the disk."""
    return {"do_bench": staticmethod(bench), "check_disk_cache": lambda _, key, configs, tune: tune()}


@contextlib.contextmanager
def _without_dynamo() -> Iterator[None]:
    """Meta operators import torch._dynamo, which is slow, only to ask it to leave them alone."""
    name = "torch._dynamo"
    if name in sys.modules:
        yield
        return

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name], vars(torch)["_dynamo"]

    def from_the_real_one(attribute: str) -> Any:
        if attribute.startswith("__") and attribute != "__path__":  # inspect asks these of every module
            raise AttributeError(attribute)
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    def disable(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "torch._compile":
            return args[0]
        return from_the_real_one("disable")(*args, **kwargs)

    stand_in = ModuleType(name)
    vars(stand_in).update(disable=disable, __getattr__=from_the_real_one)
    sys.modules[name] = vars(torch)["_dynamo"] = stand_in
    try:
        yield
    finally:
        withdraw()
