"""Seconds for a second `run.py check`, with and without the daemon: `python benchmarks/check_latency.py`.

It checks a small CUDA file and a small Triton file, first with a kernel that no cache has seen and then
again. The two sides take turns. The one-time runtime build is timed apart, and so is the first
check, which starts the daemon. CPU seconds cover all processes, and depend less on what else is running.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from _common import (
    SMALL_REFERENCE,
    Deadline,
    Row,
    begin,
    build_runtime,
    evaluate,
    make_parser,
    median,
    ratio,
    read_rows,
    report,
)

from harness.system import daemon

CUDA = '''\
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void KERNEL(const float* x, float* out, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = 2 * x[i];
}

torch::Tensor twice(torch::Tensor x) {
    auto out = torch::empty_like(x);
    const int count = x.numel();
    KERNEL<<<(count + 255) / 256, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), count);
    return out;
}
"""

extension = load_inline("twice", "torch::Tensor twice(torch::Tensor x);", SOURCE, functions=["twice"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.twice(x)
'''

_TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def KERNEL(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < count), mask=at < count)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        KERNEL[(triton.cdiv(x.numel(), 4096),)](x, out, x.numel(), BLOCK=4096)
        return out
"""
_SOURCES = {"cuda": CUDA, "triton": _TRITON}
_SIDES = {"daemon": [], "no_daemon": ["--no-daemon"]}


def new_file(work: Path, language: str) -> Path:
    folder = work / (name := f"twice_{uuid.uuid4().hex[:12]}")
    folder.mkdir()
    (folder / "twice.py").write_text(SMALL_REFERENCE)
    (folder / "mine.py").write_text(_SOURCES[language].replace("KERNEL", name))
    return folder / "mine.py"


def cpu_seconds() -> float:
    """Of the commands so far, and of what came from the daemons, which are no children of theirs."""
    pids = [each.pid for each in daemon.running()]
    time.sleep(1.5)  # a daemon collects its ended children once a second
    ticks = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15] for pid in pids)
    own = os.times().children_user + os.times().children_system
    return own + sum(map(int, itertools.chain(*ticks))) / os.sysconf("SC_CLK_TCK")


def check(candidate: Path, cache: Path, flags: list[str], deadline: Deadline) -> Row | None:
    """None if the deadline came first."""
    run = candidate.parents[1] / f"run_{uuid.uuid4().hex[:12]}"
    ended = evaluate(["check", candidate.with_name("twice.py"), candidate, *flags], run, cache, deadline)
    if ended.code is None:
        return None
    (row,) = read_rows(run).values()
    return {"seconds": ended.seconds} | {
        key: row[key] for key in ("status", "build_path", "build_s", "judge_s")
    }


def take_turns(work: Path, cache: Path, repeats: int, deadline: Deadline) -> list[Row]:
    rows, used = [], cpu_seconds()
    for _, language, side in itertools.product(range(repeats), _SOURCES, _SIDES):
        candidate = new_file(work, language)
        for state in ("new", "cached"):
            if row := check(candidate, cache, _SIDES[side], deadline):
                before, used = used, cpu_seconds()
                rows.append({"file": f"{state}_{language}", "side": side, "cpu_s": used - before} | row)
    return rows


def compare_sides(rows: list[Row]) -> Row:
    """Medians, and how many times as much a check takes without the daemon."""
    figures = {}
    for key in ("seconds", "cpu_s"):
        warm, cold = (median(row[key] for row in rows if row["side"] == side) for side in _SIDES)
        figures[key] = {"daemon": warm, "no_daemon": cold, "ratio": ratio(cold, warm)}
    return figures


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stock", action="store_true", help="also check one file with --stock-build")
    parser.add_argument("--cache", type=Path, help="a cache that already holds the runtime")
    args = parser.parse_args()
    work, deadline = begin(args)
    cache = (args.cache or work / "check-cache").resolve()
    summary: dict[str, Any] = {} if args.cache else {"runtime_build_s": build_runtime(cache, deadline)}
    with tempfile.TemporaryDirectory() as sockets, contextlib.ExitStack() as exits:
        os.environ.update(XDG_RUNTIME_DIR=sockets, KERNELGAUGE_NO_DAEMON="")  # apart from the user's daemons
        exits.callback(daemon.stop)
        summary["first"] = check(new_file(work, "cuda"), cache, [], deadline)
        rows = take_turns(work, cache, args.repeats, deadline)
        for file in dict.fromkeys(row["file"] for row in rows):
            summary[file] = compare_sides([row for row in rows if row["file"] == file])
        if args.stock:
            summary["stock"] = check(new_file(work, "cuda"), cache, ["--stock-build"], deadline)
        summary["daemons_mb"] = sum(each.memory_bytes for each in daemon.running()) / 1e6
    report(summary, {"checks": rows}, args.out)
    return int(any(row["status"] not in ("pass", "built") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
