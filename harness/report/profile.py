"""A profile as text, and as a record for JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from rich.console import Console
from rich.text import Text

from harness.core.profile import Counters, Launch, Profile
from harness.report.cells import count, duration, figure, one_line, say, show_table
from harness.report.diagnosis import diagnose
from harness.report.table import plain_line

_MAX_ROWS = 40
_MAX_NAME = 72
_KERNELS = (
    "from",
    "kind",
    "name",
    "launches",
    "time",
    "share",
    "grid",
    "block",
    "registers",
    "spills",
    "shared",
)
_COUNTERS = ("from", "kind", "name", "time", "memory", "compute", "DRAM", "moved", "L1 hits", "L2 hits")
_COUNTERS_TOO = ("occupancy", "main stall")
_WHOSE = {True: "own", False: "library", None: ""}


def profile_record(profile: Profile) -> dict[str, Any]:
    """The row's own fields, and the profile's."""
    timed = profile.recording.timed if profile.recording else None
    diagnosis = diagnose(profile)
    return profile.result.to_dict() | {
        "kernels": [asdict(each) for each in (timed.launches if timed else profile.compiled)],
        "busy_us": timed and round(timed.busy_us, 3),
        "diagnosis": diagnosis and asdict(diagnosis),
        "counters": [asdict(each) for each in profile.counters],
        "trace": profile.trace and str(profile.trace),
        "ncu_report": profile.ncu_report and str(profile.ncu_report),
        "notes": profile.notes,
    }


def render_profiles(profiles: Sequence[Profile], console: Console) -> None:
    for index, profile in enumerate(profiles):
        say(console, plain_line(replace(profile.result, message=None, warning=None)), "bold")
        if profile.recording:
            _show_call(profile, console)
        elif profile.compiled and index and profile.compiled == profiles[index - 1].compiled:
            say(console, "The same compiled kernels.")
        elif profile.compiled:
            _show_kernels([[each] for each in profile.compiled], console)
        if profile.counters:
            _show_counters(profile, console)
        if diagnosis := diagnose(profile):
            say(console, Text.assemble((f"Bound by {diagnosis.bound}", "bold"), f": {diagnosis.why}."))
            for hint in diagnosis.hints:
                say(console, f"  - {one_line(hint, 400)}")
        say(console)
    for note in dict.fromkeys(note for profile in profiles for note in profile.notes):
        say(console, f"note: {one_line(note, 400)}.", "dim")


def _show_call(profile: Profile, console: Console) -> None:
    assert profile.recording
    call, time_us = profile.recording.timed, profile.result.time_us
    if not call.launches:
        say(console, "The call runs nothing on the GPU.")
        return
    alike: dict[Launch, list[Launch]] = {}
    for launch in call.launches:
        alike.setdefault(replace(launch, start_us=None, time_us=None, stream=None), []).append(launch)
    groups = list(alike.values())
    if len(groups) > _MAX_ROWS:
        groups.sort(key=_total_us, reverse=True)
    _show_kernels(groups, console)
    of_all = f" of the call's {duration(time_us)}" if time_us else ""
    say(console, f"The GPU works for {duration(call.busy_us)}{of_all}.")


def _show_kernels(groups: list[list[Launch]], console: Console) -> None:
    """Each group is the launches of one kernel in one shape."""
    total_us, rows = sum(map(_total_us, groups)), []
    for group in groups[:_MAX_ROWS]:
        first, time_us = group[0], _total_us(group)
        ran = first.time_us is not None
        name = first.name if first.moved_bytes is None else f"{first.name}, {_size(first.moved_bytes)}"
        rows.append(
            [
                *_title(first, name),
                str(len(group)) if any(len(each) > 1 for each in groups) else "",
                duration(time_us) if ran else "",
                f"{time_us / total_us:.0%}" if ran and total_us else "",
                _shape(first.grid),
                _shape(first.block),
                "" if first.registers is None else str(first.registers),
                _size(first.local_bytes),
                _shared(first),
            ]
        )
    _show(console, _KERNELS, rows)
    if len(groups) > _MAX_ROWS:
        say(console, f"... and {count(len(groups) - _MAX_ROWS, 'more row')}; --json has them all.")


def _show_counters(profile: Profile, console: Console) -> None:
    launches = {each.symbol: each for each in profile.recording.timed.launches} if profile.recording else {}
    rows = [
        [*_title(launches.get(each.symbol, Launch(each.name)), each.name), *_counter_cells(each)]
        for each in profile.counters
    ]
    say(console, "Nsight Compute:", "bold")
    _show(console, _COUNTERS + _COUNTERS_TOO, rows)


def _counter_cells(kernel: Counters) -> list[str]:
    def percents(*values: float | None) -> list[str]:
        return ["" if value is None else f"{value:.0f}%" for value in values]

    return [
        duration(kernel.time_us),
        *percents(kernel.memory_percent, kernel.compute_percent, kernel.dram_percent),
        _size(kernel.dram_bytes),
        *percents(kernel.l1_hit_percent, kernel.l2_hit_percent),
        " of ".join(filter(None, percents(kernel.occupancy_percent, kernel.occupancy_limit_percent))),
        kernel.main_stall or "",
    ]


def _show(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [[Text(one_line(cell, _MAX_NAME)) for cell in row] for row in rows]
    show_table(console, header, cells, right=[name for name in header[3:] if name != "main stall"])


def _title(launch: Launch, name: str) -> list[str]:
    return [_WHOSE[launch.own], launch.kind, name]


def _total_us(launches: list[Launch]) -> float:
    return sum(each.time_us or 0 for each in launches)


def _shape(sides: tuple[int, int, int] | None) -> str:
    return "x".join(map(str, sides or ())).removesuffix("x1").removesuffix("x1")


def _shared(kernel: Launch) -> str:
    static, dynamic = kernel.static_shared_bytes, kernel.dynamic_shared_bytes
    return f"{_size(static)} + {_size(dynamic)}" if dynamic else _size(static)


def _size(size: float | None) -> str:
    if not size:
        return "" if size is None else "0"
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= step:
            return f"{figure(size / step)} {unit}"
    return f"{size:.0f} B"
