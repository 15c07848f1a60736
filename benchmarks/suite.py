"""The bundled GPU solutions against PyTorch and torch.compile, in one run: `python benchmarks/suite.py`.

Prints a Markdown table of each case's best solution, and the geometric means over all cases. Every time
is taken beside the reference's, so the ratio to a baseline is that of the two speedups over the reference.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from _common import ROOT, Row, begin, evaluate, make_parser, report

from harness.formats.backend import guess_file_backend
from harness.system.paths import cache_root

_COMPILE = "baseline:compile"
_BASELINES = ("compile", "cudnn", "flash", "epilogue")


def by_case(run: Path) -> dict[tuple[str, str], list[Row]]:
    """By problem, and within one from the shortest reference to the longest."""
    cases = defaultdict(list)
    for row in map(json.loads, (run / "results.jsonl").read_text().splitlines()):
        cases[row["problem"], row["case"]].append(row)

    def size(key: tuple[str, str]) -> tuple[str, float]:
        return key[0], max(row["reference_time_us"] or 0 for row in cases[key])

    return {key: cases[key] for key in sorted(cases, key=size)}


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--run", type=Path, help="only tabulate this finished run")
    args = parser.parse_args()
    if not (run := args.run):
        work, deadline = begin(args)
        files = [path for path in sorted(ROOT.glob("solutions/*/*.py")) if guess_file_backend(path) != "cpp"]
        baselines = [f"--baseline={name}" for name in _BASELINES]
        evaluate(["run", *files, *baselines], run := work / "run", cache_root(), deadline)

    print(
        "| problem | case | best solution | time, us | of the ceiling | over eager | over `torch.compile` |"
    )
    print("|---" * 7 + "|")
    over_eager, over_compile, missing = [], [], []
    over_others: dict[str, float] = {}
    for (problem, case), rows in by_case(run).items():
        timed = {row["solution"]: row for row in rows if row["status"] == "pass" and row["speedup"]}
        wanted = [row["solution"] for row in rows if row["reason"] != "missing_language"]
        missing += [f"{problem}/{solution} {case}" for solution in wanted if solution not in timed]
        solutions = [row for row in timed.values() if row["role"] == "candidate"]
        if not solutions or _COMPILE not in timed:
            missing.append(f"{problem} {case}")
            continue
        best = max(solutions, key=lambda row: row["speedup"])
        over = {name: best["speedup"] / row["speedup"] for name, row in timed.items() if row not in solutions}
        over_eager.append(best["speedup"])
        over_compile.append(over.pop(_COMPILE))
        over_others |= {f"{case} {name}": value for name, value in over.items()}
        share = f"{best['ceiling_share']:.0%}" if best["bound"] else ""  # FP8 has no compute ceiling
        print(
            f"| `{problem}` | {case.partition('-')[0]} | `{best['solution']}` | {best['time_us']:.1f} "
            f"| {share} | {over_eager[-1]:.2f} | {over_compile[-1]:.2f} |"
        )
    if not over_eager:
        sys.exit("No case has both a timed solution and a timed torch.compile. This needs a GPU.")
    summary = {
        "cases": len(over_eager),
        "over_eager": statistics.geometric_mean(over_eager),
        "over_compile": statistics.geometric_mean(over_compile),
        "over_other_baselines": over_others,
        "missing": missing,
    }
    report(summary, {}, args.out)
    return int(bool(missing))


if __name__ == "__main__":
    sys.exit(main())
