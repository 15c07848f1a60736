"""Has KernelBench's own script score our export: `python benchmarks/kernelbench_analysis.py RUN... CHECKOUT`.

Each RUN is a finished run of whole levels. KernelBench's dependencies must be installed.
Exits with 1 if one of its figures differs from the one on our lenient leaderboard.
Both sides get the same verdicts and times, so this checks only the arithmetic.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

from _common import begin, make_parser, report

from harness.formats.tree import Tree
from harness.report.export import export
from harness.report.leaderboard import make_boards
from harness.report.scores import LENIENT, THRESHOLDS
from harness.report.stored_runs import read_runs, scored_groups


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--baseline-times", type=Path, help="as for `score`")
    args = parser.parse_args()
    work, _ = begin(args)
    folders = [str(args.checkout.resolve() / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    summary, agree = {}, True
    runs = read_runs(args.runs, Tree(str(args.checkout), "", ""), args.baseline_times)
    boards = make_boards(scored_groups(runs))
    levels = [board for board in boards if board.rules == LENIENT and not board.is_overall]
    for standing in (standing for board in levels for standing in board.standings):
        (group,) = standing.groups
        folder = export(group, work)
        options: dict[str, object] = {"run_name": folder.name, "level": group.level}
        options |= {"hardware": "any", "baseline": "any"}
        options |= {"eval_results_dir": work, "baseline_file": folder / "baseline.json"}
        options |= {"output_file": folder / "theirs.json"}
        command = [sys.executable, "scripts/benchmark_eval_analysis.py"]
        command += [f"{name}={value}" for name, value in options.items()]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        subprocess.run(command, cwd=args.checkout, env=env, check=True, stdout=subprocess.DEVNULL)
        theirs = json.loads((folder / "theirs.json").read_text())
        ours = {name: score.value if score else 0 for name, score in standing.scores.items()}
        pairs = {
            "compiled": [ours["compiled"], theirs["compilation_rate"]],
            "correct": [ours["correct"], theirs["correctness_rate"]],
            "geometric_mean": [ours["geometric_mean"], theirs["geo_mean_speedup"]],
            **{f"fast_{p:g}": [ours[f"fast_{p:g}"], theirs["fast_p"][str(p)]] for p in THRESHOLDS},
        }
        agree &= all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs.values())
        summary[f"{group.title}, ours and theirs"] = pairs
    report(summary | {"agree": agree}, {}, args.out)
    return int(not (agree and summary))


if __name__ == "__main__":
    sys.exit(main())
