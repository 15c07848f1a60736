"""Finds out, by trying, which parts of confinement this machine offers."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from harness.core.wire import Channel, ChannelClosed
from harness.system import landlock
from harness.system.confinement import LANDLOCK, PARTS
from harness.system.processes import ForkServer

_PATIENCE_S = 60


@dataclass(frozen=True)
class Confinement:
    """The parts that are applied, and what a child under them was seen to be kept from."""

    parts: tuple[str, ...] = ()
    writes: bool = False
    network: bool = False
    tcp: bool = False
    signals: bool = False


def subsets(parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """All of `parts` first, none last."""
    for size in range(len(parts), -1, -1):
        yield from combinations(parts, size)


def strongest(server: ForkServer, scratch: Path) -> Confinement:
    offered = tuple(part for part in PARTS if part != LANDLOCK or landlock.abi() >= landlock.OLDEST_ABI)
    return next(filter(None, (observe(server, scratch, parts) for parts in subsets(offered))))


def observe(server: ForkServer, scratch: Path, parts: tuple[str, ...]) -> Confinement | None:
    """None if a child cannot live under `parts`."""
    if not parts:
        return Confinement()
    network = None
    with contextlib.suppress(OSError):
        network = os.readlink("/proc/self/ns/net")
    child, end = server.call("harness.system.confinement:probe", {}, confine=parts)
    with child, contextlib.closing(Channel(end)) as channel, tempfile.NamedTemporaryFile(dir=scratch) as file:
        try:
            channel.send({"outside": file.name, "network": network})
            return Confinement(parts, **channel.receive(_PATIENCE_S))
        except (ChannelClosed, OSError):
            return None
