"""Judges each KernelBench problem with its own reference: `python benchmarks/own_references.py CHECKOUT`.

A right harness finds each of them right, as `torch_only`. Lists the problems that cannot judge and those
that are too large for the GPU, and exits with 1 if any has another status. It also counts the verdicts,
of which about 95% should be `tie`.
"""

import sys
from collections import Counter

from _common import begin, evaluate, make_parser, median, read_rows, report, unused

from harness.core.text import read_source
from harness.formats.tree import Tree


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--level", default="1-3")
    parser.add_argument("--problem-ids", default="")
    parser.add_argument("--config", default="default", help="a config's name, or its absolute path")
    args = parser.parse_args()
    work, deadline = begin(args)
    tree = Tree(args.checkout, args.level, args.problem_ids)
    samples = unused(work / "samples")
    samples.mkdir()
    for (level, number), path in tree.chosen.items():
        source = read_source(path) + "\n\nModelNew = Model\n"
        (samples / f"level_{level}_problem_{number}_sample_0_kernel.py").write_text(source)
    folder = next(iter(tree.files.values())).parents[1]
    arguments = ["run", "--problems", str(folder), "--solutions", str(samples), "--config", args.config]
    ended = evaluate(arguments, work / "run", work / "cache", deadline)
    rows = read_rows(work / "run").values()
    wrong = [row for row in rows if row["status"] != "torch_only" and row["reason"] != "too_large"]
    speedups = [row["speedup"] for row in rows if row["speedup"]]
    summary = {
        "judged": f"{len(rows)} of {len(tree.chosen)}",
        "seconds": ended.seconds,
        "median_judge_s": median(row["judge_s"] for row in rows),
        "statuses": dict(Counter(row["status"] for row in rows)),
        "verdicts": dict(Counter(row["verdict"] for row in rows if row["verdict"])),
        "speedups": [pick(speedups, default=None) for pick in (min, max)],
        "too_large": [row["problem"] for row in rows if row["reason"] == "too_large"],
        "cannot_judge": {row["problem"]: row["problem_flaw"] for row in rows if row["problem_flaw"]},
        "warnings": {row["problem"]: row["warning"] for row in rows if row["warning"]},
        "wrong": {row["problem"]: f"{row['status']}: {row['message']}" for row in wrong},
    }
    report(summary, read_rows(work / "run"), args.out)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
