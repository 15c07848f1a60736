"""What the GPU ran and for how long, from CUPTI's activity API. torch.profiler takes seconds to start."""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from harness.protocol.worker import SKIPPED_KERNEL
from harness.runtime import torch_private
from harness.runtime.cuda_memory import call_driver
from harness.runtime.torch_private import hide_from_dynamo

# From cupti_activity.h. The offsets hold for Kernel8 to Kernel10, Memcpy5, Memcpy6 and Memset4.
_MEMCPY, _MEMSET, _CONCURRENT_KERNEL = _KINDS = (1, 2, 10)
_START, _END, _NAME = 16, 24, 104
_STREAM = {_MEMCPY: 40, _MEMSET: 40, _CONCURRENT_KERNEL: 48}
_COPY_KIND, _REGISTERS, _BYTES, _GRID = (
    4,
    6,
    8,
    52,
)  # the block and both kinds of shared memory follow the grid
_DIRECTIONS = {1: " to the GPU", 2: " to the host", 8: " on the GPU"}
# From cupti_callbacks.h and cupti_driver_cbid.h. The runtime's launches pass through these too.
_DRIVER_API, _ENTER, _ARGUMENTS, _SYMBOL = 1, 0, 16, 32
_LAUNCHES = (307, 442, 477, 478, 652, 653)  # cuLaunchKernel, its cooperative and Ex forms, and their _ptsz
_WITH_CONFIG = (652, 653)
# From generated_cuda_meta.h and cuda.h: a grid, a block and the bytes of shared memory, and a CUlaunchConfig.
_ONE_THREAD = struct.pack("7I", 1, 1, 1, 1, 1, 1, 0)
_CONFIG_STREAM, _CONFIG_BYTES = 32, 56
_EMPTY_PTX = f".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry {SKIPPED_KERNEL}() {{ ret; }}"
_FLUSH_FORCED = 1
_KNOWN_LIBRARIES = ("libcupti.so.12", "libcupti.so.13")
_BUFFER_BYTES = 8 * 2**20

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_Request = ctypes.CFUNCTYPE(None, ctypes.POINTER(_POINTER), ctypes.POINTER(_SIZE), ctypes.POINTER(_SIZE))
_Complete = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_uint32, _POINTER, _SIZE, _SIZE)
_Callback = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_uint32, ctypes.c_uint32, _POINTER)
AtLaunch = Callable[[str], bool | None]


class Unavailable(Exception):
    """Says why nothing can be recorded."""


class Shape(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    static_shared_bytes: int
    dynamic_shared_bytes: int
    registers: int


class Activity(NamedTuple):
    kernel: str | None  # the mangled name; None for a copy or a fill
    nanoseconds: int
    start: int
    stream: int
    shape: Shape | None = None
    transfer: str = ""  # what it is, if it is no kernel
    moved_bytes: int = 0


class Recorder:
    """CUPTI keeps the callbacks for good, so a process has one of these: see `recorder`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._buffers: dict[int, ctypes.Array[ctypes.c_uint64]] = {}
        self._activities: list[Activity] = []
        self._callbacks = _Request(self._lend), _Complete(self._take_back)
        self._at_launch = _Callback(self._launching)
        self._note: AtLaunch = lambda _: None
        self._empty_kernel = _POINTER()
        self._configs: dict[bytes, ctypes.Array[ctypes.c_char]] = {}  # by stream

    def start(self) -> None:
        torch.cuda.synchronize()
        try:
            self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
            for kind in _KINDS:
                self._call("cuptiActivityEnable", kind)
            # A known kernel tells a call that launches nothing from a CUPTI that records nothing.
            torch_private.spin(1)
            if not any("spin_kernel" in (activity.kernel or "") for activity in self.collect()):
                raise Unavailable("CUPTI records no kernels on this machine")
        except BaseException:
            self.stop()
            raise

    def collect(self) -> list[Activity]:
        """Waits for the GPU, and returns what it ran since the last call."""
        torch.cuda.synchronize()
        self._call("cuptiActivityFlushAll", _FLUSH_FORCED)
        activities, self._activities = self._activities, []
        dropped = _SIZE()
        self._library.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(dropped))
        if dropped.value:
            raise Unavailable(f"CUPTI dropped {dropped.value} records")
        return activities

    def now(self) -> int:
        """The host's time, on the clock of the activities."""
        nanoseconds = ctypes.c_uint64()
        self._call("cuptiGetTimestamp", ctypes.byref(nanoseconds))
        return nanoseconds.value

    def stop(self) -> None:
        for kind in _KINDS:
            self._library.cuptiActivityDisable(kind)
        self._library.cuptiActivityFlushAll(_FLUSH_FORCED)
        self._activities = []

    def load_empty_kernel(self) -> None:
        call_driver("cuModuleLoadData", ctypes.byref(module := _POINTER()), _EMPTY_PTX.encode())
        call_driver("cuModuleGetFunction", ctypes.byref(self._empty_kernel), module, SKIPPED_KERNEL.encode())

    @contextlib.contextmanager
    def calling_at_launches(self, note: AtLaunch) -> Iterator[None]:
        """`note` gets each kernel's mangled name, on the stack of the code that launches it.

        Where it returns True, the empty kernel runs instead.
        """
        subscriber, self._note = _POINTER(), note
        self._call("cuptiSubscribe", ctypes.byref(subscriber), self._at_launch, None)
        try:
            for function in _LAUNCHES:
                self._call("cuptiEnableCallback", 1, subscriber, _DRIVER_API, function)
            yield
        finally:
            self._library.cuptiUnsubscribe(subscriber)

    def _launching(self, _: int | None, domain: int, function: int, data: int) -> None:
        if domain == _DRIVER_API and ctypes.c_uint32.from_address(data).value == _ENTER:
            symbol = (ctypes.c_char_p.from_address(data + _SYMBOL).value or b"").decode(errors="replace")
            if self._note(symbol):
                self._skip(function, ctypes.c_size_t.from_address(data + _ARGUMENTS).value)

    def _skip(self, function: int, arguments: int) -> None:
        """NVIDIA does not promise that a launch takes these changes, so what has run must be looked at."""
        first, second = (ctypes.c_size_t.from_address(arguments + offset) for offset in (0, 8))
        if function in _WITH_CONFIG:
            stream = ctypes.string_at(first.value + _CONFIG_STREAM, 8)
            config = ctypes.create_string_buffer(
                _ONE_THREAD.ljust(_CONFIG_STREAM, b"\0") + stream, _CONFIG_BYTES
            )
            first.value = ctypes.addressof(self._configs.setdefault(stream, config))
            second.value = self._empty_kernel.value or 0
        else:
            first.value = self._empty_kernel.value or 0
            ctypes.memmove(arguments + 8, _ONE_THREAD, len(_ONE_THREAD))

    def _call(self, function: str, *args: object) -> None:
        if status := getattr(self._library, function)(*args):
            text = ctypes.c_char_p()
            self._library.cuptiGetResultString(status, ctypes.byref(text))
            raise Unavailable(f"{function} gave {text.value.decode() if text.value else status}")

    def _lend(
        self,
        address: "ctypes._Pointer[ctypes.c_void_p]",
        size: "ctypes._Pointer[ctypes.c_size_t]",
        most_records: "ctypes._Pointer[ctypes.c_size_t]",
    ) -> None:
        buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()  # records are aligned to 8 bytes
        self._buffers[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0

    def _take_back(self, context: int | None, stream: int, address: int, size: int, valid: int) -> None:
        record = _POINTER()
        advance = self._library.cuptiActivityGetNextRecord
        while valid and not advance(_POINTER(address), _SIZE(valid), ctypes.byref(record)) and record.value:
            if activity := read_record(record.value):
                self._activities.append(activity)
        self._buffers.pop(address, None)


hide_from_dynamo(Recorder._launching)


def read_record(address: int) -> Activity | None:
    kind = ctypes.c_uint32.from_address(address).value
    if kind not in _KINDS:
        return None
    start, end = (ctypes.c_uint64.from_address(address + offset).value for offset in (_START, _END))
    nanoseconds = max(end - start, 0) if start else 0  # CUPTI leaves 0 for a time that it does not know
    stream = ctypes.c_uint32.from_address(address + _STREAM[kind]).value
    if kind != _CONCURRENT_KERNEL:
        direction = _DIRECTIONS.get(ctypes.c_uint8.from_address(address + _COPY_KIND).value, "")
        transfer = "memset" if kind == _MEMSET else f"memcpy{direction}"
        moved = ctypes.c_uint64.from_address(address + _BYTES).value
        return Activity(None, nanoseconds, start, stream, None, transfer, moved)
    sizes = struct.unpack("8i", ctypes.string_at(address + _GRID, 32))
    registers = ctypes.c_uint16.from_address(address + _REGISTERS).value
    shape = Shape(sizes[:3], sizes[3:6], sizes[6], sizes[7], registers)
    name = ctypes.c_char_p.from_address(address + _NAME).value or b""
    return Activity(name.decode(errors="replace"), nanoseconds, start, stream, shape)


@functools.cache
def recorder() -> Recorder:
    """Uses the copy that torch loaded, which matches its CUDA."""
    name = f"libcupti.so.{(torch.version.cuda or '').partition('.')[0]}"
    if name not in _KNOWN_LIBRARIES:
        raise Unavailable(f"the records of {name} are not known; CUDA 12 and 13 are")
    try:
        return Recorder(ctypes.CDLL(name, mode=os.RTLD_NOLOAD))
    except OSError:
        raise Unavailable(f"this build of torch does not load {name}") from None
