"""What an extension keeps from call to call, and whether all of that can be read."""

import ctypes
import mmap
import os
import re
import struct

from harness.languages.cuda.symbols import read_variables

_LOADED, _WRITABLE = 1, 2  # an ELF segment's type and flag
_MS_ASYNC = 1
_ROUND_SIZE = 2**16
# The variables that compilers and headers put into every extension, by their mangled names.
_NOT_ITS_OWN = re.compile(
    r"__|completed\.|InitializeInjectionNvtx|_ZT|_Z(GV)?Z?(N[KR]?)?L?"
    r"(St|2kg|2at|3c10|5torch|4cuda|3cub|6thrust|5nvtx3|8pybind11|\d+(__|PyInit_|TORCH_LIBRARY))"
)
_libc = ctypes.CDLL(None)


def static_bytes(library: str) -> list[bytes]:
    base = _address_of(library)
    table, count = struct.unpack("<32xQ16xH", ctypes.string_at(base, 58))
    segments = struct.iter_unpack("<II8xQ16xQ8x", ctypes.string_at(base + table, 56 * count))
    return [
        ctypes.string_at(base + start, size)
        for kind, flags, start, size in segments
        if kind == _LOADED and flags & _WRITABLE
    ]


def has_unseen_state(library: str) -> bool:
    """Whether it has a variable on the GPU or for each thread, or one that points to allocated memory."""
    if (variables := read_variables(library)) is None:
        return True
    base = _address_of(library)
    for each in variables:
        if _NOT_ITS_OWN.match(each.name):
            continue
        if each.is_thread_local or each.may_be_on_gpu:
            return True
        if any(map(_is_allocated, _words(base + each.offset, each.size))):
            return True
    return False


def _address_of(library: str) -> int:
    """A handle of glibc's begins with it."""
    return ctypes.c_size_t.from_address(ctypes.CDLL(library, os.RTLD_NOLOAD)._handle).value


def _words(address: int, size: int) -> set[int]:
    return {word for (word,) in struct.iter_unpack("Q", ctypes.string_at(address, size - size % 8))}


def _is_allocated(address: int) -> bool:
    """Mapped, and no part of a library, as a function or a string literal is."""
    if address < 2**32 and not address % _ROUND_SIZE:  # a heap can lie this low, but this is a size
        return False
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    is_mapped = _libc.msync(page, ctypes.c_size_t(1), _MS_ASYNC) == 0
    return is_mapped and not _libc.dladdr(ctypes.c_void_p(address), (ctypes.c_void_p * 4)())
