"""One batch on this checkout and on another: `python benchmarks/versions.py OTHER -- run ARGUMENTS`.

Each side builds its one-time runtime first. It then judges the batch from an otherwise empty cache, with
the machine to itself. Paths in ARGUMENTS must be absolute. With none, each side runs its bundled suite.
"""

import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

from _common import ROOT, Deadline, begin, build_runtime, evaluate, make_parser, ratio, report, rows_by_case


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("arguments", nargs="*", help="for run.py")
    parser.add_argument("--enough", type=float, default=math.inf, help="stop OTHER at this ratio of times")
    args = parser.parse_args()
    work, deadline = begin(args)
    roots = {"other": args.other.resolve(), "this": ROOT}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda side: build_runtime(work / f"{side}-cache", deadline, roots[side]), roots))
    ended = {}
    for side in reversed(roots):
        ended[side] = evaluate(args.arguments, work / side, work / f"{side}-cache", deadline, roots[side])
        deadline = Deadline(min(deadline.at, time.monotonic() + args.enough * ended[side].seconds))
    before, after = (rows_by_case(work / side) for side in roots)
    statuses = {
        name: [rows.get(name, {}).get("status") for rows in (before, after)] for name in before | after
    }
    times = (ratio(row["time_us"], before.get(name, {}).get("time_us")) for name, row in after.items())
    summary = {
        "device": next(iter(after.values()))["device_name"],
        "complete": all(each.code is not None for each in ended.values()),
        "seconds": {side: each.seconds for side, each in ended.items()},
        "this_over_other": ratio(ended["this"].seconds, ended["other"].seconds),
        "kernel_times_this_over_other": geometric_mean(known)
        if (known := list(filter(None, times)))
        else None,
        "statuses": dict(Counter(row["status"] for row in after.values())),
        "changed": [f"{name}: {old} to {new}" for name, (old, new) in statuses.items() if old != new],
    }
    report(summary, {"other": before, "this": after}, args.out)


if __name__ == "__main__":
    main()
