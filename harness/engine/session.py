"""The processes and the machine facts that one run shares."""

import contextlib
import copy
import importlib.util
import os
import platform
import shutil
import socket
import sys
import tempfile
import threading
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.build.builder import Builder
from harness.build.cache import BuildCache
from harness.core.errors import MachineError, UsageError
from harness.core.settings import Settings
from harness.core.version import __version__
from harness.core.wire import Channel, ChannelClosed
from harness.engine.confining import Confiner, user_of
from harness.system.confinement import MAY_SIGNAL, allowed_environment, without_own_tokens
from harness.system.gpus import Gpu, choose_gpus
from harness.system.paths import cache_root
from harness.system.processes import Child, ForkServer, Wrapper
from harness.system.toolchain import NO_CXX, NO_NVCC, find_sanitizer, find_toolchain

READY_TIMEOUT_S = 120
_DEFAULT_CAPABILITY = (9, 0)  # what a machine with no GPU compiles for


class Session:
    """Without `expect_triton`, the second that warms Triton's compiler is saved; Triton still works.

    An `interactive` session judges versions of one file, one at a time, while someone waits. They share
    a Triton cache, so that a launcher or an unchanged kernel is compiled once, and nvcc gets two cores.

    On a cluster the GPUs are `assigned`. A session that only builds is given one that may be elsewhere.
    """

    def __init__(
        self,
        settings: Settings,
        expect_triton: bool = True,
        interactive: bool = False,
        assigned: list[Gpu] | None = None,
    ) -> None:
        self.settings = settings
        self._assigned = assigned
        self._interactive = interactive
        self._spare: tuple[Child, socket.socket] | None = None
        self._expect_triton = expect_triton
        self.jobs = settings.jobs or len(os.sched_getaffinity(0))
        self._exits = contextlib.ExitStack()
        self._inductor_lock = threading.Lock()
        self._inductor_lacks_bytecode = _cannot_keep_bytecode("torch")

    def __enter__(self) -> "Session":
        with contextlib.ExitStack() as exits:
            on_cluster = self._assigned is not None
            self._offered_gpus = (self._assigned or []) if on_cluster else choose_gpus(self.settings.device)
            self._offered_gpu = next(iter(self._offered_gpus), None)
            self.cache = BuildCache(cache_root(), self.settings.cache_limit_gb)
            # A TemporaryDirectory would be removed at the exit of any process that the caller forks.
            self.scratch = scratch = Path(tempfile.mkdtemp(prefix="kernelgauge-"))
            exits.callback(shutil.rmtree, scratch, ignore_errors=True)
            self.toolchain = find_toolchain()
            self.sanitizer = find_sanitizer(self.toolchain)
            if self.settings.sanitize:
                self._require_sanitizer()
            env = self._child_environment()
            self._server = ForkServer(scratch, env, "harness.worker.main:warm_up", shielded=on_cluster)
            exits.callback(self._server.close)
            # A second server without torch, since forking a small process is much quicker.
            self._compilers = ForkServer(scratch, env, shielded=on_cluster)
            exits.callback(self._compilers.close)
            self.confiner = Confiner(self._compilers, scratch, self.settings.confine)  # while torch loads
            self._compilers.confine_commands = self.confiner.parts()
            exits.callback(self._drop_spare)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def kill_children(self) -> None:
        """Wakes every thread that waits for a child."""
        self.builder.close()
        self._server.close()
        self._compilers.close()

    def check_servers(self, wait_s: float = 0) -> None:
        """Raises MachineError if one has gone, or goes meanwhile."""
        if self._server.is_gone(wait_s) or self._compilers.is_gone(0):
            raise MachineError("Its fork server is gone.")

    @cached_property
    def gpu(self) -> Gpu | None:
        if self._offered_gpu and self._torch["cuda"] is None:
            if self.settings.sanitize:
                raise UsageError("--sanitize needs a torch built with CUDA.", "Install a CUDA build.")
            if self.settings.device != "auto":
                raise UsageError(
                    "This torch is built without CUDA.", "Install a CUDA build, or pass --device cpu."
                )
            return None
        return self._offered_gpu

    @property
    def gpus(self) -> list[Gpu]:
        """Those in use. One build serves them all, so they have the first one's architecture."""
        return [gpu for gpu in self._offered_gpus if self.gpu and gpu.capability == self.capability]

    def each_gpu(self) -> list["Session"]:
        """A session for each GPU. They share this one's servers, builder and cache."""
        views = [self] if self.gpu else []
        for gpu in self.gpus[1:]:
            views.append(view := copy.copy(self))
            view.gpu, view._spare = gpu, None
        return views

    @property
    def capability(self) -> tuple[int, int]:
        return self._offered_gpu.capability if self._offered_gpu else _DEFAULT_CAPABILITY

    @cached_property
    def builder(self) -> Builder:
        return Builder(
            self.toolchain, self._torch, self._compilers, self.cache, self.settings, self._interactive
        )

    def triton_folder(self, key: str) -> Path:
        if not self._interactive:
            return self.cache.triton_folder(key)
        (self.scratch / "triton").mkdir(exist_ok=True)
        return self.scratch / "triton"

    def start_spare_worker(self) -> None:
        """The next GPU worker of an interactive session, which makes its context before it is asked for."""
        if self._interactive and self.gpu and not self._spare:
            self._spare = self.start_worker("cuda", self.triton_folder(""))

    def _drop_spare(self) -> None:
        if self._spare:
            (child, end), self._spare = self._spare, None
            child.stop()
            end.close()

    @property
    def _torch(self) -> dict[str, Any]:
        return dict(self._server.facts()["torch"])

    def start(self, entry: str, device: str) -> tuple[Child, socket.socket]:
        """Forks a judge, which only `confine_judge` confines."""
        env, parts = self._device_environment(device), self.confiner.parts(user_of(device, None))
        if parts is None or not self.settings.confine_judge:
            return self._server.call(entry, env)
        return self._server.call(entry, env | {"TRITON_CACHE_DIR": "~/triton"}, confine=(*parts, MAY_SIGNAL))

    def start_worker(
        self,
        device: str,
        triton_folder: Path | None = None,
        wrapper: Wrapper | None = None,
        parts: tuple[str, ...] | None = None,
    ) -> tuple[Child, socket.socket]:
        """Forks a worker, confined by the run's parts unless `parts` names others."""
        if self._spare and device == "cuda" and wrapper is None and parts is None:
            if self._spare[0].is_running():  # its death while it waited would be no candidate's fault
                spare, self._spare = self._spare, None
                return spare
            self._drop_spare()
        env = self._device_environment(device)
        if triton_folder or self.settings.confine:
            env["TRITON_CACHE_DIR"] = str(triton_folder or "~/triton")
        if parts is None:
            parts = self.confiner.parts(user_of(device, wrapper))
        nice, writable = 10 if device == "meta" else 0, [triton_folder] if triton_folder else []
        return self._server.call("harness.worker.main:serve", env, nice, parts, writable, wrapper)

    def keep_inductor_bytecode(self) -> None:
        """Where torch has no bytecode, each worker would spend ten seconds on compiling the same modules."""
        with self._inductor_lock:
            done = self.cache.bytecode_folder() / "inductor" if self._inductor_lacks_bytecode else None
            self._inductor_lacks_bytecode = False
            if done and not done.exists():
                entry = "harness.worker.main:import_inductor"
                child, end = self._server.call(entry, self._device_environment("cpu"))
                with child, end, contextlib.suppress(TimeoutError, OSError):
                    child.wait(READY_TIMEOUT_S)
                    done.touch()

    def fit_confinement(self, wrapper: Wrapper | None = None) -> bool:
        """Drops the parts under which a GPU worker does not start. False if that does not help."""

        def starts(parts: tuple[str, ...]) -> bool:
            child, end = self.start_worker("cuda", None, wrapper, parts)
            with child, contextlib.closing(Channel(end)) as channel:
                try:
                    return "ready" in channel.receive(READY_TIMEOUT_S)
                except (ChannelClosed, TimeoutError):
                    return False

        return self.confiner.loosen(user_of("cuda", wrapper), starts)

    def device_label(self, device: str) -> str:
        return f"cuda:{self.gpu.index}" if self.gpu and device == "cuda" else "cpu"

    def device_name(self, device: str) -> str:
        return self.gpu.name if self.gpu and device == "cuda" else _cpu_name()

    @cached_property
    def versions(self) -> dict[str, str]:
        """For each device, the software that its rows depend on, as one line of name=version."""
        cpu = gpu = {"torch": self._torch["version"], "triton": self._server.facts()["triton"]}
        if self.gpu:
            nvcc = self.toolchain.nvcc
            gpu = cpu | {
                "cuda": self._torch["cuda"],
                "nvcc": nvcc and nvcc.version,
                "driver": self.gpu.driver,
            }
        return {
            device: " ".join(f"{name}={version}" for name, version in parts.items() if version)
            for device, parts in (("cpu", cpu), ("cuda", gpu))
        }

    def environment(self) -> dict[str, Any]:
        nvcc, cxx = self.toolchain.nvcc, self.toolchain.cxx
        notes = [note for note, tool in ((NO_NVCC, nvcc), (NO_CXX, cxx)) if tool is None]
        if self._offered_gpu and not self.gpu:
            notes.append("there is a GPU, but this torch is built without CUDA; install a CUDA build")
        for gpu in self._offered_gpus:
            if self.gpu and gpu not in self.gpus:
                notes.append(f"cuda:{gpu.index} is not used: its architecture is not cuda:{self.gpu.index}'s")
        return {
            "kernelgauge": __version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "cpu": _cpu_name(),
            "cores": len(os.sched_getaffinity(0)),
            "torch": self._torch["version"],
            "torch_cuda": self._torch["cuda"],
            "triton": self._server.facts()["triton"],
            "nvcc": nvcc and nvcc.version,
            "cuda_home": self.toolchain.cuda_home,
            "cxx": cxx and cxx.version,
            "gpu": self.gpu and {name: value for name, value in asdict(self.gpu).items() if name != "pids"},
            "device": f"cuda:{','.join(str(gpu.index) for gpu in self.gpus)}" if self.gpu else "cpu",
            "cache": str(cache_root()),
            "sanitizer": self.sanitizer,
            "confinement": self.confiner.describe(),
            "notes": notes + self.confiner.notes(),
        }

    def _require_sanitizer(self) -> None:
        if not self._offered_gpu:
            raise UsageError("--sanitize needs a GPU, and none is in use.", "Run on a GPU, or leave it out.")
        if not self.sanitizer:
            hint = "It comes with the CUDA toolkit; put it on the PATH, or set CUDA_HOME."
            raise UsageError("--sanitize needs compute-sanitizer, which was not found.", hint)

    def _device_environment(self, device: str) -> dict[str, str]:
        """Only a child whose device is cuda sees a GPU, and it sees one."""
        gpu = self.gpu if device == "cuda" else None
        return {
            "KERNELGAUGE_DEVICE": device,
            "CUDA_VISIBLE_DEVICES": gpu.uuid if gpu else "",
            "KERNELGAUGE_GPU_PIDS": " ".join(map(str, gpu.pids if gpu else ())),
        }

    def _child_environment(self) -> dict[str, str]:
        """The servers' own, so that what is left out is not in a child's memory either."""
        env = (allowed_environment if self.settings.confine else without_own_tokens)(os.environ)
        env.pop("TRITON_INTERPRET", None)
        env.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}+PTX".format(*self.capability))
        if "PYTHONPATH" in env:  # children run in folders of their own
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
        if self.toolchain.cuda_home:
            env["CUDA_HOME"] = self.toolchain.cuda_home
        try:
            driver_cache = self.cache.triton_folder("driver")
            if _cannot_keep_bytecode("torch"):
                env.pop("PYTHONDONTWRITEBYTECODE", None)
                env["PYTHONPYCACHEPREFIX"] = str(self.cache.bytecode_folder())
        except OSError as error:
            hint = "Set KERNELGAUGE_CACHE to a folder you can write to."
            raise MachineError(f"Cannot use the cache at {cache_root()}: {error.strerror}.", hint) from None
        return env | {
            "CUDA_VISIBLE_DEVICES": self._offered_gpu.uuid if self._offered_gpu else "",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking for a GPU before a fork spoils it after
            "THP_MEM_ALLOC_ENABLE": "1",  # or page faults are most of a large CPU tensor's time
            "TORCH_EXTENSIONS_DIR": "extensions",  # relative: inside each child's own folder
            "TRITON_CACHE_DIR": str(driver_cache),
            "KERNELGAUGE_WARM_TRITON": "1" if self._expect_triton else "",
        }


def _cannot_keep_bytecode(package: str) -> bool:
    """As in a read-only image made by uv, where each import of torch then takes three times as long."""
    spec = importlib.util.find_spec(package)
    if not spec or not spec.cached or not spec.origin or os.path.exists(spec.cached):
        return False
    return sys.dont_write_bytecode or not os.access(os.path.dirname(spec.origin), os.W_OK)


def _cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        for line in info:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
