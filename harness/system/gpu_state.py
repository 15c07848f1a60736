"""What this process's GPU is doing now, by NVML. A figure that the driver does not give is None."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml

# Bits of nvmlClocksEventReasons.
_THROTTLES = {
    0x04: "its power limit",
    0x08: "a hardware slowdown",
    0x20 | 0x40: "heat",
    0x80: "a power brake",
}
_OUR_PROCESSES = b"harness.system.forkserver"  # those of another run too, which waits for the lock


def is_stranger(pid: int) -> bool:
    """Whether a running process belongs to another program."""
    try:
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:  # it has ended
        return False
    return bool(command) and _OUR_PROCESSES not in command


# A confined judge cannot read another process's /proc/PID, and has the supervisor answer.
ask_stranger: Callable[[int], bool] = is_stranger


def busy_percent() -> int | None:
    """The share of the last moments in which some kernel ran, whoever launched it."""
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates)
    return None if rates is None else int(rates.gpu)


def used_share() -> float | None:
    """Of the memory, by all processes."""
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo)
    return None if memory is None else float(memory.used / memory.total)


@functools.cache
def peak_gbps() -> float | None:
    """The memory's bandwidth on paper, which no kernel reaches."""
    megahertz = _ask(lambda handle: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM))
    bits = _ask(pynvml.nvmlDeviceGetMemoryBusWidth)
    return 2 * megahertz * bits / 8 / 1e3 if megahertz and bits else None


def disturbances() -> list[str]:
    """What may have bent a time that was just taken, in words."""
    found = []
    reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
    if causes := [words for bits, words in _THROTTLES.items() if reasons & bits]:
        found.append(f"the GPU was throttled by {' and '.join(causes)}")
    pids = {process.pid for process in _ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()}
    if strangers := _strangers(pids):
        found.append(f"another process is on the GPU (pid {', '.join(map(str, sorted(strangers)))})")
    return found


def foreign_bytes() -> int:
    """The memory that other programs hold."""
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
    strangers = _strangers({process.pid for process in processes})
    return sum(process.usedGpuMemory or 0 for process in processes if process.pid in strangers)


def _strangers(pids: set[int]) -> set[int]:
    """In a container NVML gives the host's pids. Then only those that came before the run are known."""
    if os.getpid() not in pids:
        return pids & set(map(int, os.environ.get("KERNELGAUGE_GPU_PIDS", "").split()))
    return {pid for pid in pids - {os.getpid()} if ask_stranger(pid)}


def _ask(question: Callable[[Any], Any]) -> Any:
    """A MIG slice knows its own processes. Clocks and throttling are known only of the GPU that it is on."""
    with contextlib.suppress(pynvml.NVMLError):
        return question(_handle())
    with contextlib.suppress(pynvml.NVMLError):
        return question(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(_handle()))
    return None


@functools.cache
def _handle() -> Any:
    """The supervisor names a child's one GPU by its UUID."""
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(os.environ["CUDA_VISIBLE_DEVICES"])
