"""Prints each softmax solution's share of a plain copy's bandwidth: `python benchmarks/copy_ceiling.py`.

A fused softmax reads and writes each element once, as a copy does, so a copy of the same matrix is its
ceiling. Both go through `harness.evaluate`, and so are timed alike. Needs a GPU.
"""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from _common import ROOT

import harness
from harness import KernelgaugeError, Result, Status

SOFTMAX = ROOT / "problems" / "softmax"

COPY_REFERENCE = """\
import torch

rows = 1
cols = 1


class Model(torch.nn.Module):
    def forward(self, x):
        return x.clone()


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
"""

TRITON_COPY = """\
import torch
import triton
import triton.language as tl


@triton.jit
def copy(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < count), mask=at < count)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        copy[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
        return out
"""


def time_copies() -> list[Result]:
    """The copy problem, at softmax's shapes."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "copy")
        folder.mkdir()
        shutil.copy(SOFTMAX / "problem.yaml", folder)
        (folder / "reference.py").write_text(COPY_REFERENCE)
        (folder / "triton_copy.py").write_text(TRITON_COPY)
        return harness.evaluate(folder / "reference.py", [folder / "triton_copy.py"])


def ceilings_us(copies: Sequence[Result]) -> dict[str, float]:
    """For each case that was timed, the faster of `x.clone()` and the Triton copy."""
    return {
        row.case: min(row.time_us, row.reference_time_us)
        for row in copies
        if row.status is Status.PASS and row.time_us and row.reference_time_us
    }


def print_shares(results: Sequence[Result], ceilings: dict[str, float]) -> None:
    print(f"{'case':<22}{'solution':<20}{'time, us':>10}{'copy, us':>10}{'share':>9}")
    for case, ceiling in ceilings.items():
        rows = [row for row in results if row.case == case]
        times = {row.solution: row.time_us for row in rows if row.scored and row.time_us}
        if references := [row.reference_time_us for row in rows if row.reference_time_us]:
            times["torch.softmax"] = min(references)
        for name, time_us in times.items():
            print(f"{case:<22}{name:<20}{time_us:>10.2f}{ceiling:>10.2f}{ceiling / time_us:>9.1%}")
        for row in rows:
            if row.solution not in times:
                print(f"{case:<22}{row.solution:<20}{row.status}: {row.message or 'not timed'}")


def main() -> int:
    copies = time_copies()
    ceilings = ceilings_us(copies)
    if untimed := [row for row in copies if row.case not in ceilings]:
        row = untimed[0]
        print(f"The copy was not timed at {row.case} ({row.status}: {row.message}).", file=sys.stderr)
        print("This benchmark needs an NVIDIA GPU: see `kernelgauge doctor`.", file=sys.stderr)
        return 3
    # A GPU's copy is no ceiling for the C++ solutions, which run on the CPU.
    solutions = sorted(ROOT.glob("solutions/softmax/[!_.]*.py"))
    results = harness.evaluate(SOFTMAX / "reference.py", solutions)
    results = [row for row in results if row.backend != "cpp"]
    print(copies[0].device_name or copies[0].device)
    print_shares(results, ceilings)
    return int(any(row.failed for row in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KernelgaugeError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
