"""A tiny problem, candidates for it, and the command line, for the end-to-end tests."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
# Only ends a test that would otherwise hang.
PATIENCE_S = 900
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

Row = dict[str, Any]

REFERENCE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x + 1


def get_inputs():
    return [torch.rand(8, 300)]


def get_init_inputs():
    return []
"""

_TRITON = """\
import ctypes, os, pathlib, subprocess, sys, time

import torch
import triton
import triton.language as tl


@triton.jit
def add_one(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
{in_kernel}
    tl.store(y + at, tl.load(x + at, mask=columns < width) + 1, mask=columns < width)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        assert x.is_cuda
{in_forward}
        y = torch.zeros_like(x)
        add_one[(x.shape[0],)](x, y, x.shape[1], BLOCK={block})
        return y
"""

CUDA = '''\
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void add_one_kernel(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + 1.0f;
}

torch::Tensor add_one(torch::Tensor x) {
    auto y = torch::empty_like(x);
    int n = x.numel();
    add_one_kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
    return y;
}
"""
extension = load_inline(
    name="add_one",
    cpp_sources="torch::Tensor add_one(torch::Tensor x);",
    cuda_sources=SOURCE,
    functions=["add_one"],
)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.add_one(x)
'''


def triton_candidate(in_kernel: str = "", in_forward: str = "", block: int = 512) -> str:
    """A right solution, unless the arguments spoil it."""
    return _TRITON.format(
        in_kernel=textwrap.indent(textwrap.dedent(in_kernel), " " * 4),
        in_forward=textwrap.indent(textwrap.dedent(in_forward), " " * 8),
        block=block,
    )


def torch_candidate(expression: str) -> str:
    head = "import torch\n\nclass ModelNew(torch.nn.Module):\n"
    return f"{head}    def forward(self, x):\n        return {expression}\n"


def kernelgauge(folder: Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, CHECKOUT / "run.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S)


FIVE = {
    "a_syntax": triton_candidate(in_forward="oops = = 1"),
    "b_wrong": triton_candidate(block=256),
    "c_segfault": triton_candidate(in_forward="ctypes.string_at(0)"),
    "d_endless": triton_candidate(in_kernel="while tl.atomic_add(y, 0.0) == 0:\n    at += 0"),
    "e_good": triton_candidate(),
}


def line_of(text: str, source: str) -> int:
    return source[: source.index(text)].count("\n") + 1


def write_problem(
    root: Path, solutions: Mapping[str, str], reference: str = REFERENCE, name: str = "tiny"
) -> None:
    for folder in ("problems", "solutions"):
        (root / folder / name).mkdir(parents=True)
    (root / "problems" / name / "reference.py").write_text(reference)
    for solution, source in solutions.items():
        (root / "solutions" / name / f"{solution}.py").write_text(source)


def command(root: Path, *options: str, output: str = "out") -> list[str]:
    where = ["--root", str(root), "-o", str(root / output)]
    return [sys.executable, str(CHECKOUT / "run.py"), "run", "--json", *where, *options]


@dataclass(frozen=True)
class Run:
    code: int
    rows: dict[str, Row]
    folder: Path

    @property
    def statuses(self) -> dict[str, str]:
        return {name: row["status"] for name, row in self.rows.items()}

    def log(self, solution: str) -> str:
        return (self.folder / self.rows[solution]["log"]).read_text()


def run(root: Path, *options: str, output: str = "out", **env: str) -> Run:
    done = subprocess.run(
        command(root, *options, output=output),
        cwd=root,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    print(done.stdout, done.stderr)  # pytest shows it when the test fails
    assert done.stdout, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    by_name = {row["solution"]: row for row in rows}
    assert len(by_name) == len(rows)
    return Run(done.returncode, by_name, root / output)


def living_parents() -> dict[int, int]:
    """The parent of each process that has not ended."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = path.read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(path.parent.name)] = int(parent)
    return parents


def descendants(pid: int) -> set[int]:
    parents, found = living_parents(), {pid}
    while more := {child for child, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {pid}


def eventually(condition: Callable[[], object], patience_s: float = PATIENCE_S) -> bool:
    """True once the condition has held. It is not asked again, since it may hold only now and then."""
    deadline = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def stored_rows(folder: Path) -> list[Row]:
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def assert_five_right_rows(done: Run) -> None:
    assert {name: done.statuses[name] for name in FIVE} == {
        "a_syntax": "compile_error",
        "b_wrong": "incorrect",
        "c_segfault": "crash",
        "d_endless": "timeout",
        "e_good": "pass",
    }
    assert done.code == 1
    assert done.rows["a_syntax"]["line"] == line_of("oops", FIVE["a_syntax"])
    assert "columns 256 to 299 of every row" in done.rows["b_wrong"]["message"]
    assert "signal 11" in done.rows["c_segfault"]["message"]
    assert "--timeout" in done.rows["d_endless"]["message"]
    assert [done.rows[name]["speedup"] for name in FIVE if name != "e_good"] == [None] * 4
