"""The bundled C++ solutions against PyTorch on the CPU: `python benchmarks/cpu_suite.py`.

Prints each case's speedup in each of several runs. Both sides use all cores, so leave the machine idle.
"""

import json
import sys
from collections import defaultdict

from _common import ROOT, begin, evaluate, make_parser, report

from harness.formats.backend import guess_file_backend
from harness.system.paths import cache_root


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    work, deadline = begin(args)
    files = [path for path in sorted(ROOT.glob("solutions/*/*.py")) if guess_file_backend(path) == "cpp"]
    speedups = defaultdict(list)
    for run in (work / f"run{number}" for number in range(args.runs)):
        if evaluate(["run", *files, "--device", "cpu"], run, cache_root(), deadline).code is None:
            break
        for row in map(json.loads, (run / "results.jsonl").read_text().splitlines()):
            speedups[f"{row['problem']}/{row['solution']} {row['case']}"].append(row["speedup"])
    report(speedups, {}, args.out)
    return int(not speedups or not all(map(all, speedups.values())))


if __name__ == "__main__":
    sys.exit(main())
