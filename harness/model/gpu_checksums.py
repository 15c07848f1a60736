"""Checks all of a module's weights in one launch, at the speed of memory."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

_PART_BYTES = 2**15
_WIDE_BYTES = 16


# Not `triton.jit` or `tl.sum`: under TRITON_INTERPRET, those would read the GPU's addresses on the host.
@triton.JITFunction
def _add(one, other):  # type: ignore[no-untyped-def]
    return one + other


@triton.JITFunction  # type: ignore[untyped-decorator]
def _sum_parts(parts, changed, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A row of `parts` has an address, a count of 8-byte words, their first sum and their latest."""
    row = parts + 4 * tl.program_id(0)
    start, places = tl.load(row).to(tl.pointer_type(tl.uint64)), tl.arange(0, WORDS)
    count = tl.multiple_of(tl.load(row + 1), 2)
    words = tl.load(tl.multiple_of(start, 16) + places, places < count, 0)
    # Each word is mixed with its place, so that neither a new order nor opposite changes cancel.
    words += places.to(tl.uint64) * 0x2545F4914F6CDD1D
    for _ in tl.static_range(2):
        words = (words ^ (words >> 32)) * 0x5851F42D4C957F2D
    total = tl.reduce(words ^ (words >> 32), 0, _add).to(tl.int64)
    tl.store(row + 3, total)
    if total != tl.load(row + 2):
        tl.store(changed, 1)


def _parts_of(spans: list[tuple[int, int]]) -> torch.Tensor:
    """The kernel's table. A span grows to whole wide loads, which never reach into another page."""
    tables = []
    for address, size in spans:
        end = address + size + -(address + size) % _WIDE_BYTES
        starts = torch.arange(address - address % _WIDE_BYTES, end, _PART_BYTES, device="cpu")
        words = (end - starts).clamp(max=_PART_BYTES) // 8
        tables.append(torch.stack([starts, words, 0 * words, 0 * words], dim=1))
    return torch.cat(tables)


class GpuChecksums:
    def __init__(self, spans: list[tuple[int, int]], device: torch.device) -> None:
        self._parts = _parts_of(spans).to(device)
        self._flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self._changed = ctypes.c_int32.from_address(self._flag.data_ptr())
        self._arguments = self._parts, self._flag, _PART_BYTES // 8
        grid = len(self._parts), 1, 1
        with torch.cuda.device(device):
            # Later launches go to the compiled kernel, which spares the host Triton's search for it.
            self._launch = _sum_parts[grid](*self._arguments, num_warps=8)[grid]
            self._parts[:, 2] = self._parts[:, 3]
            torch.cuda.synchronize()
        self._changed.value = 0

    def guarded(self, call: Callable[[], Any]) -> tuple[bool, Any]:
        if self._changed.value:
            return False, None
        with torch.cuda.device(self._parts.device.index):
            self._launch(*self._arguments)
            (summed := torch.Event("cuda")).record()
        try:
            output = call()  # before the wait, so that the GPU has work while the host goes on
        finally:
            summed.synchronize()
        return not self._changed.value, output
