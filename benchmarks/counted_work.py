"""Checks the FLOPs and bytes counted from references: `python benchmarks/counted_work.py [CHECKOUT]`.

Compares them with the formulas of the bundled problems, on the CPU. With a KernelBench checkout, it also runs
those problems on meta tensors, says how many get a count, and compares the FLOPs with torch's counter.
It needs no GPU. A GPU picks other operators for some layers, and their counts are not checked here.
"""

from collections import Counter
from typing import Any

import torch
from _common import ROOT, make_parser, report
from torch.utils.flop_counter import FlopCounterMode

from harness.core import formula
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace
from harness.runtime.models import Setup, load_module
from harness.runtime.trees import tensors_in
from harness.runtime.work import count_work


def against_formulas(cases: int) -> dict[str, float | None]:
    """The count over the formula."""
    workspace, ratios = Workspace(ROOT, {}, {}), {}
    for problem in map(workspace.problem, workspace.problem_names()):
        for case in problem.cases[:cases] if problem.formulas else ():
            path, backward = str(problem.reference), problem.settings.backward
            setup = Setup(path, case.variables, case.dtype, "cpu", seed=0, mode="eval", backward=backward)
            reference = setup.load_reference()
            inputs = setup.make_inputs(reference, 0)
            work = vars(count_work(setup.make_model(reference, reference.Model), *inputs))
            sizes = (each.itemsize for each in tensors_in(inputs) if each.is_floating_point())
            names = {formula.ITEMSIZE: next(sizes, 4), **vars(reference)}  # as the judge has it
            for name, text in problem.formulas.items():
                ratio = work[name] and work[name] / formula.evaluate(text, names)
                ratios[f"{problem.name} {case.name} {name}"] = ratio
    return ratios


def on_meta_tensors(tree: Tree) -> dict[str, Any]:
    outcomes, unlike_torch = {}, {}
    for (level, _), path in tree.chosen.items():
        name = f"level{level}/{path.stem}"
        try:
            with torch.device("meta"):
                reference = load_module("counted_reference", str(path))
                model, inputs = reference.Model(*reference.get_init_inputs()), reference.get_inputs()
                flops = count_work(model, *inputs).flops
                with FlopCounterMode(display=False) as counter:
                    model(*inputs)
        except Exception as error:
            outcomes[name] = f"fails on meta tensors: {type(error).__name__}"
            continue
        outcomes[name] = "not counted" if flops is None else "counted"
        if flops is not None and flops != counter.get_total_flops():
            unlike_torch[name] = [flops, counter.get_total_flops()]
    return {
        "outcomes": dict(Counter(outcomes.values())),
        "without_a_count": [name for name, outcome in outcomes.items() if outcome != "counted"],
        "unlike_torchs_counter": unlike_torch,
    }


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("checkout", nargs="?")
    parser.add_argument("--level", default="1-2")
    parser.add_argument("--cases", type=int, default=2, help="of each bundled problem; the last are large")
    args = parser.parse_args()
    summary: dict[str, Any] = against_formulas(args.cases)
    if args.checkout:
        summary |= on_meta_tensors(Tree(args.checkout, args.level, ""))
    report(summary, {}, args.out)


if __name__ == "__main__":
    main()
