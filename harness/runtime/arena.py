"""The memory through which inputs go to a worker and outputs come back. It never holds expected outputs."""

import fcntl
import mmap
import os

import torch

from harness.protocol.worker import Attach, Slot
from harness.runtime import torch_private
from harness.runtime.cuda_memory import DriverError, SharedGpuMemory


class Arena:
    """`data` is on the device. Where GPU memory cannot be shared, `push` and `pull` go through the host."""

    def __init__(self, size: int, device: str, fd: int | None = None, on_gpu: bool = True) -> None:
        self.size = size
        self._gpu: SharedGpuMemory | None = None
        if device == "cuda" and on_gpu:
            try:
                self._gpu = SharedGpuMemory(size, fd)
            except DriverError:
                if fd is not None:
                    raise
        if self._gpu:
            self.fd = self._gpu.fd
            self.data = self._shared = torch.as_tensor(self._gpu, device="cuda")
        else:
            self.fd = host_memory(size) if fd is None else fd
            self._shared = torch.frombuffer(mmap.mmap(self.fd, size), dtype=torch.uint8)
            self.data = self._shared.to(device)

    @property
    def is_on_gpu(self) -> bool:
        return self._gpu is not None

    def describe(self) -> Attach:
        return Attach(self.size, self.is_on_gpu)

    def view(self, slot: Slot) -> torch.Tensor:
        """A tensor with a storage of its own, so that it looks as if freshly allocated."""
        storage = self.data.untyped_storage()[slot["offset"] : slot["offset"] + slot["bytes"]]
        tensor = torch.empty(0, dtype=getattr(torch, slot["dtype"]), device=self.data.device)
        return tensor.set_(storage, slot["storage_offset"], slot["shape"], slot["strides"])

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and 0 <= tensor.data_ptr() - self.data.data_ptr() < self.size

    def push(self) -> None:
        """Makes this side's writes visible to the other."""
        if self.data is not self._shared:
            self._shared.copy_(self.data)
        if self.data.is_cuda:
            torch_private.synchronize()

    def pull(self) -> None:
        if self.data is not self._shared:
            self.data.copy_(self._shared)

    def close(self) -> None:
        os.close(self.fd)
        if self._gpu:
            self._gpu.unmap()


def host_memory(size: int) -> int:
    fd = os.memfd_create("arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # a worker that shrank it would kill the judge
    return fd
