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
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from harness import languages
from harness.core.errors import MachineError, UsageError
from harness.core.settings import Settings
from harness.core.version import __version__
from harness.evaluator.confining import Confiner, user_of
from harness.evaluator.permissions import Permissions, identify
from harness.languages.cuda.builder import Builder
from harness.protocol.channel import BadMessage, Channel, ChannelClosed
from harness.protocol.processes import Interpreter
from harness.protocol.worker import Ready
from harness.system import daemon
from harness.system.cache import BuildCache
from harness.system.confinement import PARTS, Sandbox, allowed_environment, without_own_tokens
from harness.system.gpus import Gpu, choose_gpus
from harness.system.limits import Limits, Monitor, default_memory_bytes, machine_bytes
from harness.system.opens import Opens
from harness.system.paths import cache_root
from harness.system.processes import Child, ForkServer, Wrapper
from harness.system.readable import Readable
from harness.system.toolchain import NO_CXX, NO_NVCC, find_sanitizer, find_toolchain

READY_TIMEOUT_S = 120
_JUDGE, _WORKER = "harness.judge.main:serve", "harness.worker.main:serve"
_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_DEFAULT_CAPABILITY = (9, 0)  # what a machine with no GPU compiles for


class Started(NamedTuple):
    """A worker. Its built libraries are put in `inbox`, since the cache is closed to it."""

    child: Child
    end: socket.socket
    inbox: Path


class Session:
    """The compilers of the `expected` languages are warmed up, which takes a second. The others work too.

    An `interactive` session judges versions of one file, one at a time, while someone waits. They share
    a kernel cache, so that a launcher or an unchanged kernel is compiled once, and nvcc gets two cores.

    On a cluster the GPUs are `assigned`. A session that only builds is given one that may be elsewhere.
    """

    def __init__(
        self,
        settings: Settings,
        expected: Collection[str] = (),
        interactive: bool = False,
        assigned: list[Gpu] | None = None,
        use_daemon: bool = True,
    ) -> None:
        self.settings = settings
        self._assigned = assigned
        self.interactive = interactive
        self._spare: tuple[object, Started] | None = None  # and the files that it was granted
        self._last_readable = Readable()
        # Unconfined children get every variable, and no secret is to outlive its command.
        self._uses_daemon = use_daemon and daemon.is_wanted() and settings.confine and assigned is None
        if self._uses_daemon:  # so that one serves CUDA files and Triton files alike
            unwarmed = {language.name for language in languages.LANGUAGES if not language.hooks}
            expected = {*expected, *languages.ALWAYS_INSTALLED} - unwarmed
        self._expected = sorted(expected)
        self.jobs = settings.jobs or len(os.sched_getaffinity(0))
        self._exits = contextlib.ExitStack()
        self._inductor_lock = threading.Lock()
        self._inductor_lacks_bytecode = _cannot_keep_bytecode("torch")

    def __enter__(self) -> "Session":
        with contextlib.ExitStack() as exits:
            on_cluster = self._assigned is not None
            with ThreadPoolExecutor(1) as beside:  # NVML and the compilers each take their time to answer
                toolchain = beside.submit(find_toolchain)
                self._offered_gpus = (
                    (self._assigned or []) if on_cluster else choose_gpus(self.settings.device)
                )
            self._offered_gpu = next(iter(self._offered_gpus), None)
            self.cache = BuildCache(cache_root(), self.settings.cache_limit_gb)
            # A TemporaryDirectory would be removed at the exit of any process that the caller forks.
            self.scratch = scratch = Path(tempfile.mkdtemp(prefix="kernelgauge-")).resolve()
            exits.callback(shutil.rmtree, scratch, ignore_errors=True)
            self.toolchain = toolchain.result()
            self.sanitizer = find_sanitizer(self.toolchain)
            if self.settings.sanitize:
                self._require_sanitizer()
            try:
                self._inboxes = exits.enter_context(self.cache.scratch())  # /tmp may not let libraries load
                env = self._child_environment()
            except OSError as error:
                message = f"Cannot use the cache at {cache_root()}: {error.strerror}."
                raise MachineError(message, "Set KERNELGAUGE_CACHE to a folder you can write to.") from None
            self.opens = exits.enter_context(contextlib.closing(Opens()))
            self.opens.watch(os.path.dirname(os.path.realpath(path)) for path in self.settings.readable)
            monitor = Monitor(self.opens.mark)
            start = partial(ForkServer, scratch, env, shielded=on_cluster, monitor=monitor)
            self._server = start(
                "harness.worker.main:warm_up", daemon_for="workers" if self._uses_daemon else None
            )
            exits.callback(self._server.close)
            # A second server without torch, since forking a small process is much quicker.
            warm_up = "harness.system.installed:describe_interpreter"
            self._compilers = start(warm_up, daemon_for="compilers" if self._uses_daemon else None)
            exits.callback(self._compilers.close)
            interpreter = msgspec.convert(self._compilers.facts(), Interpreter)
            self.permissions = Permissions(self.settings, interpreter, self.toolchain, env, scratch)
            wanted = (
                Sandbox(PARTS, self._limits(), self.permissions.system) if self.settings.confine else None
            )
            self.confiner = Confiner(self._compilers, scratch, wanted)  # while torch loads
            self._compilers.command_sandbox = self.confiner.sandbox()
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
        facts = self._torch
        self.cache.seal(self._servers_kernel_folder)  # the fork server has filled it by now
        return Builder(
            self.toolchain,
            facts,
            self._compilers,
            self.cache,
            self.settings,
            self.interactive,
            self.permissions.system,
            self.capability,
        )

    def kernel_folder(self, key: str) -> Path:
        if not self.interactive:
            return self.cache.kernel_folder(key)
        (self.scratch / "kernels").mkdir(exist_ok=True)
        return self.scratch / "kernels"

    def start_spare_worker(self) -> None:
        """The next GPU worker of an interactive session, which makes its context before it is asked for."""
        if self.interactive and self.gpu and not self._spare:
            readable = self._last_readable
            self._spare = identify(readable), self.start_worker("cuda", readable, self.kernel_folder(""))

    def _drop_spare(self) -> None:
        if self._spare:
            (_, spare), self._spare = self._spare, None
            spare.child.stop()
            spare.end.close()

    @property
    def _torch(self) -> dict[str, Any]:
        return dict(self._server.facts())

    def start_judge(self, device: str, readable: Readable, times: bool) -> tuple[Child, socket.socket]:
        env = self._device_environment(device) | languages.cache_environment(None)
        if not times:  # a context with one queue is made in half the time, but its streams cannot overlap
            env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        if self.settings.confine_judge and (sandbox := self.confiner.sandbox(user_of(device, None))):
            sandbox = replace(sandbox, readable=readable, limits=self._limits(for_judge=True))
            return self._server.call(_JUDGE, env, sandbox=sandbox)
        return self._server.call(_JUDGE, env)

    def start_worker(
        self,
        device: str,
        readable: Readable,
        kernel_folder: Path | None = None,
        wrapper: Wrapper | None = None,
        parts: tuple[str, ...] | None = None,
        inductor_folder: Path | None = None,
    ) -> Started:
        """Forks a worker, confined by the run's parts unless `parts` names others."""
        self._last_readable = readable
        if self._spare and device == "cuda" and wrapper is None and parts is None:
            granted, spare = self._spare
            # Its death while it waited would be no candidate's fault.
            if spare.child.is_running() and granted == identify(readable):
                self._spare = None
                return spare
            self._drop_spare()
        env = self._device_environment(device) | languages.cache_environment(kernel_folder)
        if inductor_folder and (self.settings.confine or _INDUCTOR_CACHE not in os.environ):
            env[_INDUCTOR_CACHE] = str(inductor_folder)
        inbox = Path(tempfile.mkdtemp(dir=self._inboxes))
        if sandbox := self.confiner.sandbox(user_of(device, wrapper)):
            sandbox = replace(
                sandbox,
                parts=sandbox.parts if parts is None else parts,
                readable=readable | Readable(installed=(os.path.realpath(inbox),)),
                writable=tuple(os.path.realpath(each) for each in (kernel_folder, inductor_folder) if each),
            )
        child, end = self._server.call(_WORKER, env, 10 if device == "meta" else 0, sandbox, wrapper)
        child.temporary.append(inbox)
        return Started(child, end, inbox)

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
            child, end, _ = self.start_worker("cuda", self.permissions.system, None, wrapper, parts)
            with child, contextlib.closing(Channel(end)) as channel:
                try:
                    channel.receive(Ready, READY_TIMEOUT_S)
                except (ChannelClosed, BadMessage, TimeoutError):
                    return False
            return True

        return self.confiner.loosen(user_of("cuda", wrapper), starts)

    def device_label(self, device: str) -> str:
        return f"cuda:{self.gpu.index}" if self.gpu and device == "cuda" else "cpu"

    def device_name(self, device: str) -> str:
        return self.gpu.name if self.gpu and device == "cuda" else _cpu_name()

    def versions(self, device: str, used: Collection[str]) -> str:
        """The software that a row depends on, as one line of name=version. `used` are its languages."""
        parts = {"torch": self._torch["version"], **_language_versions([*languages.ALWAYS_INSTALLED, *used])}
        if self.gpu and device == "cuda":
            nvcc = self.toolchain.nvcc
            parts |= {"cuda": self._torch["cuda"], "nvcc": nvcc and nvcc.version, "driver": self.gpu.driver}
        return " ".join(f"{name}={version}" for name, version in parts.items() if version)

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
            **_language_versions(languages.ALWAYS_INSTALLED),
            "languages": languages.installed(),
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

    def _limits(self, for_judge: bool = False) -> Limits:
        """A judge holds several copies of a problem's tensors, so by default it has the whole machine."""
        settings = self.settings
        memory = int(1e9 * (settings.memory_limit_gb or 0))
        memory = memory or (machine_bytes() if for_judge else default_memory_bytes())
        return Limits(memory, int(1e9 * settings.disk_limit_gb), settings.process_limit)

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
            "KERNELGAUGE_JOBS": str(self.jobs),
            "CUDA_VISIBLE_DEVICES": gpu.uuid if gpu else "",
            "KERNELGAUGE_GPU_MHZ": str(gpu.clock_mhz if gpu else 0),
            "KERNELGAUGE_GPU_PIDS": " ".join(map(str, gpu.pids if gpu else ())),
        }

    def _child_environment(self) -> dict[str, str]:
        """The servers' own, so that what is left out is not in a child's memory either."""
        if self.settings.confine:
            env = allowed_environment(os.environ, languages.worker_variables())
        else:
            env = without_own_tokens(os.environ)
        env.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}+PTX".format(*self.capability))
        if "PYTHONPATH" in env:  # children run in folders of their own
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
        if self.toolchain.cuda_home:
            env["CUDA_HOME"] = self.toolchain.cuda_home
        self._servers_kernel_folder = self.cache.kernel_folder("driver")
        if _cannot_keep_bytecode("torch"):
            env.pop("PYTHONDONTWRITEBYTECODE", None)
            env["PYTHONPYCACHEPREFIX"] = str(self.cache.bytecode_folder())
        return env | {
            "CUDA_VISIBLE_DEVICES": "",  # torch would start CUDA to count a MIG slice, and spoil every fork
            "KERNELGAUGE_WARM_GPU": "1" if self._offered_gpu else "",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking for a GPU before a fork spoils it after
            "THP_MEM_ALLOC_ENABLE": "1",  # or page faults are most of a large CPU tensor's time
            "TORCH_EXTENSIONS_DIR": "extensions",  # relative: inside each child's own folder
            "KERNELGAUGE_WARM_LANGUAGES": " ".join(self._expected),
            **languages.cache_environment(self._servers_kernel_folder),
        }


def _language_versions(names: Collection[str]) -> dict[str, str | None]:
    return {name: languages.installed().get(name) for name in names}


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
