"""What the benchmark scripts share. Importing it puts the checkout on sys.path."""

import argparse
import compileall
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

Row = dict[str, Any]

_GRACE_S = 10
_WARM_UP = """\
import time
from harness.core.settings import Settings
from harness.evaluator.session import Session

with Session(Settings()) as session:
    builder = session.builder
    started = time.monotonic()
    builder.warm_up()
    print(time.monotonic() - started)
"""

SMALL_REFERENCE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2


def get_inputs():
    return [torch.randn(64, 256)]


def get_init_inputs():
    return []
"""


@dataclass(frozen=True)
class Deadline:
    at: float

    @property
    def left(self) -> float:
        return max(self.at - time.monotonic(), 0.0)


@dataclass(frozen=True)
class Ended:
    """`code` is None for a command that the deadline stopped, or never let start."""

    seconds: float
    code: int | None
    peak_rss_mb: float


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="write the figures to this JSON file")
    parser.add_argument("--limit-s", type=float, default=86400, help="then stop, and report what finished")
    parser.add_argument("--work", type=Path, help="keeps runs, caches and logs; default: a temporary folder")
    return parser


def begin(args: argparse.Namespace) -> tuple[Path, Deadline]:
    """The folder to work in, and the time to stop."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are stopped too
    os.environ["KERNELGAUGE_NO_DAEMON"] = "1"  # so that each run pays for its start, and leaves nothing
    compileall.compile_dir(ROOT / "harness", quiet=2)  # as pip does
    work: Path = (args.work or Path(tempfile.mkdtemp(prefix="kernelgauge-benchmark-"))).resolve()
    work.mkdir(parents=True, exist_ok=True)
    print(f"Working in {work}", flush=True)
    return work, Deadline(time.monotonic() + args.limit_s)


def unused(path: Path) -> Path:
    if path.exists():
        sys.exit(f"{path} exists, and this measurement starts from nothing. Name another --work.")
    return path


def execute(
    arguments: Sequence[str | Path], cache: Path, log: Path, deadline: Deadline, root: Path = ROOT
) -> Ended:
    """Runs Python in a checkout. At the deadline it is interrupted, which keeps a run's finished rows."""
    if not deadline.left:
        return Ended(0.0, None, 0.0)
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"KERNELGAUGE_CACHE": str(cache)}
    started, peak = time.monotonic(), 0.0
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=root, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        while process.poll() is None and deadline.left:
            peak = max(peak, _peak_rss_mb(process.pid))
            time.sleep(0.02)
        return Ended(time.monotonic() - started, process.poll(), peak)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        process.kill()
        process.wait()


def evaluate(
    arguments: Sequence[str | Path], run: Path, cache: Path, deadline: Deadline, root: Path = ROOT
) -> Ended:
    """`run.py ARGUMENTS -o RUN`, with its output in RUN.log."""
    log = run.with_name(f"{run.name}.log")
    ended = execute(["run.py", *arguments, "-o", unused(run)], cache, log, deadline, root)
    if ended.code is not None and not read_rows(run):
        sys.exit(f"run.py gave no results:\n{log.read_text(errors='replace')[-2000:]}")
    return ended


def build_runtime(cache: Path, deadline: Deadline, root: Path = ROOT) -> float | None:
    """Seconds for the one-time build that the fast path needs; None if the deadline came first."""
    log = cache.with_name(f"{cache.name}.log")
    # Another checkout has other private names, so it is given its own script.
    script = "import runpy; exec(runpy.run_path('benchmarks/_common.py')['_WARM_UP'])"
    ended = execute(["-c", script], unused(cache), log, deadline, root)
    if ended.code is None:
        return None
    output = log.read_text(errors="replace")
    if ended.code:
        sys.exit(f"The runtime was not built:\n{output[-2000:]}")
    return float(output.split()[-1])


def rows_by_case(run: Path) -> dict[str, Row]:
    rows = map(json.loads, (run / "results.jsonl").read_text().splitlines())
    return {f"{row['problem']}/{row['solution']} [{row['case']}]": row for row in rows}


def read_rows(run: Path) -> dict[str, Row]:
    """A row a file, by problem/solution: its first case that did not pass, or else its first."""
    path = run / "results.jsonl"
    rows: dict[str, Row] = {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        row = json.loads(line)
        name = f"{row['problem']}/{row['solution']}"
        if name not in rows or (rows[name]["status"] == "pass" and row["status"] != "pass"):
            rows[name] = row
    return rows


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def report(summary: Mapping[str, Any], details: Mapping[str, Any], out: Path | None) -> None:
    """Prints the summary, and writes both."""
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps({**summary, "details": details}, indent=1) + "\n")
    for name, value in summary.items():
        print(f"{name}: {_show(value)}", flush=True)


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_show(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        more = f", and {len(value) - 10} more" if len(value) > 10 else ""
        return f"[{', '.join(map(_show, value[:10]))}{more}]"
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def _peak_rss_mb(pid: int) -> float:
    """Of this process alone. getrusage would count its children, which hold torch."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024 / 1e6
    return 0.0
