"""Seconds to judge a small candidate that is built already: `python benchmarks/small_candidates.py`.

All files solve one problem, with every check and with timing. They share a few CUDA kernels, which a first
run builds. The clock covers the whole second run, with its start and its report.
"""

import sys
from collections import Counter
from pathlib import Path

from _common import SMALL_REFERENCE, begin, evaluate, make_parser, read_rows, report
from check_latency import CUDA

_KERNELS = 4


def write_workspace(root: Path, count: int) -> Path:
    for kind in ("problems", "solutions"):
        (root / kind / "twice").mkdir(parents=True)
    (root / "problems/twice/reference.py").write_text(SMALL_REFERENCE)
    for number in range(count):
        source = CUDA.replace("KERNEL", f"twice_{number % _KERNELS}")
        (root / f"solutions/twice/s{number}.py").write_text(f"{source}\nNUMBER = {number}\n")
    return root


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    work, deadline = begin(args)
    for name, count in (("building", _KERNELS), ("judging", args.count)):
        root = write_workspace(work / f"{name}-files", count)
        ended = evaluate(["run", "--root", root], work / name, work / "cache", deadline)
    if not (rows := read_rows(work / "judging")):
        sys.exit("No file was judged within --limit-s.")
    summary = {
        "device": next(iter(rows.values()))["device_name"],
        "complete": ended.code is not None,
        "statuses": dict(Counter(row["status"] for row in rows.values())),
        "build_paths": dict(Counter(row["build_path"] for row in rows.values())),
        "seconds": ended.seconds,
        "seconds_a_candidate": ended.seconds / len(rows),
    }
    report(summary, rows, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
