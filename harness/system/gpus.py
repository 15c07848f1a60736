"""The GPUs of this machine, read through NVML so that no CUDA context is made."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pynvml

from harness.core.errors import MachineError, UsageError


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str
    capability: tuple[int, int]
    memory_bytes: int
    driver: str
    pids: tuple[int, ...] = ()  # the processes that were on it when it was found

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held while a candidate is judged, so that two runs never time on one GPU at once.

        A waiter sleeps in the kernel and is woken on release. One that polled would starve.
        """
        path = Path(tempfile.gettempdir()) / f"kernelgauge-{self.uuid}.lock"
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o644)  # other users lock it through a read-only descriptor
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def visible_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
        return [
            Gpu(
                index=index,
                name=pynvml.nvmlDeviceGetName(handles[physical]),
                uuid=uuids[physical],
                capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handles[physical])),
                memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handles[physical]).total,
                driver=pynvml.nvmlSystemGetDriverVersion(),
                pids=_pids_on(handles[physical]),
            )
            for index, physical in enumerate(select_visible(uuids, os.environ.get("CUDA_VISIBLE_DEVICES")))
        ]
    except pynvml.NVMLError as error:
        hint = "Check nvidia-smi, or pass --device cpu."
        raise MachineError(f"The NVIDIA driver does not answer: {error}.", hint) from None
    finally:
        pynvml.nvmlShutdown()


def _pids_on(handle: object) -> tuple[int, ...]:
    try:
        return tuple(process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    except pynvml.NVMLError:
        return ()


def select_visible(uuids: list[str], variable: str | None) -> list[int]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: an entry that names no GPU ends the list."""
    if variable is None:
        return list(range(len(uuids)))
    chosen = []
    for entry in (part.strip() for part in variable.split(",")):
        matches = [i for i, uuid in enumerate(uuids) if entry and (entry == str(i) or uuid.startswith(entry))]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def choose_gpus(device: str) -> list[Gpu]:
    """The GPUs that the `device` setting asks for. `auto` takes the first, and `cuda` all."""
    gpus = [] if device == "cpu" else visible_gpus()
    if device in ("cpu", "auto"):
        return gpus[:1]
    listed = device.partition(":")[2]
    wanted = [int(index) for index in listed.split(",")] if listed else range(max(len(gpus), 1))
    if max(wanted) >= len(gpus):
        hint = "Run `kernelgauge doctor`, or pass --device cpu."
        raise UsageError(f"--device {device}: this machine shows {len(gpus)} GPUs.", hint)
    return [gpus[index] for index in dict.fromkeys(wanted)]


def choose_gpu(device: str) -> Gpu | None:
    """Of several, the first."""
    return next(iter(choose_gpus(device)), None)
