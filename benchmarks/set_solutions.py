"""Judges the solutions that another set publishes: `python benchmarks/set_solutions.py FOLDER`.

FOLDER is as for --problems. A solution is taken to be wrong if its folder, or the one above, is called
`wrong`, and else right.

With --own-harness, the set's harness judges the same cases, and its verdicts and times are compared with
ours. That harness needs a GPU and confines nothing, so name only solutions that you trust.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from _common import Row, begin, evaluate, make_parser, report
from _set_harnesses import OwnHarness
from problem_sets import size

from harness.core.kernelbench import CORRECT
from harness.core.records import Case, Problem
from harness.formats.solution_json import by_definition
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace

_SHORTEST_US = 50  # below this, the harnesses differ in how much of a launch they count
_TIME_TOLERANCE = 0.1


def to_judge(folder: str, solutions: Path | None) -> Iterator[tuple[Problem, list[Path]]]:
    workspace = Workspace(None, {}, {}, tree=Tree(folder))
    given = by_definition(solutions.resolve()) if solutions else None
    for problem in map(workspace.problem, workspace.problem_names()):
        beside = [each.path for each in workspace.solutions(problem)]
        if files := beside if given is None else given.get(problem.name):
            yield problem, files


def against_label(file: Path, rows: Sequence[Row]) -> str:
    """A wrong solution may be right in the cases that were tried."""
    verdicts = {row["lenient"] for row in rows}
    if verdicts == {None}:
        return f"no verdict ({rows[0]['status']})"
    label = "wrong" if "wrong" in file.parts[-3:-1] else "right"
    return f"{label}, {'accepted' if verdicts <= {CORRECT, None} else 'refused'}"


def against_own_harness(rows: Sequence[Row]) -> Row:
    tried = {f"{row['file']} {row['case']}": row for row in rows if row.get("own") and row["lenient"]}
    both = {name: row for name, row in tried.items() if row["own"]["is_right"] is not None}
    other_verdicts = [
        name for name, row in both.items() if row["own"]["is_right"] != (row["lenient"] == CORRECT)
    ]
    ratios = {
        name: row["lenient_time_us"] / row["own"]["time_us"]
        for name, row in both.items()
        if row["lenient_time_us"] and (row["own"]["time_us"] or 0) > _SHORTEST_US
    }
    return {
        "no verdict from its harness": [name for name in tried if name not in both],
        "verdicts compared": len(both),
        "other verdicts": other_verdicts,
        "times compared": len(ratios),
        "other times, ours over theirs": {n: r for n, r in ratios.items() if abs(r - 1) > _TIME_TOLERANCE},
    }


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("folder")
    parser.add_argument("--solutions", type=Path, help="a folder of JSON solutions, in place of those beside")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--cases", type=int, help="only this many of each problem's, the smallest")
    parser.add_argument("--largest", action="store_true", help="take those cases from the other end")
    parser.add_argument("--config", type=Path, help="kernelgauge's settings")
    parser.add_argument(
        "--own-harness", metavar="PYTHON", help="the path of an interpreter that has the set's harness"
    )
    args = parser.parse_args()
    work, deadline = begin(args)
    del os.environ["KERNELGAUGE_NO_DAEMON"]  # no command is timed here
    rows: dict[Path, list[Row]] = {}
    for problem, files in to_judge(args.folder, args.solutions):
        runnable = [case for case in problem.cases if not case.unmet] or problem.cases[:1]
        cases: list[Case] = sorted(runnable, key=size, reverse=args.largest)[: args.cases]
        options = [f"--device={args.device}", *(f"--case={case.name}" for case in cases)]
        options += [f"--config={args.config.resolve()}"] if args.config else []
        run = work / problem.name
        if (
            evaluate(["check", problem.reference, *files, *options], run, work / "cache", deadline).code
            is None
        ):
            break
        found = [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]
        for number, file in enumerate(files):
            rows[file] = [row for row in found if row["file"] == str(file)]
            if args.own_harness and deadline.left and not cases[0].unmet:
                harness = OwnHarness(os.path.abspath(args.own_harness), min(deadline.left, 900))
                outcomes = harness.judge(problem, cases, file, run / "own" / str(number))
                for row in rows[file] if deadline.left else ():
                    row["own"] = asdict(outcomes[row["case"]])
            print(f"{file}: {against_label(file, rows[file])}", flush=True)
    verdicts = {str(file): against_label(file, each) for file, each in rows.items()}
    unexpected = [
        file for file, verdict in verdicts.items() if verdict in ("right, refused", "wrong, accepted")
    ]
    summary = {"solutions": len(rows), **Counter(sorted(verdicts.values())), "unexpected": unexpected}
    every_row = [row for each in rows.values() for row in each]
    if args.own_harness:
        summary |= against_own_harness(every_row)
    report(summary, {"verdicts": verdicts, "rows": every_row}, args.out)
    # With the set's own verdicts at hand, a label that they contradict is no fault of ours.
    return 1 if (summary["other verdicts"] if summary.get("verdicts compared") else unexpected) else 0


if __name__ == "__main__":
    sys.exit(main())
