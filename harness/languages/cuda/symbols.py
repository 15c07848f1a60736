"""Reads the symbols of a shared library or an object file."""

import contextlib
import mmap
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness.system.guarded_reads import pinned
from harness.system.readable import Readable

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_FULL_TABLE, _DYNAMIC_TABLE = 2, 11
_LOCAL = 0
_OBJECT, _THREAD_LOCAL = 1, 6  # of a symbol
_WRITABLE, _ZEROED = 1, 8  # a section's flag, and its type
_IN_A_FUNCTION = ("_ZZ", "_ZGV")  # how the mangled names of a function's statics start


@dataclass
class Symbols:
    """`needed` are those that another file has to define. Local symbols are in neither set."""

    defined: set[str] = field(default_factory=set)
    needed: set[str] = field(default_factory=set)


class Variable(NamedTuple):
    name: str
    offset: int
    size: int
    is_thread_local: bool
    may_be_on_gpu: bool


class _Section(NamedTuple):
    kind: int
    flags: int
    start: int
    size: int
    link: int


def read_symbols(path: str | Path, readable: Readable) -> Symbols:
    """Flags can make a compiler write anything, so a file that is absent or not ELF has no symbols."""
    with (
        contextlib.suppress(OSError, ValueError, IndexError, struct.error),
        pinned(path, readable) as name,
        open(name, "rb") as file,
    ):
        if (start := file.read(len(_ELF_64_LITTLE_ENDIAN))) == _ELF_64_LITTLE_ENDIAN:
            return _parse(start + file.read())
    return Symbols()


def read_exports(path: Path) -> set[str]:
    """What an installed library defines for others. It is mapped, since torch's are hundreds of megabytes."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _parse(data, [_DYNAMIC_TABLE]).defined


def read_variables(library: str) -> list[Variable] | None:
    """Those that can be written, or None if it has been stripped of their names.

    A `__device__` variable shows only as a zeroed twin on the host, which the library registers with CUDA.
    Beside a `__managed__` one, any variable may be that one's twin.
    """
    sections = _sections(data := Path(library).read_bytes())
    if not (table := next((each for each in sections if each.kind == _FULL_TABLE), None)):
        return None
    needed = _parse(data, [_DYNAMIC_TABLE]).needed
    variables = []
    for name, info, index, offset, size in _entries(data, table):
        kind = info & 0xF
        if kind in (_OBJECT, _THREAD_LOCAL) and index < len(sections) and sections[index].flags & _WRITABLE:
            text = _name(data, sections[table.link], name)
            fits = sections[index].kind == _ZEROED and not text.startswith(_IN_A_FUNCTION)
            is_twin = (fits and "__cudaRegisterVar" in needed) or "__cudaRegisterManagedVar" in needed
            variables.append(Variable(text, offset, size, kind == _THREAD_LOCAL, is_twin))
    return variables


def _parse(data: bytes | mmap.mmap, kinds: Sequence[int] = (_FULL_TABLE, _DYNAMIC_TABLE)) -> Symbols:
    sections, symbols = _sections(data), Symbols()
    for table in {each.kind: each for each in sections if each.kind in kinds}.values():
        for name, info, index, _, _ in _entries(data, table):
            if info >> 4 != _LOCAL:
                (symbols.defined if index else symbols.needed).add(_name(data, sections[table.link], name))
    return symbols


def _sections(data: bytes | mmap.mmap) -> list[_Section]:
    (table,), (count,) = struct.unpack_from("<Q", data, 0x28), struct.unpack_from("<H", data, 0x3C)
    count = count or struct.unpack_from("<Q", data, table + 32)[0]  # where 16 bits are too few
    return list(map(_Section._make, struct.iter_unpack("<4xIQ8xQQI20x", data[table : table + 64 * count])))


def _entries(data: bytes | mmap.mmap, table: _Section) -> Iterator[tuple[int, int, int, int, int]]:
    return struct.iter_unpack("<IBxHQQ", data[table.start : table.start + table.size])


def _name(data: bytes | mmap.mmap, strings: _Section, offset: int) -> str:
    at = strings.start + offset
    if (end := data.find(b"\0", at)) < 0:
        raise ValueError("a symbol's name has no end")
    return data[at:end].decode(errors="replace").partition("@")[0]
