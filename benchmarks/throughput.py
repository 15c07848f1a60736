"""Files a minute, beside KernelBench's: `python benchmarks/throughput.py WORKSPACE --kernelbench PATH`.

The one-time runtime build is timed apart. Each side then judges the whole workspace from an empty cache,
with the machine to itself. The work folder keeps our run as fast/ and its cache as fast-cache/, for
build_paths.py. A side that the time limit stops is rated on what it finished, and marked incomplete:
its files in flight count for nothing, so that rate is too low.

The sides do not do the same work. KernelBench times while other candidates run on the GPU, and may run out of
memory. Each of its processes imports torch, which is slower where torch has no bytecode.

With --problems CHECKOUT, WORKSPACE is a KernelBench run's folder. Under --config kernelbench, both sides
should then give each file the same verdict; those that they do not are listed.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import _kernelbench
from _common import Row, begin, build_runtime, evaluate, make_parser, ratio, read_rows, report, unused

from harness.core.records import Candidate
from harness.core.result import Status
from harness.formats.backend import guess_file_backend
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace

_MEMORY_SHARE = 0.85
_MEASURE_INPUTS = """\
import runpy, sys, torch

for reference in sys.argv[1:]:
    try:
        with torch.device("meta"):
            inputs = runpy.run_path(reference)["get_inputs"]()
        print("bytes", sum(each.nbytes for each in inputs if isinstance(each, torch.Tensor)))
    except Exception:
        print("bytes", 0)
"""


def describe_files(candidates: Sequence[Candidate]) -> list[_kernelbench.File]:
    references = sorted({each.problem.reference for each in candidates})
    output = subprocess.check_output([sys.executable, "-c", _MEASURE_INPUTS, *references], text=True)
    numbers = [int(line.split()[1]) for line in output.splitlines() if line.startswith("bytes ")]
    sizes = dict(zip(references, numbers, strict=True))
    return [
        _kernelbench.File(
            name=f"{each.problem.name}/{each.name}",
            reference=each.problem.reference,
            path=each.path,
            backend="triton" if "triton" in guess_file_backend(each.path) else "cuda",
            input_bytes=sizes[each.problem.reference],
        )
        for each in candidates
    ]


def rate(rows: dict[str, Row], planned: int, seconds: float) -> dict[str, Any]:
    return {
        "files": len(rows),
        "complete": len(rows) == planned,
        "seconds": seconds,
        "files_a_minute": ratio(60 * len(rows), seconds),
        "verdicts": dict(Counter(row["verdict"] for row in rows.values()).most_common()),
    }


def compare(summary: dict[str, Any], ours: dict[str, Row], theirs: dict[str, Row]) -> dict[str, Any]:
    pairs = Counter(f"{ours[name]['verdict']}/{theirs[name]['verdict']}" for name in ours if name in theirs)
    return {
        "ratio": ratio(summary["ours"]["files_a_minute"], summary["kernelbench"]["files_a_minute"]),
        "ours/kernelbench": dict(pairs.most_common()),
        "disagreements": [
            name
            for name in ours
            if name in theirs
            and theirs[name]["verdict"] != "out_of_memory"
            and Status(ours[name]["verdict"]).may_be_timed != (theirs[name]["verdict"] == "correct")
        ],
    }


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--kernelbench", type=Path, help="the folder that holds kernelbench/, or its clone")
    parser.add_argument("--problems", type=Path, help="a KernelBench checkout")
    parser.add_argument("--only", choices=("ours", "kernelbench"), help="run one side")
    parser.add_argument("--earlier", type=Path, help="the --out of a run that has the other side")
    parser.add_argument("--config", help="for run.py")
    parser.add_argument("--at-once", type=int, default=14, help="KernelBench's processes; default 14")
    parser.add_argument("--file-timeout-s", type=float, default=300, help="for each; default 300")
    args = parser.parse_args()
    if args.only == "kernelbench" and not args.kernelbench:
        parser.error("--only kernelbench needs --kernelbench")
    work, deadline = begin(args)
    root = args.workspace.resolve()
    where: list[str | Path] = ["--root", root]
    if args.problems:
        where = ["--problems", args.problems.resolve(), "--solutions", root]
        candidates = Workspace(None, {}, {}, tree=Tree(str(args.problems))).batches([root])
    else:
        candidates = Workspace(root, {}, {}).select([])
    earlier = json.loads(args.earlier.read_text()) if args.earlier else {}
    details = earlier.get("details", {})
    summary = {key: earlier[key] for key in ("runtime_build_s", "ours", "kernelbench") if key in earlier}

    if args.only != "kernelbench":
        summary["runtime_build_s"] = build_runtime(work / "fast-cache", deadline)
        config = Path(args.config).resolve() if args.config and Path(args.config).is_file() else args.config
        arguments = ["run", *where, *(["--config", config] if config else [])]
        ended = evaluate(arguments, work / "fast", work / "fast-cache", deadline)
        kept = ("reason", "message", "build_path", "build_s", "judge_s")
        details["ours"] = {
            name: {"verdict": row["status"]} | {key: row[key] for key in kept}
            for name, row in read_rows(work / "fast").items()
        }
        summary["ours"] = rate(details["ours"], len(candidates), ended.seconds)
        report(summary, details, args.out)  # kept, whatever becomes of the other side

    if args.kernelbench and args.only != "ours" and deadline.left:
        clone = args.kernelbench.resolve()
        env = _kernelbench.environment(clone / "src" if (clone / "src" / "kernelbench").is_dir() else clone)
        memory = _MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = _kernelbench.Limits(args.at_once, memory, args.file_timeout_s)
        files = describe_files(candidates)
        started = time.monotonic()
        rows = _kernelbench.run_batch(files, unused(work / "kernelbench"), env, limits, deadline)
        details["kernelbench"] = rows
        summary["kernelbench"] = rate(rows, len(files), time.monotonic() - started) | {
            "at_once": args.at_once,
            "out_of_memory": sum(row["verdict"] == "out_of_memory" for row in rows.values()),
        }

    if "kernelbench" in summary:
        if "ours" in summary:
            summary |= compare(summary, details["ours"], details["kernelbench"])
        print()
        report(summary, details, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
