"""The supervisor's peak memory for a small batch and a large one: `python benchmarks/supervisor_memory.py`.

Every candidate is a distinct file of a real one's size. One in 25 is judged; the rest fail as they load.
The figure is the peak resident size of the `run.py` process alone, through to its final table.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from _common import SMALL_REFERENCE, begin, evaluate, make_parser, ratio, read_rows, report, unused

_PER_PROBLEM = 50
_JUDGED_EVERY = 25
_JUDGED = (
    "import torch\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x + x\n"
)
_FAILING = ("def broken(:\n", "import no_such_module_{number}\n", "print('no model in {number} ' * 200)\n")


def write_workspace(root: Path, count: int) -> None:
    for number in range(count):
        problem = f"double_{number // _PER_PROBLEM}"
        body = _FAILING[number % len(_FAILING)].format(number=number) if number % _JUDGED_EVERY else _JUDGED
        files = {
            root / "problems" / problem / "reference.py": SMALL_REFERENCE,
            root / "solutions" / problem / f"candidate_{number}.py": body + f"# candidate {number}\n" * 250,
        }
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--counts", type=int, nargs=2, default=(200, 2000), metavar=("SMALL", "LARGE"))
    args = parser.parse_args()
    work, deadline = begin(args)
    summary: dict[str, Any] = {}
    for name, count in zip(("small", "large"), args.counts, strict=True):
        root = unused(work / f"{name}-workspace")
        write_workspace(root, count)
        ended = evaluate(["run", "--root", root], work / name, work / f"{name}-cache", deadline)
        rows = read_rows(work / name)
        summary[name] = {
            "candidates": len(rows),
            "complete": ended.code is not None and len(rows) == count,
            "peak_rss_mb": ended.peak_rss_mb,
            "seconds": ended.seconds,
            "statuses": dict(Counter(row["status"] for row in rows.values())),
        }
    small, large = summary["small"], summary["large"]
    if small["complete"] and large["complete"]:
        growth_mb = large["peak_rss_mb"] - small["peak_rss_mb"]
        summary["growth_mb"] = growth_mb
        summary["growth_kb_a_candidate"] = ratio(1000 * growth_mb, large["candidates"] - small["candidates"])
    report(summary, {}, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
