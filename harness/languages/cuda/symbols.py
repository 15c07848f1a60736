"""Reads the symbols of a shared library or an object file."""

import contextlib
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.system.guarded_reads import pinned
from harness.system.readable import Readable

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_FULL_TABLE, _DYNAMIC_TABLE = 2, 11
_LOCAL = 0


@dataclass
class Symbols:
    """`needed` are those that another file has to define. Local symbols are in neither set."""

    defined: set[str] = field(default_factory=set)
    needed: set[str] = field(default_factory=set)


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


def _parse(data: bytes | mmap.mmap, kinds: Sequence[int] = (_FULL_TABLE, _DYNAMIC_TABLE)) -> Symbols:
    (table,), (count,) = struct.unpack_from("<Q", data, 0x28), struct.unpack_from("<H", data, 0x3C)
    count = count or struct.unpack_from("<Q", data, table + 32)[0]  # where 16 bits are too few
    sections = list(struct.iter_unpack("<4xI16xQQI20x", data[table : table + 64 * count]))
    symbols = Symbols()
    tables = {kind: rest for kind, *rest in sections if kind in kinds}
    for start, size, strings in tables.values():
        for name, info, section in struct.iter_unpack("<IBxH16x", data[start : start + size]):
            if info >> 4 != _LOCAL:
                at = sections[strings][1] + name
                if (end := data.find(b"\0", at)) < 0:
                    raise ValueError("a symbol's name has no end")
                text = data[at:end].decode(errors="replace").partition("@")[0]
                (symbols.defined if section else symbols.needed).add(text)
    return symbols
