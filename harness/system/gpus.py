"""The GPUs of this machine, numbered as torch numbers them. CUDA is never initialised in this process."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from harness.core.errors import MachineError, UsageError
from harness.system import cuda_order

_WHOLE, _SLICE = "GPU-", "MIG-"  # how UUIDs begin
_CUDA_ANSWERS_S = 60


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG slice of one.

    Slices of one GPU share its power and clock. They have been tested only against a faked driver.
    """

    index: int
    name: str
    uuid: str
    capability: tuple[int, int]
    memory_bytes: int
    driver: str
    pids: tuple[int, ...] = ()  # the processes that were on it when it was found
    clock_mhz: int = 0  # the highest that its cores reach, or 0 if NVML does not say


def visible_gpus(environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    """Those that a CUDA program with this environment can use."""
    variable = environment.get("CUDA_VISIBLE_DEVICES")
    if variable in ("", "-1"):
        return []
    found, faults = _inventory()
    chosen = [found[index] for index in _select([gpu.uuid for gpu in found], variable)]
    is_only_gpu = len(found) == 1 and found[0].uuid.startswith(_WHOLE) and not faults
    are_named = [gpu.uuid for gpu in chosen] == (variable or "").split(",")
    # If CUDA cannot answer, NVML's order stands, and the judge's start reports what is wrong with CUDA.
    if found and not is_only_gpu and not are_named and (order := _ask_cuda(environment)) is not None:
        by_uuid = {gpu.uuid.partition("-")[2]: gpu for gpu in found}
        if not order or by_uuid.keys() & order:
            chosen = [by_uuid[uuid] for uuid in order if uuid in by_uuid]
    if faults and not chosen:
        hint = "Check nvidia-smi, or pass --device cpu."
        raise MachineError(f"The NVIDIA driver does not answer: {faults[0]}.", hint)
    return [replace(gpu, index=index) for index, gpu in enumerate(chosen)]


def _inventory() -> tuple[list[Gpu], list[Exception]]:
    """All that NVML can reach, in its own order, and the errors of the GPUs that are out of order."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return [], []
    found: list[Gpu] = []
    faults: list[Exception] = []
    try:
        for number in range(pynvml.nvmlDeviceGetCount()):
            try:
                card = pynvml.nvmlDeviceGetHandleByIndex(number)
                found += [_describe(device, card) for device in _devices_of(card)]
            except pynvml.NVMLError_NoPermission:  # NVML counts the GPUs of other jobs too
                continue
            except pynvml.NVMLError as error:
                faults.append(error)
    except pynvml.NVMLError as error:
        faults.append(error)
    finally:
        pynvml.nvmlShutdown()
    return found, faults


def _devices_of(card: Any) -> list[Any]:
    """In MIG mode CUDA runs only on the slices. Their numbers have gaps, and some may be another job's."""
    if not (mode := _optional(pynvml.nvmlDeviceGetMigMode, card)) or not mode[0]:
        return [card]
    numbers = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
    slices = [_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, number) for number in numbers]
    return [each for each in slices if each is not None]


def _describe(device: Any, card: Any) -> Gpu:
    try:
        memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(device).total
    except pynvml.NVMLError_NotSupported:  # it has none of its own and uses the machine's, as a GB10 does
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or ()
    return Gpu(
        index=0,
        name=pynvml.nvmlDeviceGetName(device),
        uuid=pynvml.nvmlDeviceGetUUID(device),
        capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(card)),
        memory_bytes=memory_bytes,
        driver=pynvml.nvmlSystemGetDriverVersion(),
        pids=tuple(process.pid for process in processes),
        clock_mhz=_optional(pynvml.nvmlDeviceGetMaxClockInfo, card, pynvml.NVML_CLOCK_SM) or 0,
    )


def _optional(question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def _ask_cuda(environment: Mapping[str, str]) -> list[str] | None:
    """Unless CUDA_DEVICE_ORDER says otherwise, CUDA puts the fastest first, by a rule that only it knows."""
    command = [sys.executable, "-I", "-S", cuda_order.__file__]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_CUDA_ANSWERS_S)
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else done.stdout.decode().split()


def _select(uuids: list[str], variable: str | None) -> list[int]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: a wrong entry ends the list, and a repeat empties it."""
    if variable is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in (part.strip() for part in variable.split(",")):
        if entry.startswith((_WHOLE, _SLICE)):
            matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
        else:
            number = re.match(r"\+?[0-9]{1,9}", entry)
            matches = [int(number[0])] if number and int(number[0]) < len(uuids) else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def gpu_named(name: str) -> Gpu | None:
    """By its UUID or its number on the machine. Its index is that number, whatever this process may see."""
    everything = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    gpus = visible_gpus(everything)
    if name.startswith(_SLICE):  # CUDA may number only one of the slices
        gpus += [gpu for gpu in _inventory()[0] if gpu.uuid not in {each.uuid for each in gpus}]
    chosen = _select([gpu.uuid for gpu in gpus], name)
    return replace(gpus[chosen[0]], index=chosen[0]) if chosen else None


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
