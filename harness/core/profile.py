"""What `profile` finds out about one call. docs/profile.md describes each field."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from harness.core.result import Result
from harness.core.text import printable

NCU_VARIABLE = "KERNELGAUGE_NCU"  # set in a worker that runs under Nsight Compute
MAX_LAUNCHES = 2000
MAX_NAME = 1500  # with MAX_LAUNCHES, this keeps two calls within one message
_LARGEST_NUMBER = 2**60


@dataclass(frozen=True)
class Launch:
    """A kernel, a copy or a fill. What is not known is None, as are the times of one that never ran."""

    name: str
    kind: str = "kernel"
    symbol: str | None = None
    own: bool | None = None
    start_us: float | None = None  # from the start of the call on the host
    time_us: float | None = None
    stream: int | None = None
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    registers: int | None = None
    local_bytes: int | None = None
    static_shared_bytes: int | None = None
    dynamic_shared_bytes: int | None = None
    moved_bytes: int | None = None

    @property
    def end_us(self) -> float:
        return (self.start_us or 0) + (self.time_us or 0)


@dataclass(frozen=True)
class Call:
    host_us: float
    launches: list[Launch]

    @property
    def busy_us(self) -> float:
        """How long the GPU was at work. What overlaps counts once."""
        busy, reached = 0.0, -float("inf")
        for launch in sorted(self.launches, key=lambda each: each.start_us or 0):
            busy += max(launch.end_us - max(launch.start_us or 0, reached), 0)
            reached = max(reached, launch.end_us)
        return busy


@dataclass(frozen=True)
class Multiprocessors:
    """How many the GPU has, and what each one holds."""

    count: int
    threads: int
    registers: int
    shared_bytes: int


@dataclass(frozen=True)
class Recording:
    """`timed` is made as the timer makes its calls. `plain` starts on an idle GPU, with no flush."""

    timed: Call
    plain: Call
    multiprocessors: Multiprocessors


@dataclass(frozen=True)
class Counters:
    """Nsight Compute's figures for one launch."""

    name: str
    symbol: str
    time_us: float | None
    memory_percent: float | None
    compute_percent: float | None
    dram_percent: float | None
    dram_bytes: float | None
    l1_hit_percent: float | None
    l2_hit_percent: float | None
    occupancy_percent: float | None
    occupancy_limit_percent: float | None
    main_stall: str | None


@dataclass
class Profile:
    """One case. `compiled` stands in for the launches where there is no `recording`."""

    result: Result
    recording: Recording | None = None
    compiled: list[Launch] = field(default_factory=list)
    counters: list[Counters] = field(default_factory=list)
    ncu_report: Path | None = None
    trace: Path | None = None
    notes: list[str] = field(default_factory=list)


def read_recording(values: Any) -> Recording:
    """From a worker's reply. This and `read_launches` raise ValueError for what no worker should send."""
    calls = [_field(values, name, dict) for name in ("timed", "plain")]
    timed, plain = (Call(_field(call, "host_us", float), read_launches(call)) for call in calls)
    given = _field(values, "multiprocessors", dict)
    limits = [_field(given, each.name, int) for each in fields(Multiprocessors)]
    if min(limits) < 1:
        raise ValueError("a GPU with no room")
    return Recording(timed, plain, Multiprocessors(*limits))


def read_launches(values: Any) -> list[Launch]:
    return [_read_launch(each) for each in _field(values, "launches", list)[:MAX_LAUNCHES]]


def _read_launch(values: Any) -> Launch:
    read = {name: _field(values, name, str) for name in ("name", "kind")}
    for name in (each.name for each in fields(Launch)[2:] if values.get(each.name) is not None):
        if name in ("grid", "block"):
            sides = dict(zip("xyz", _field(values, name, list), strict=True))
            read[name] = tuple(_field(sides, axis, int) for axis in sides)
        else:
            kind = float if name.endswith("_us") else {"symbol": str, "own": bool}.get(name, int)
            read[name] = _field(values, name, kind)
    return Launch(**read)


def _field(values: Any, name: str, kind: type) -> Any:
    value = values.get(name) if isinstance(values, Mapping) else None
    if isinstance(value, str) and kind is str:
        return printable(value, MAX_NAME)
    lowest = -_LARGEST_NUMBER if name == "start_us" else 0  # the host's clock and the GPU's differ a little
    if not isinstance(value, kind) or (
        isinstance(value, int | float) and not lowest <= value < _LARGEST_NUMBER
    ):
        raise ValueError(f"a profile without a valid '{name}'")
    return value
