"""Has malloc keep what is freed while calls are timed on the CPU, as torch's allocator does on a GPU.

New pages can cost several times as much as the call that fills them. Whether malloc asks for them depends on
what a process has done before, so the reference and the candidate would not pay alike.
"""

import contextlib
import ctypes
import mmap
from pathlib import Path

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_NEVER = -1
_PIECE_BYTES = 2**13
_SPARE_BYTES = 2**25  # a freed block is just too small for an aligned one of its size, so the heap creeps
# Setting any option stops glibc from raising its thresholds, so these are the ones at which it ends up.
_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    _libc.mallopt(_MMAP_MAX, 0)
    _libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    # Gaps in the heap are used first, and their pages may have been given back or be shared with the parent.
    for piece in [np.empty(_PIECE_BYTES, np.uint8) for _ in range(_SPARE_BYTES // _PIECE_BYTES)]:
        piece[:: mmap.PAGESIZE] = 0


def return_freed_memory() -> None:
    for option, value in _USUAL.items():
        _libc.mallopt(option, value)
    _libc.malloc_trim(0)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def have_pages_ready(size: int) -> None:
    """Other tensors may have taken what a call freed, and the heap must not grow while it is timed."""
    with contextlib.suppress(MemoryError):  # the call may still fit
        np.empty(size + _SPARE_BYTES, np.uint8)[:: mmap.PAGESIZE] = 0
