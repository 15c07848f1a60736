"""A batch with several solutions on the GPU at once, and with one: `python benchmarks/sharing.py WORKSPACE`.

A first run fills the build cache and is not counted. The two sides then judge the same built files, so the
seconds are those of judging alone. Exits with 1 if a status differs, or a speedup above 20 us by over 2%.
"""

import sys
from pathlib import Path

from _common import begin, evaluate, make_parser, ratio, report, rows_by_case

_LONG_US, _AGREES_PERCENT = 20, 2


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--gpu-jobs", default="null", help="on the side that shares; default: the setting's")
    args = parser.parse_args()
    work, deadline = begin(args)
    seconds = {}
    for side, jobs in (("building", args.gpu_jobs), ("alone", 1), ("shared", args.gpu_jobs)):
        (config := work / f"{side}.yaml").write_text(f"gpu_jobs: {jobs}\n")
        command: list[str | Path] = ["run", "--root", args.workspace.resolve(), "--config", config]
        if (ended := evaluate(command, work / side, work / "cache", deadline)).code is None:
            sys.exit("The runs did not finish within --limit-s.")
        seconds[side] = ended.seconds
    alone, shared = rows_by_case(work / "alone"), rows_by_case(work / "shared")
    moved = {
        name: 100 * abs(row["speedup"] / alone[name]["speedup"] - 1)
        for name, row in shared.items()
        if row["speedup"]
        and alone[name]["speedup"]
        and min(row["time_us"], row["reference_time_us"]) > _LONG_US
    }
    changed = [name for name, row in shared.items() if row["status"] != alone[name]["status"]]
    summary = {
        "rows": len(shared),
        "seconds_a_row": {side: seconds[side] / len(shared) for side in ("alone", "shared")},
        "alone_over_shared": ratio(seconds["alone"], seconds["shared"]),
        "speedups_compared": len(moved),
        "largest_change_percent": (largest := max(moved.values(), default=0.0)),
        "changed_statuses": changed,
    }
    report(summary, {"alone": alone, "shared": shared}, args.out)
    return 1 if changed or largest > _AGREES_PERCENT else 0


if __name__ == "__main__":
    sys.exit(main())
