"""Seconds from saving a small file to its verdict in `watch`: `python benchmarks/watch_latency.py`.

For each back end, `new` writes a problem with two cases and a solution, and one `watch --json` follows it.
Each save changes the kernel's code in a way that no cache has seen. The clock runs from the write to the
save's last row. The first verdict, which includes starting up, is timed apart.
"""

import argparse
import contextlib
import json
import os
import secrets
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from _common import ROOT, Deadline, Row, begin, make_parser, median, report, unused

_RUN = (sys.executable, str(ROOT / "run.py"))
# In place of the square: the same values, but a comparison with a new constant in the machine code.
_SQUARE = "positive * positive"
_EDITS = {
    "cuda": "value == -{}.5f ? 0.0f : positive * positive",
    "cpp": "value == -{}.5f ? 0.0f : positive * positive",
    "triton": "tl.where(value == -{}.5, 0.0, positive * positive)",
}
_STAGES = ("notice_s", "prepare_s", "build_s", "judge_s")


def await_save(process: "subprocess.Popen[bytes]", started: float, deadline: Deadline) -> Row | None:
    """None if the deadline came first. `build_s` is a part of `prepare_s`."""
    assert process.stdout
    rows: list[Row] = []
    while not rows or len(rows) < rows[0]["save_rows"]:
        if not select.select([process.stdout], [], [], deadline.left)[0]:
            return None
        if not (line := process.stdout.readline()):
            sys.exit("watch has ended; see its log in the work folder.")
        rows.append(json.loads(line))
    seconds, first = time.monotonic() - started, rows[0]
    return {
        "seconds": seconds,
        "notice_s": seconds - first["total_s"],
        "prepare_s": first["prepare_s"],
        "build_s": first["build_s"],
        "judge_s": first["total_s"] - first["prepare_s"],
        "build_path": first["build_path"],
        "statuses": [row["status"] for row in rows],
        "vs_last": [row["vs_last"] and row["vs_last"]["verdict"] for row in rows],
    }


def measure(backend: str, workspace: Path, args: argparse.Namespace, deadline: Deadline) -> list[Row]:
    """The first verdict, then each save's."""
    new = [*_RUN, "new", "solution", "square", backend, "--backend", backend]
    subprocess.run(new, cwd=workspace, check=True, stdout=subprocess.DEVNULL)
    path = workspace / "solutions" / "square" / f"{backend}.py"
    text, saves = path.read_text(), []
    env = os.environ | ({"KERNELGAUGE_CACHE": str(args.cache.resolve())} if args.cache else {})
    command = [*_RUN, "watch", str(path), "--json", "-o", str(workspace / f"run-{backend}")]
    with (workspace / f"{backend}.log").open("wb") as log:
        started = time.monotonic()
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, bufsize=0)
    try:
        while save := await_save(process, started, deadline):
            saves.append(save)
            if len(saves) > args.saves:
                break
            time.sleep(args.pause_s)
            started = time.monotonic()
            path.write_text(text.replace(_SQUARE, _EDITS[backend].format(secrets.randbits(22))))
    finally:
        process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
    return saves


def summarise(saves: list[Row]) -> dict[str, Any]:
    edits = saves[1:]
    return {
        "first_s": saves[0]["seconds"] if saves else None,
        "saves": len(edits),
        "median_s": median(save["seconds"] for save in edits),
        "worst_s": max((save["seconds"] for save in edits), default=None),
        **{stage: median(save[stage] for save in edits) for stage in _STAGES},
        "statuses": sorted({status for save in saves for status in save["statuses"]}),
    }


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--backends", nargs="+", choices=list(_EDITS), default=["cuda", "triton"])
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--pause-s", type=float, default=1.0, help="from a verdict to the next save")
    parser.add_argument("--cache", type=Path, help="the build cache; default: the usual one")
    args = parser.parse_args()
    work, deadline = begin(args)
    workspace = unused(work / "workspace")
    workspace.mkdir()
    subprocess.run([*_RUN, "new", "problem", "square"], cwd=workspace, check=True, stdout=subprocess.DEVNULL)
    details = {backend: measure(backend, workspace, args, deadline) for backend in args.backends}
    report({backend: summarise(saves) for backend, saves in details.items()}, details, args.out)
    edits = [save for saves in details.values() for save in saves[1:]]
    sound = all({*save["statuses"]} <= {"pass", "built"} and save["build_path"] != "cached" for save in edits)
    return int(not (edits and sound))


if __name__ == "__main__":
    sys.exit(main())
