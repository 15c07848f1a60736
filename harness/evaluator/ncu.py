"""Runs one call of a candidate under Nsight Compute, and reads the counters from its report.

The call is made in a new interpreter, so an autotuned kernel is tuned again and may choose another config.
A kernel's DRAM bytes leave out what is still in L2 when it ends.
"""

import contextlib
import csv
import functools
import glob
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from harness.core.errors import MachineError, UsageError
from harness.core.profile import MAX_NAME, NCU_VARIABLE, Counters
from harness.core.records import Case
from harness.core.result import Status
from harness.core.text import printable
from harness.evaluator.profiled_job import ProfiledJob
from harness.evaluator.sanitizing import JudgeRow, judge_wrapped
from harness.evaluator.session import Session
from harness.system.child_log import LOG_TAIL_BYTES
from harness.system.processes import Wrapper

MAX_KERNELS = 32
_SECTIONS = (
    "SpeedOfLight",
    "LaunchStats",
    "Occupancy",
    "MemoryWorkloadAnalysis",
    "ComputeWorkloadAnalysis",
    "SchedulerStats",
    "WarpStateStats",
)
_METRICS = {
    "memory_percent": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "compute_percent": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram_percent": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "l1_hit_percent": "l1tex__t_sector_hit_rate.pct",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "occupancy_limit_percent": "sm__maximum_warps_per_active_cycle_pct",
}
_NANOSECONDS, _DRAM_RATE = "gpu__time_duration.sum", "dram__bytes.sum.per_second"
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(?!selected)(\w+)_per_issue_active\.ratio")
_READ_TIMEOUT_S = 120
_FIXES = {
    "driver resource": (
        "Stop what else reads the GPU's counters, such as DCGM (`dcgmi profile --pause`), and try again."
    ),
    "ERR_NVGPUCTRPERM": (
        "The driver lets only administrators read the GPU's counters. Run as root (in a container, with "
        "--cap-add=SYS_ADMIN), or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0."
    ),
}


def find_ncu(cuda_home: str | None) -> str:
    """The one on the PATH, else the toolkit's, else the newest of those installed by themselves."""
    alone = sorted(glob.glob("/opt/nvidia/nsight-compute/*/ncu"), reverse=True)
    places = ["ncu", *([f"{cuda_home}/bin/ncu"] if cuda_home else []), *alone]
    for found in filter(None, map(shutil.which, places)):
        with contextlib.suppress(MachineError):
            if "--clock-control" in _help(found):  # npm has an ncu too
                return os.path.abspath(found)
    hint = (
        "Install it (nsight-compute, from NVIDIA or conda-forge) and put ncu on the PATH, or leave --ncu out."
    )
    raise UsageError("--ncu needs Nsight Compute, which was not found.", hint)


def command(ncu: str, report: str, log: str, warm_l2: bool) -> list[str]:
    """It profiles only between the worker's cudaProfilerStart and Stop, and leaves the clocks alone."""
    options = {
        "clock-control": "none",
        "cache-control": "none" if warm_l2 else "all",
        "profile-from-start": "off",
        "check-exit-code": "no",  # the judge has the worker's answer, however it ends
        "launch-count": str(MAX_KERNELS),
        "export": report.replace("%", "%%"),
        "log-file": log.replace("%", "%%"),
    }
    if "--pipeline-boost-state" in _help(ncu):  # else it would hold the tensor cores' boost still
        options["pipeline-boost-state"] = "dynamic"
    pairs = [*options.items(), *(("section", name) for name in _SECTIONS)]
    return [ncu, "--force-overwrite", *(word for name, value in pairs for word in (f"--{name}", value))]


def count(job: ProfiledJob, case: Case, session: Session, judge_row: JudgeRow) -> None:
    """Leaves the job a report in the session's scratch folder, or why there is none."""
    assert job.ncu
    folder = tempfile.mkdtemp(dir=session.scratch)  # outside the worker's own
    report, log = f"{folder}/report.ncu-rep", f"{folder}/log"
    line = command(job.ncu, report, log, job.candidate.problem.settings.warm_l2)
    row = judge_wrapped(job, session, Wrapper(line, {NCU_VARIABLE: "1"}, privileged=True), judge_row)
    output = ""
    with contextlib.suppress(OSError), open(log, errors="replace") as file:
        output = file.read(LOG_TAIL_BYTES)
    job.log.append(f"$ {' '.join(line)}  # {case.name}\n{output}")
    fault = None if Status(row["status"]).may_be_timed else row.get("message") or row["status"]
    job.ncu_failure = failure(output, fault, os.path.exists(report))
    if not job.ncu_failure:
        job.ncu_reports[case.name] = report


def failure(output: str, fault: str | None, has_report: bool) -> MachineError | None:
    """`fault` is what went wrong in the worker, if anything did."""
    errors = list(dict.fromkeys(re.findall(r"^==ERROR== *(.+)", output, re.M)))
    if has_report and not errors and not fault:
        return None
    cause = "; ".join(each.rstrip(".") for each in [*errors[:2], fault] if each) or "it profiled no kernel"
    fix = next((fix for sign, fix in _FIXES.items() if sign in cause), None)
    return MachineError(
        printable(f"Nsight Compute gave no counters: {cause}.", 1000),
        fix or "Its output is in the solution's log. Check that this ncu supports the GPU and its driver.",
    )


def read_counters(ncu: str, report: Path, names: Mapping[str | None, str]) -> list[Counters]:
    """One for each launch, in order. `names` has the readable names of symbols."""
    options = ("--page", "raw", "--csv", "--print-units", "base", "--print-kernel-base", "mangled")
    lines = _output(ncu, "--import", str(report), *options).splitlines()
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    return [_counters(row, names) for row in rows if row.get("ID")]  # the row of units has none


def _counters(row: Mapping[str, str], names: Mapping[str | None, str]) -> Counters:
    def number(metric: str) -> float | None:
        try:
            value = float((row.get(metric) or "").replace(",", ""))
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    symbol, nanoseconds, rate = row["Kernel Name"][:MAX_NAME], number(_NANOSECONDS), number(_DRAM_RATE)
    stalls = {match[1]: number(match[0]) or 0 for match in map(_STALL.fullmatch, row) if match}
    return Counters(
        name=names.get(symbol, symbol),
        symbol=symbol,
        time_us=nanoseconds and nanoseconds / 1e3,
        dram_bytes=None if rate is None or nanoseconds is None else round(rate * nanoseconds / 1e9),
        main_stall=max(stalls, key=stalls.__getitem__) if any(stalls.values()) else None,
        **{name: number(metric) for name, metric in _METRICS.items()},
    )


@functools.cache
def _help(ncu: str) -> str:
    return _output(ncu, "--help")


def _output(*words: str) -> str:
    """In a home of its own: ncu would read a config from the user's, and unpack files there."""
    hint = "Check that Nsight Compute works by itself."
    with tempfile.TemporaryDirectory() as home:
        try:
            done = subprocess.run(
                words,
                env=os.environ | {"HOME": home, "LC_ALL": "C"},
                cwd=home,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_READ_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MachineError(f"{words[0]} did not run: {error}.", hint) from None
    if done.returncode:
        said = (done.stdout + done.stderr).strip()[-300:]
        raise MachineError(f"`{' '.join(words[:3])}` failed: {said}", hint)
    return done.stdout
