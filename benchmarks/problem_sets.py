"""How many problems of another set load and run: `python benchmarks/problem_sets.py FOLDER --device cuda`.

Each reference runs once, on its smallest case, and must pass its own check. It runs in this process,
unconfined, so name only a set that you trust.
"""

import contextlib
import math
import sys
from collections import Counter

import torch
from _common import make_parser, report

from harness.core.records import Candidate, Case, Problem
from harness.core.result import Finding, Status
from harness.evaluator.job import Job
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace
from harness.judge.own_check import require_soundness
from harness.judge.reference import Reference
from harness.judge.trials import Trial
from harness.runtime.fake_gpu import fake_cuda
from harness.runtime.models import Setup
from harness.runtime.trees import tensors_in


def size(case: Case) -> int:
    sizes = (value for name, value in case.variables.items() if name not in ("seed", "workload"))
    return math.prod(value for value in sizes if type(value) is int and value)


def count_elements(setup: Setup) -> int:
    """0 where the inputs cannot be made without values."""
    with contextlib.suppress(Exception), fake_cuda("meta", (9, 0)):
        return sum(each.numel() for each in tensors_in(setup.make_inputs(setup.load_reference(), 0)))
    return 0


def outcome(problem: Problem, device: str, most_elements: float) -> tuple[str, str]:
    if not (cases := [case for case in problem.cases if not case.unmet]):
        return "skipped", problem.cases[0].unmet or ""
    job = Job(Candidate(problem, "none", problem.reference), [case := min(cases, key=size)])
    if count_elements(Setup.of(job.setup(case, "meta"))) > most_elements:
        return "not tried", "too large"
    try:
        reference = Reference(Setup.of(job.setup(case, device)), problem.settings, 0)
        require_soundness(reference.expect(Trial(problem.settings.seed)), reference)
    except Finding as finding:
        if finding.status is not Status.SKIPPED:
            return "failed", finding.message
        return "needs a GPU" if finding.reason == "no_gpu" else "needs another GPU", finding.message
    return "ran", ""


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--most-elements", type=float, default=math.inf, help="of a case's inputs")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    workspace, found = Workspace(None, {}, {}, tree=Tree(args.folder)), {}
    for name in workspace.problem_names():
        found[name] = outcome(workspace.problem(name), args.device, args.most_elements)
        print(name, *found[name], sep=": ", flush=True)
    counts = Counter(kind for kind, _ in found.values())
    report({"problems": len(found), **counts}, {"outcomes": found}, args.out)
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
