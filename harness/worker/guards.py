"""Poisons the tensors that a candidate allocates, and puts bands around them that show a stray write."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from harness.runtime import torch_private
from harness.runtime.torch_private import OpOverload
from harness.worker.watching import CONSTANT, EMPTY, FULL, Watcher, is_plain, operator_name

BAND_BYTES = 4096
BAND = 0xA5
POISON = 0xFF  # NaN in every common float type, and -1 as an integer
ALIGNMENT = 512  # what torch's CUDA allocator gives

_GUARDED = EMPTY | CONSTANT | FULL | {"clone"}
_INTACT = bytes([BAND]) * BAND_BYTES
# A freed block is kept until its bands are read: a large one at the next operator, small ones in batches.
_LARGE_BYTES = 32 * 2**20
_BATCH_BYTES = 128 * 2**20


class PoisonedMemory(Watcher):
    """Inside, what `torch.empty` and its kin return is full of POISON."""

    def run_aten(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if operator_name(func) in EMPTY:
            with torch_private.without_torch_function():
                if is_fresh(result, kwargs):
                    _poison(bytes_of(result))
        return result


@dataclass(frozen=True)
class _Block:
    description: str
    before: torch.Tensor
    after: torch.Tensor
    size: int
    storage: StorageWeakRef

    def violation(self) -> str | None:
        for side, band in (("after", self.after), ("before", self.before)):
            host = band.cpu()
            if ctypes.string_at(host.data_ptr(), BAND_BYTES) != _INTACT:
                return f"memory just {side} {self.description} was written"
        return None


class GuardedMemory(Watcher):
    """Inside, a new tensor lies between two bands, and an `empty` one is full of POISON.

    On a GPU this launches kernels and waits for them, so a guarded call is no call to time or to trace.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_Block] = []
        self._large: list[_Block] = []
        self._batch_bytes = 0
        self._on_gpu = False
        self._violation: str | None = None

    def violation(self) -> str | None:
        """The first stray write, in words. Waits for the whole GPU, so copy the outputs first."""
        with torch_private.without_torch_function():
            self._inspect(self._blocks)
        self._blocks, self._large = [], []
        return self._violation

    def run_aten(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._batch_bytes > _BATCH_BYTES or any(block.storage.expired() for block in self._large):
            self._release_freed()
        result = func(*args, **kwargs)
        if (name := operator_name(func)) not in _GUARDED:
            return result
        with torch_private.without_torch_function():  # under fake_cuda, `device` and `is_cuda` lie
            if is_fresh(result, kwargs):
                self._move(result, keep_values=name not in EMPTY)
                if name in EMPTY:
                    _poison(bytes_of(result))
        return result

    def _move(self, tensor: torch.Tensor, keep_values: bool) -> None:
        """Gives `tensor` a storage between bands. Leaves it as it is where that cannot be done."""
        if (flag := _resizable_offset()) is None:
            return
        size = tensor.untyped_storage().nbytes()
        try:
            whole = torch.empty(size + 2 * BAND_BYTES + ALIGNMENT, dtype=torch.uint8, device=tensor.device)
        except torch.OutOfMemoryError:
            return
        start = BAND_BYTES + -whole.data_ptr() % ALIGNMENT
        end = start + size
        before, after = whole[start - BAND_BYTES : start], whole[end : end + BAND_BYTES]
        before.fill_(BAND)
        after.fill_(BAND)
        if keep_values:
            whole[start:end].copy_(bytes_of(tensor))
        storage = whole.untyped_storage()[start:end]
        ctypes.c_bool.from_address(torch_private.storage_address(storage) + flag).value = True
        tensor.set_(storage, 0, tensor.shape, tensor.stride())
        description = f"a {list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} tensor"
        self._blocks.append(_Block(description, before, after, size, StorageWeakRef(storage)))
        self._on_gpu |= tensor.is_cuda
        if size >= _LARGE_BYTES:
            self._large.append(self._blocks[-1])
        else:
            self._batch_bytes += whole.numel()

    def _release_freed(self) -> None:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return
        freed: list[_Block] = []
        kept: list[_Block] = []
        for block in self._blocks:
            (freed if block.storage.expired() else kept).append(block)
        with torch_private.without_torch_function():
            self._inspect(freed)
        self._blocks, self._large = kept, [block for block in kept if block.size >= _LARGE_BYTES]
        self._batch_bytes = 0

    def _inspect(self, blocks: list[_Block]) -> None:
        if self._on_gpu and blocks:
            # Any stream may still be using a block, and `record_stream` does nothing for a slice.
            torch.cuda.synchronize()
        for block in blocks:
            self._violation = self._violation or block.violation()


def is_fresh(result: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a factory's result is new memory that may be moved and written."""
    if "out" in kwargs or kwargs.get("pin_memory") or not is_plain(result) or not result.numel():
        return False
    # A graph would replay the fills, and torch.compile's graphs account for every block in their pool.
    return not result.is_cuda or not (
        torch.cuda.is_current_stream_capturing() or torch_private.inductor_may_use_graphs()
    )


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _poison(memory: torch.Tensor) -> None:
    memory.fill_(POISON)
    if memory.is_cuda:
        # `empty` queues no work, so the candidate may write from another stream without waiting.
        torch.cuda.current_stream(memory.device).synchronize()


@functools.cache
def _resizable_offset() -> int | None:
    """Where a StorageImpl keeps `resizable_`, or None if this torch is laid out otherwise.

    A slice has its parent's allocator but may not grow, which would break `resize_` and `out=`, even in a
    later call. torch binds no setter. The flag is the second byte after the size, proven here on a sample.
    """
    size = 0x1235
    whole = torch.UntypedStorage(size, device="cpu")
    part = whole[0:size]
    for offset in range(0, 64, 8):
        if ctypes.c_int64.from_address(torch_private.storage_address(part) + offset).value == size:
            set_flag, flag = (
                ctypes.c_uint8.from_address(torch_private.storage_address(each) + offset + 9)
                for each in (whole, part)
            )
            if (set_flag.value, flag.value) == (1, 0):
                flag.value = 1
                proven = part.resizable()
                flag.value = 0
                return offset + 9 if proven else None
    return None
