"""How far times on the CPU can be trusted: `python benchmarks/cpu_ties.py`.

Copies of three references are judged against themselves, each in a process of its own, at sizes from tens of
microseconds to milliseconds. The right speedup is 1. `--busy` keeps one core busy meanwhile.
"""

import json
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from _common import begin, evaluate, make_parser, report

_REFERENCE = """\
import torch
import torch.nn.functional as F

rows = 1


class Model(torch.nn.Module):
    def forward(self, x):
        return {expression}


def get_inputs():
    return [torch.randn(rows, 768)]
"""
_EXPRESSIONS = {"gelu": "F.gelu(x)", "norm": "F.layer_norm(x, (768,)) + x", "product": "x @ x[:32].T"}
_SETTINGS = (
    "shapes: [{rows: 64}, {rows: 384}, {rows: 4096}]\nallow_torch_only: true\nstress: false\ntrials: 1\n"
)


def write_workspace(root: Path, copies: int) -> None:
    for name, expression in _EXPRESSIONS.items():
        (folder := root / "problems" / name).mkdir(parents=True)
        (folder / "reference.py").write_text(_REFERENCE.format(expression=expression))
        (folder / "problem.yaml").write_text(_SETTINGS)
        for copy in range(copies):
            (folder / f"copy{copy}.py").write_text("class ModelNew(Model):\n    pass\n")


def summarize(rows: list[dict[str, Any]]) -> dict[str, Any]:
    speedups = sorted(row["speedup"] for row in rows if row["speedup"])
    figures = [speedups[0], statistics.median(speedups), speedups[-1]] if speedups else []
    return {
        "reference_us": min((row["reference_time_us"] for row in rows if row["speedup"]), default=None),
        "verdicts": dict(Counter(row["verdict"] or "no time" for row in rows)),
        **dict(zip(("least", "median", "most"), figures, strict=False)),
    }


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--copies", type=int, default=12)
    parser.add_argument("--busy", action="store_true")
    args = parser.parse_args()
    work, deadline = begin(args)
    write_workspace(root := work / "workspace", args.copies)
    with subprocess.Popen([sys.executable, "-c", f"while {args.busy}: pass"]) as other_work:
        try:
            evaluate(["run", "--root", root, "--device", "cpu"], work / "run", work / "cache", deadline)
        finally:
            other_work.kill()
    rows = list(map(json.loads, (work / "run" / "results.jsonl").read_text().splitlines()))
    cases = dict.fromkeys((row["problem"], row["case"]) for row in rows)
    summary = {
        " ".join(key): summarize([row for row in rows if (row["problem"], row["case"]) == key])
        for key in cases
    }
    report(summary | {"all": summarize(rows)}, {"rows": rows}, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
