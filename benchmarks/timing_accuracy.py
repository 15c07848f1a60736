"""How far times and verdicts can be trusted: `python benchmarks/timing_accuracy.py`. Needs a GPU.

Ten separate runs each judge ten copies of three solutions, every copy in a process of its own: a kernel of
about 5 us and one of about 100 us against themselves, and the latter with 3% more data to move. Each run
also judges the bundled Triton solutions, to show how much a speedup moves between runs. Then
torch.profiler, which reads CUPTI, times the same kernels after the same flush.
"""

import json
import runpy
import shutil
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _common import ROOT, Row, begin, evaluate, make_parser, report

from harness.formats.workspace import Workspace

_ADD_ONE = """\
import torch
import triton
import triton.language as tl

BLOCKS, EXTRA = {blocks}, {extra}


@triton.jit
def add_one(x, y, spare, blocks):
    block = tl.program_id(0)
    at = block * 1024 + tl.arange(0, 1024)
    if block < blocks:
        tl.store(y + at, tl.load(x + at) + 1)
    else:
        at = 2 * (block - blocks) * 1024 + tl.arange(0, 1024)
        tl.store(spare + at + 1024, tl.load(spare + at) + 1)


class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.spare = torch.ones(2048 * (EXTRA + 1), device="cuda")

    def forward(self, x):
        y = torch.empty_like(x)
        add_one[(BLOCKS + EXTRA,)](x, y, self.spare, BLOCKS)
        return y


def get_inputs():
    return [torch.randn(BLOCKS, 1024)]
"""
# Blocks of the reference, the solution's extra blocks, and the right verdict.
_PAIRS = {
    "same_5us": (200, 0, "tie"),
    "same_100us": (36000, 0, "tie"),
    "slower_100us": (36000, 1080, "slower"),
}
_BUNDLED = {"softmax": "triton_fused", "row_sum": "triton_row"}
_LONG_US = 50
_PROFILED_CALLS = 15


def write_workspace(root: Path, copies: int) -> None:
    for name, (blocks, extra, _) in _PAIRS.items():
        problem, solutions = root / "problems" / name, root / "solutions" / name
        problem.mkdir(parents=True)
        solutions.mkdir(parents=True)
        (problem / "reference.py").write_text(_ADD_ONE.format(name="Model", blocks=blocks, extra=0))
        (problem / "problem.yaml").write_text("stress: false\ntrials: 1\n")  # they leave timing as it is
        for copy in range(copies):
            (solutions / f"copy{copy}.py").write_text(
                _ADD_ONE.format(name="ModelNew", blocks=blocks, extra=extra)
            )
    for name, solution in _BUNDLED.items():
        shutil.copytree(ROOT / "problems" / name, root / "problems" / name)
        shutil.copy(ROOT / "solutions" / name / f"{solution}.py", root / "problems" / name)


def spreads(rows: list[Row]) -> dict[str, Any]:
    """For each bundled case, the range of its speedups as a share of their median."""
    cases = defaultdict(list)
    for row in rows:
        if row["problem"] in _BUNDLED and row["speedup"]:
            cases[f"{row['problem']} {row['case']}"].append(row)
    found = {}
    for name, group in cases.items():
        speedups = [row["speedup"] for row in group]
        centre = statistics.median(speedups)
        found[name] = {
            "time_us": statistics.median(row["time_us"] for row in group),
            "speedup": centre,
            "range_percent": 100 * (max(speedups) - min(speedups)) / centre,
            "furthest_percent": 100 * max(abs(each / centre - 1) for each in speedups),
        }
    return found


def cupti_us(call: Callable[[], object]) -> float:
    import torch

    flush = torch.zeros(3 * torch.cuda.get_device_properties(0).L2_cache_size // 4, device="cuda")
    call()
    times = []
    for _ in range(_PROFILED_CALLS):
        flush.sum()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        times.append(sum(event.device_time_total for event in profile.key_averages()))
    return float(statistics.median(times))


def against_cupti(root: Path, rows: list[Row]) -> dict[str, Any]:
    import torch

    from harness.runtime.models import Setup
    from harness.runtime.timer import Calls, Timer

    torch.set_grad_enabled(False)
    floor = statistics.median(Timer(lambda: None, [], "cuda", False).sample(Calls(50), 100).on_time_us)
    found: dict[str, Any] = {"empty_call_us": floor}
    cases = defaultdict(list)
    for row in filter(lambda row: row["time_us"], rows):
        cases[row["problem"], row["case"]].append(row)
    for (name, case_name), group in cases.items():
        problem = Workspace(root, {}, {}).problem(name)
        case = next(case for case in problem.cases if case.name == case_name)
        setup = Setup(str(problem.reference), case.variables, case.dtype, "cuda", 0, "train")
        module = setup.load_reference()
        inputs = setup.make_inputs(module, 0)
        models = {"reference_time_us": module.Model, "time_us": runpy.run_path(group[0]["file"])["ModelNew"]}
        for field, model_class in models.items():
            if (ours := statistics.median(row[field] for row in group)) >= _LONG_US:
                model = setup.make_model(module, model_class)
                theirs = cupti_us(lambda: model(*inputs))  # noqa: B023
                found[f"{name} {case_name} {field}"] = {
                    "ours": ours,
                    "cupti": theirs,
                    "agrees": abs(ours - theirs) <= 0.03 * theirs + floor,
                }
    return found


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=[*_PAIRS, *_BUNDLED], default=[], help="these problems")
    args = parser.parse_args()
    work, deadline = begin(args)
    root = work / "workspace"
    write_workspace(root, args.copies)
    rows: list[Row] = []
    for number in range(args.runs):
        run = work / f"run{number}"
        ended = evaluate(
            ["run", *args.only, "--root", root, "--device", "cuda"], run, work / "cache", deadline
        )
        if (results := run / "results.jsonl").exists():
            rows += map(json.loads, results.read_text().splitlines())
        if ended.code is None:
            break
    summary: dict[str, Any] = {}
    for name, (_, _, right) in _PAIRS.items():
        own = [row for row in rows if row["problem"] == name]
        speedups = sorted(row["speedup"] for row in own if row["speedup"])
        summary[name] = {
            "right": sum(row["verdict"] == right for row in own),
            "of": len(own),
            "verdicts": dict(Counter(row["verdict"] for row in own)),
            "speedups_percent": [100 * each for each in speedups[:1] + speedups[-1:]],
        }
    summary |= spreads(rows)
    report(summary, {}, args.out)  # kept, whatever becomes of the profiler
    print()
    report(summary | against_cupti(root, rows), {"rows": rows}, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
