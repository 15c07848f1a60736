"""GPUs that this machine does not have, with NVML and CUDA's driver faked as their manuals describe them."""

import fcntl
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import pytest

from harness.core.errors import MachineError
from harness.evaluator.cluster.survey import survey_node
from harness.runtime import timer
from harness.system import gpu_state
from harness.system.gpu_lock import GpuLock
from harness.system.gpus import Gpu, choose_gpus, visible_gpus

GIB = 2**30
LOST, DENIED = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION
UNSUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED

# Shows a device for each digit of the FAKE_ORDER variable that fits its environment.
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static char shown[16];
int cuInit(unsigned flags) {
    const char *order = getenv(getenv("CUDA_DEVICE_ORDER") ? "FAKE_ORDER_BY_BUS" : "FAKE_ORDER");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!order) return 999;
    if (!visible) strcpy(shown, order);
    for (; visible && *visible; visible++)
        if (*visible != ',') strncat(shown, order + (*visible - '0'), 1);
    return *shown ? 0 : 100;
}
int cuDeviceGetCount(int *count) { *count = strlen(shown); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0x11 * (shown[device] - '0'), 16); return 0; }
"""


def uuid(digit, kind="GPU"):
    return "-".join([kind, *(str(digit) * length for length in (8, 4, 4, 4, 12))])


@dataclass
class Device:
    """`slices` is None unless MIG is on. A slice has a `card`."""

    digit: int
    name: str = "A100"
    memory: int | None = 40 * GIB
    error: int | None = None
    slices: dict | None = None
    card: "Device | None" = field(default=None, repr=False)

    def __post_init__(self):
        for each in (self.slices or {}).values():
            each.card = self

    @property
    def uuid(self):
        return uuid(self.digit, "MIG" if self.card else "GPU")


def sliced():
    return Device(
        1, slices={0: Device(7, "A100 MIG 1g.5gb", 5 * GIB), 2: Device(8, "A100 MIG 2g.10gb", 10 * GIB)}
    )


def fail(code):
    raise pynvml.NVMLError(code)


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def machine(monkeypatch, driver_folder):
    def of_card(answer):
        return lambda device, *_: fail(pynvml.NVML_ERROR_INVALID_ARGUMENT) if device.card else answer

    def memory(device):
        if device.slices is not None:
            fail(DENIED)
        return SimpleNamespace(total=device.memory or fail(UNSUPPORTED))

    def install(*cards, **variables):
        devices = [each for card in cards for each in (card, *(card.slices or {}).values())]
        answers = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "580",
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": lambda n: fail(cards[n].error) if cards[n].error else cards[n],
            "DeviceGetHandleByUUID": lambda name: next(each for each in devices if each.uuid == name),
            "DeviceGetUUID": lambda device: device.uuid,
            "DeviceGetName": lambda device: device.name,
            "DeviceGetMemoryInfo": memory,
            "DeviceGetComputeRunningProcesses": lambda device: [],
            "DeviceGetCudaComputeCapability": of_card((8, 0)),
            "DeviceGetMaxClockInfo": of_card(3105),
            "DeviceGetCurrentClocksThrottleReasons": of_card(0x04),
            "DeviceGetMigMode": lambda card: fail(UNSUPPORTED) if card.slices is None else [1, 1],
            "DeviceGetMaxMigDeviceCount": lambda card: 7,
            "DeviceGetMigDeviceHandleByIndex": lambda card, n: (
                card.slices.get(n) or fail(pynvml.NVML_ERROR_NOT_FOUND)
            ),
            "DeviceGetDeviceHandleFromMigDeviceHandle": lambda device: device.card or fail(UNSUPPORTED),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", answer)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        paths = os.pathsep.join(filter(None, (str(driver_folder), os.getenv("LD_LIBRARY_PATH"))))
        for name, value in (variables | {"LD_LIBRARY_PATH": paths}).items():
            monkeypatch.setenv(name, value)

    yield install
    gpu_state._handle.cache_clear()


def shown(device="cuda"):
    return [(gpu.index, gpu.uuid) for gpu in choose_gpus(device)]


@pytest.mark.parametrize("error", [LOST, DENIED])
def test_an_inaccessible_gpu_is_left_out(machine, error):
    machine(Device(1, error=error), Device(2), FAKE_ORDER="2")
    assert shown() == [(0, uuid(2))]


def test_only_a_broken_gpu_is_an_error_when_no_other_is_left(machine):
    machine(Device(1, error=DENIED))
    assert shown("auto") == []
    machine(Device(1, error=LOST), CUDA_VISIBLE_DEVICES="")
    assert shown("auto") == []
    machine(Device(1, error=LOST))
    with pytest.raises(MachineError, match="GPU is lost"):
        shown("auto")


def test_a_gpu_with_no_memory_figure_has_the_machines(machine):
    machine(Device(1, "GB10", memory=None))
    (gpu,) = visible_gpus()
    assert (gpu.name, gpu.memory_bytes) == ("GB10", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def test_slices_are_chosen_by_their_uuids(machine):
    machine(sliced(), CUDA_VISIBLE_DEVICES=f"{uuid(8, 'MIG')},{uuid(7, 'MIG')}")
    assert visible_gpus() == [
        Gpu(0, "A100 MIG 2g.10gb", uuid(8, "MIG"), (8, 0), 10 * GIB, "580", (), 3105),
        Gpu(1, "A100 MIG 1g.5gb", uuid(7, "MIG"), (8, 0), 5 * GIB, "580", (), 3105),
    ]


def test_with_no_variable_a_sliced_gpu_gives_the_slice_that_cuda_takes(machine):
    machine(Device(2), sliced(), FAKE_ORDER="7")
    assert shown() == [(0, uuid(7, "MIG"))]
    machine(Device(1, slices={}), FAKE_ORDER="")
    assert shown("auto") == []


def test_a_slice_reports_the_throttling_of_its_gpu(machine):
    machine(sliced(), CUDA_VISIBLE_DEVICES=uuid(7, "MIG"))
    assert gpu_state.disturbances() == ["the GPU was throttled by its power limit"]


@pytest.mark.parametrize(
    ("variables", "device", "expected"),
    [
        ({}, "auto", [(0, uuid(2))]),
        ({}, "cuda:1", [(1, uuid(1))]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "cuda", [(0, uuid(2))]),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, "cuda:1", [(1, uuid(2))]),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "auto", [(0, uuid(1))]),
    ],
)
def test_numbers_are_cudas(machine, variables, device, expected):
    machine(Device(1, "T400"), Device(2), FAKE_ORDER="21", FAKE_ORDER_BY_BUS="12", **variables)
    assert shown(device) == expected


def test_rays_name_for_a_gpu_is_read_as_cuda_reads_it(machine):
    machine(Device(1, "T400"), Device(2), FAKE_ORDER="21")
    assert [(gpu.index, gpu.uuid) for gpu in survey_node("1", True).gpus] == [(1, uuid(1))]
    machine(sliced(), FAKE_ORDER="7")
    assert [(gpu.index, gpu.uuid) for gpu in survey_node(uuid(8, "MIG"), True).gpus] == [(1, uuid(8, "MIG"))]


@pytest.mark.parametrize(
    ("variable", "count"), [(None, 1), ("0", 1), ("00", 1), ("0,1", 1), ("GPU-11", 1), ("1,0", 0), ("0,0", 0)]
)
def test_a_machine_with_one_gpu_starts_no_process_to_find_it(machine, monkeypatch, variable, count):
    machine(Device(1), **({} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}))
    monkeypatch.setattr(subprocess, "run", None)
    assert len(visible_gpus()) == count


@pytest.mark.parametrize(("highest_mhz", "typical_mhz"), [("3105", 1455), ("0", 2617), ("1410", 1410)])
def test_a_delay_follows_the_gpus_clock(monkeypatch, highest_mhz, typical_mhz):
    spins = []
    monkeypatch.setenv("KERNELGAUGE_GPU_MHZ", highest_mhz)
    monkeypatch.setattr(timer, "_spin", spins.append)
    monkeypatch.setattr(timer, "_properties", lambda _: SimpleNamespace(clock_rate=1000 * typical_mhz))
    monkeypatch.setattr(timer, "_cycles_per_us", timer._cycles_per_us.__wrapped__)
    timer.delay(100)
    assert spins == [125 * (int(highest_mhz) or typical_mhz)]


def is_locked(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


@pytest.mark.parametrize("planted", ["link", "dangling link", "folder", "pipe", None])
def test_runs_take_turns_whatever_has_the_lock_files_name(tmp_path, monkeypatch, planted):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path, mine = tmp_path / "kernelgauge-GPU-1.lock", tmp_path / "mine"
    mine.write_text("mine")
    if planted == "folder":
        path.mkdir()
    elif planted == "pipe":
        os.mkfifo(path)
    elif planted:
        path.symlink_to(mine if planted == "link" else tmp_path / "absent")
    with GpuLock("GPU-1").held():
        assert is_locked(tmp_path if planted else path) and not is_locked(mine)
    assert not is_locked(tmp_path if planted else path) and not (tmp_path / "absent").exists()


@pytest.mark.gpu
def test_the_real_driver_names_the_gpus_as_nvml_does():
    done = subprocess.run([sys.executable, "-m", "harness.system.cuda_order"], capture_output=True, text=True)
    assert done.stdout.split() == [gpu.uuid[4:] for gpu in visible_gpus()], done.stderr
    assert visible_gpus()[0].clock_mhz > 1000
