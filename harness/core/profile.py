"""What `profile` finds out about one call. `profile --help` lists its JSON fields."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from harness.core.result import Result
from harness.core.text import printable

NCU_VARIABLE = "KERNELGAUGE_NCU"  # set in a worker that runs under Nsight Compute
MAX_LAUNCHES = 2000
MAX_NAME = 1500  # with MAX_LAUNCHES, this keeps two calls within one message

# A worker sends these, so each is bounded.
_Count = Annotated[int, Meta(ge=0, lt=2**60)]
_Room = Annotated[int, Meta(ge=1, lt=2**60)]
_Duration = Annotated[float, Meta(ge=0, lt=2**60)]
_Moment = Annotated[float, Meta(ge=-(2**60), lt=2**60)]  # the host's clock and the GPU's differ a little


@dataclass(frozen=True)
class Launch:
    """A kernel, a copy or a fill. What is not known is None, as are the times of one that never ran."""

    name: str
    kind: str = "kernel"
    symbol: str | None = None
    own: bool | None = None
    start_us: _Moment | None = None  # from the start of the call on the host
    time_us: _Duration | None = None
    stream: _Count | None = None
    grid: tuple[_Count, _Count, _Count] | None = None
    block: tuple[_Count, _Count, _Count] | None = None
    registers: _Count | None = None
    local_bytes: _Count | None = None
    static_shared_bytes: _Count | None = None
    dynamic_shared_bytes: _Count | None = None
    moved_bytes: _Count | None = None

    def __post_init__(self) -> None:
        for name in ("name", "kind", "symbol"):
            object.__setattr__(self, name, (text := getattr(self, name)) and printable(text, MAX_NAME))

    @property
    def end_us(self) -> float:
        return (self.start_us or 0) + (self.time_us or 0)


Launches = Annotated[list[Launch], Meta(max_length=MAX_LAUNCHES)]


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of spans from a start to an end. What overlaps counts once."""
    length, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        length += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return length


@dataclass(frozen=True)
class Call:
    host_us: _Duration
    launches: Launches

    @property
    def busy_us(self) -> float:
        """How long the GPU was at work."""
        return covered((each.start_us or 0, each.end_us) for each in self.launches)


@dataclass(frozen=True)
class Multiprocessors:
    """How many the GPU has, and what each one holds."""

    count: _Room
    threads: _Room
    registers: _Room
    shared_bytes: _Room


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
