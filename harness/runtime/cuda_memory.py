"""GPU memory that two processes share through a file descriptor.

torch's own CUDA IPC exports a whole allocator segment, with whatever else lies in it. This is one
dedicated allocation, and a descriptor crosses namespaces.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

_PINNED = _ON_DEVICE = _POSIX_FD = 1
_READ_WRITE = 3
_NON_BLOCKING, _CAPTURE_RELAXED = 1, 2


class DriverError(RuntimeError):
    pass


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("windows_only", c_void_p),
        ("flags", c_uint64),
    )


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        kind = torch.OutOfMemoryError if code == 2 else DriverError
        raise kind(f"{name} failed with CUDA error {code}")


def reserved_bytes() -> int:
    """As torch.cuda.memory_reserved, which takes a quarter of a millisecond."""
    return int(torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"])


def failed_allocations() -> int:
    """Of torch's in this process, whether or not the error was caught."""
    return int(torch.cuda.memory_stats_as_nested_dict().get("num_ooms", 0))


def copy_on_stream(place: int, source: int, size: int, stream: int) -> None:
    """As `copy_` of contiguous tensors, in a fraction of the host's time."""
    call_driver("cuMemcpyDtoDAsync_v2", c_uint64(place), c_uint64(source), c_size_t(size), c_void_p(stream))


def reset_persisting_l2() -> None:
    """Lines that a kernel pinned in L2 would outlast a flush."""
    _driver().cuCtxResetPersistingL2Cache()


@contextlib.contextmanager
def launches_dropped() -> Iterator[None]:
    """Inside, kernels are loaded and go into a graph that is thrown away. Nothing may wait for one."""
    stream, graph = _capture_stream(), c_void_p()
    call_driver("cuStreamBeginCapture_v2", stream, _CAPTURE_RELAXED)
    try:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            yield
    finally:
        call_driver("cuStreamEndCapture", stream, byref(graph))
        call_driver("cuGraphDestroy", graph)


@cache
def _capture_stream() -> c_void_p:
    """Never destroyed, since a library's handle keeps the stream that it last used."""
    call_driver("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
    return stream


class SharedGpuMemory:
    """Makes an allocation of at least `size` bytes, or maps the one that `fd` stands for."""

    def __init__(self, size: int, fd: int | None = None) -> None:
        torch.cuda.synchronize()  # makes the context current
        properties, handle, step = _Properties(_PINNED, _POSIX_FD, _ON_DEVICE, 0), c_uint64(), c_size_t()
        call_driver("cuMemGetAllocationGranularity", byref(step), byref(properties), 0)
        self._size = c_size_t(-(-size // step.value) * step.value)
        self._address, zero = c_uint64(), c_uint64(0)
        if fd is None:
            call_driver("cuMemCreate", byref(handle), self._size, byref(properties), zero)
        else:
            call_driver("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _POSIX_FD)
        try:
            if fd is None:
                exported = c_int()
                call_driver("cuMemExportToShareableHandle", byref(exported), handle, _POSIX_FD, zero)
                fd = exported.value
            call_driver("cuMemAddressReserve", byref(self._address), self._size, zero, zero, zero)
            call_driver("cuMemMap", self._address, self._size, zero, handle, zero)
            call_driver(
                "cuMemSetAccess",
                self._address,
                self._size,
                (c_int * 3)(_ON_DEVICE, 0, _READ_WRITE),
                c_size_t(1),
            )
        finally:
            call_driver("cuMemRelease", handle)
        self.fd = fd
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address.value, False),
            "version": 2,
        }

    def unmap(self) -> None:
        torch.cuda.synchronize()
        call_driver("cuMemUnmap", self._address, self._size)
        call_driver("cuMemAddressFree", self._address, self._size)
