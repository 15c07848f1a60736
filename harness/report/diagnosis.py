"""What bounds a profiled call, and what keeps it from the ceiling."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from harness.core.profile import Counters, Launch, Multiprocessors, Profile, Recording
from harness.core.result import Result
from harness.report.cells import count, duration, figure

_NEAR_THE_CEILING = 0.7
_BUSY_PERCENT = 60  # Nsight Compute's own line between a unit's throughput and latency
_MOSTLY = 0.5
_WORTH_A_HINT = 0.1  # of the kernels' time
_FEW_THREADS = 0.25  # of those that the GPU holds at once
_EXTRA_TRAFFIC = 1.5
_WARP, _REGISTER_STEP, _RESERVED_SHARED_BYTES = 32, 8, 1024


@dataclass(frozen=True)
class Diagnosis:
    bound: str  # launch, memory or compute
    near_ceiling: bool
    why: str
    hints: list[str]


def diagnose(profile: Profile) -> Diagnosis | None:
    """None for a call that has no time on a GPU."""
    result, recording = profile.result, profile.recording
    shares = _shares(result)
    if not result.time_us or not shares:
        return None
    hints = list(_spills(recording)) if recording else []
    if why := _why_launch(result, recording):
        return Diagnosis("launch", False, why, hints)
    bound = max(shares, key=shares.__getitem__)
    if shares[bound] >= _NEAR_THE_CEILING:
        return Diagnosis(bound, True, _rate(result, bound, shares[bound]), hints)
    ideal = duration(result.time_us * shares[bound])
    why = f"far from the ceiling: {_rate(result, bound, shares[bound])}, at which it would take {ideal}"
    if longest := max(profile.counters, key=lambda each: each.time_us or 0, default=None):
        bound, finding = _by_counters(longest, bound)
        hints = [finding, *_extra_traffic(profile), *hints]
    elif "compute" not in shares:
        why += "; problem.yaml gives no `flops`, so its arithmetic may be the cause, which --ncu would show"
    return Diagnosis(bound, False, why, hints + list(_shortfalls(recording) if recording else ()))


def _shares(result: Result) -> dict[str, float]:
    rates = {"memory": (result.gbps, result.ceiling_gbps), "compute": (result.tflops, result.ceiling_tflops)}
    return {bound: rate / ceiling for bound, (rate, ceiling) in rates.items() if rate and ceiling}


def _rate(result: Result, bound: str, share: float) -> str:
    percent = f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"
    if bound == "memory":
        return f"{figure(result.gbps)} GB/s is {percent} of a copy's {figure(result.ceiling_gbps)}"
    return (
        f"{figure(result.tflops)} TFLOP/s is {percent} of a matrix product's {figure(result.ceiling_tflops)}"
    )


def _why_launch(result: Result, recording: Recording | None) -> str | None:
    assert result.time_us
    if result.bound == "launch":
        return (
            f"back to back a call takes {duration(result.wall_us)}, and only {duration(result.time_us)} of "
            "that on the GPU; fewer launches or less host code would help, and a faster kernel would not"
        )
    if recording and (busy_us := recording.timed.busy_us) < _MOSTLY * result.time_us:
        return (
            f"the GPU works for only {duration(busy_us)} of the {duration(result.time_us)}; "
            "for the rest it starts kernels or waits for the host"
        )
    return None


def _by_counters(kernel: Counters, bound: str) -> tuple[str, str]:
    """A unit that is kept busy bounds the kernel, whatever the problem itself would need."""
    busy = {"memory": kernel.memory_percent or 0, "compute": kernel.compute_percent or 0}
    both = f"{kernel.name} keeps memory {busy['memory']:.0f}% and compute {busy['compute']:.0f}% busy"
    busiest = max(busy, key=busy.__getitem__)
    if busy[busiest] < _BUSY_PERCENT:
        stall = f", most of all on {kernel.main_stall}" if kernel.main_stall else ""
        return bound, f"{both}, so its warps mostly wait{stall}"
    if busiest == "compute":
        return busiest, f"{both}: it needs fewer or cheaper instructions"
    if (kernel.dram_percent or 0) < _BUSY_PERCENT:
        return (
            busiest,
            f"{both}, in the caches or shared memory: look for scattered, narrow or repeated accesses",
        )
    return busiest, both


def _extra_traffic(profile: Profile) -> Iterator[str]:
    needed = (profile.result.gbps or 0) * (profile.result.time_us or 0) * 1e3
    moved = sum(each.dram_bytes or 0 for each in profile.counters)
    if needed and moved > _EXTRA_TRAFFIC * needed:
        yield f"its kernels move {figure(moved / needed)} times the bytes that the problem needs through DRAM"


def _spills(recording: Recording) -> Iterator[str]:
    for kernel in _main_kernels(recording):
        if kernel.local_bytes:
            yield (
                f"{kernel.name} keeps {kernel.local_bytes} bytes a thread in local memory: "
                "spilled registers, or an array indexed at run time"
            )


def _shortfalls(recording: Recording) -> Iterator[str]:
    launches = recording.timed.launches
    for kernel in _main_kernels(recording):
        if text := _idle_hardware(kernel, recording.multiprocessors):
            yield f"{kernel.name} {text}"
    if len(launches) > 1:
        yield f"the call makes {len(launches)} launches, and what one hands to the next goes through memory"
    total = sum(each.time_us or 0 for each in launches)
    if (theirs := sum(each.time_us or 0 for each in launches if each.own is False)) > _WORTH_A_HINT * total:
        yield f"{theirs / total:.0%} of the kernels' time is in library kernels"


def _main_kernels(recording: Recording) -> list[Launch]:
    """The longest launch of each of the solution's kernels that matter."""
    times: Counter[str] = Counter()
    longest = {}
    for launch in sorted(recording.timed.launches, key=lambda each: each.time_us or 0):
        times[launch.name] += round(1e3 * (launch.time_us or 0))
        if launch.kind == "kernel" and launch.own is not False:
            longest[launch.name] = launch
    return [each for each in reversed(longest.values()) if times[each.name] > _WORTH_A_HINT * times.total()]


def _idle_hardware(kernel: Launch, gpu: Multiprocessors) -> str | None:
    blocks, threads = math.prod(kernel.grid or (0,)), math.prod(kernel.block or (0,))
    if not blocks or not threads:
        return None
    if blocks < gpu.count:
        return f"has {count(blocks, 'block')} for {gpu.count} multiprocessors, so some have nothing to do"
    if threads < _WARP:
        return f"has {count(threads, 'thread')} a block, which is less than a warp"
    registers = math.ceil((kernel.registers or 1) / _REGISTER_STEP) * _REGISTER_STEP
    shared = (kernel.static_shared_bytes or 0) + (kernel.dynamic_shared_bytes or 0) + _RESERVED_SHARED_BYTES
    resident = {
        "its small grid": blocks / gpu.count,
        "its registers": gpu.registers // (registers * math.ceil(threads / _WARP) * _WARP),
        "its shared memory": gpu.shared_bytes // shared,
    }
    cause = min(resident, key=resident.__getitem__)
    if (share := resident[cause] * threads / gpu.threads) < _FEW_THREADS:
        return f"fills {share:.0%} of the GPU's thread slots because of {cause}, which hides little latency"
    return None
