"""Flags in host memory, through which the GPU streams of two processes wait for each other."""

import ctypes
import mmap
import os
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum

import torch

from harness.runtime.arena import host_memory
from harness.runtime.cuda_memory import call_driver

_DEVICE_MAP, _AT_LEAST = 2, 0


class Signal(IntEnum):
    """Each flag's offset."""

    READY = 0  # the worker begins to queue a call
    START = 256  # its inputs are valid
    STOP = 512  # its outputs are in the arena
    UNREAD = 768  # stands in for STOP in a rehearsal


class Signals:
    """Makes the flags, or maps those that `fd` stands for. CUDA holds on to them, so keep this for good."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = host_memory(mmap.PAGESIZE) if fd is None else fd
        self._page = mmap.mmap(self.fd, mmap.PAGESIZE)
        if fd is not None:
            os.close(fd)
        self._host = ctypes.addressof(ctypes.c_char.from_buffer(self._page))
        torch.cuda.synchronize()  # makes the context current
        call_driver("cuMemHostRegister_v2", c_void_p(self._host), c_size_t(mmap.PAGESIZE), _DEVICE_MAP)
        call_driver("cuMemHostGetDevicePointer_v2", byref(address := c_uint64()), c_void_p(self._host), 0)
        self._addresses = {signal: c_uint64(address.value + signal) for signal in Signal}
        self.queue_set(0, Signal.STOP)  # not every driver has these two
        self.queue_wait(0, Signal.STOP)
        torch.cuda.synchronize()

    def set(self, signal: Signal, value: int) -> None:
        c_uint32.from_address(self._host + signal).value = value

    def set_all(self, value: int) -> None:
        for signal in Signal:
            self.set(signal, value)

    def queue_set(self, stream: int, signal: Signal) -> None:
        call_driver("cuStreamWriteValue32_v2", c_void_p(stream), self._addresses[signal], 1, 0)

    def queue_wait(self, stream: int, signal: Signal) -> None:
        call_driver("cuStreamWaitValue32_v2", c_void_p(stream), self._addresses[signal], 1, _AT_LEAST)
