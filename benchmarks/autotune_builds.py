"""Compiling autotuned kernels side by side: `python benchmarks/autotune_builds.py WORKSPACE TARGET...`.

Each target is built ahead from an empty cache, with one job and then with a job a core. No GPU is needed.
Exits with 1 if the two differ in a status, or in the kernels that they leave in the cache.
"""

import sys
from pathlib import Path

from _common import begin, evaluate, make_parser, median, ratio, read_rows, report


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("targets", nargs="+", metavar="PROBLEM/SOLUTION")
    args = parser.parse_args()
    work, deadline = begin(args)
    seconds, differing = {}, []
    for number, target in enumerate(args.targets):
        rows, kernels = [], []
        for side, jobs in {"one": ["-j", "1"], "all": []}.items():
            run, cache = work / f"{side}{number}", work / f"{side}{number}-cache"
            command = ["run", target, "--root", args.workspace.resolve(), "--device", "cpu", *jobs]
            evaluate(command, run, cache, deadline)
            rows.append(read_rows(run)[target])
            kernels.append({path.parent.name for path in cache.rglob("*.cubin")})
        seconds[target] = [row["build_s"] for row in rows]
        print(f"{target}: {len(kernels[0])} kernels, seconds {seconds[target]}", flush=True)
        if rows[0]["status"] != rows[1]["status"] or kernels[0] != kernels[1]:
            differing.append(target)
    summary = {"one_over_all": median(ratio(*pair) for pair in seconds.values()), "differing": differing}
    report(summary, {"seconds": seconds}, args.out)
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
