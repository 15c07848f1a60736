"""Do the checks catch small faults? `python benchmarks/mutants.py --out mutants.json`, on a GPU.

A mutant is a bundled GPU solution with one line altered. It is judged on a single case that calls it on
a few small shapes, which between them reach each kernel, loop and tail. The unaltered solutions are
judged too and must pass. A mutant that passes is a survivor: it is equivalent, or a check is missing.
"""

import hashlib
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from _common import ROOT, Row, begin, evaluate, make_parser, read_rows, report, unused

from harness.system.paths import cache_root

SHAPES = {
    # The second has more elements than a bounded grid has threads.
    "masked_row_broadcast": [(18, 44), (48001, 44)],
    # 16-byte loads in one warp; 4-byte loads in many warps, several times round the loop; a row in parts.
    "row_sum": [(5, 300), (257, 8197), (3, 40001)],
    # Two, four and eight packs a thread, a row that is split among blocks, and one too long for that.
    "softmax": [(7, 1000), (67, 781), (257, 4100), (33, 33001), (2, 1200001)],
}

_LIMIT = r"(count|cols|COLS|packs|HELD|IN_FLIGHT)\b"
_STRIDE = r"(packs|cols|COLS|THREADS|BLOCK|blockDim\.x)\b"
# A pattern and its replacement. None alters a loop so that it cannot end, which would cost a timeout.
ALTERATIONS = {
    "bound": [
        (r"(?<!\bk) < ", " <= "),
        (rf" < {_LIMIT}", r" < \1 - 1"),
        (" >= ", " > "),
        (r"if \(i >= count\) return;", ""),
        (r"if \(i < packs\) ", ""),
        (r" \+ (THREADS|32 \* HELD) - 1\)", ")"),
        (r"triton\.cdiv\((\w+), (\w+)\)", r"\1 // \2"),
        (r"\brange\(0,", "range(1,"),
        (r"\brange\(0, COLS", "range(0, COLS - COLS % BLOCK"),
        (r"\bk = 0", "k = 1"),
    ],
    "stride": [
        (rf" \* {_STRIDE}", r" * (\1 - 1)"),
        (rf" \* {_STRIDE}", r" * (\1 + 1)"),
        (r" \+= (stride|col_step|THREADS|MAX_THREADS)\b", r" += 2 * \1"),
        (r" % (cols|COLS)\b", r" % (\1 - 1)"),
        (r"\[(i|col|lane)\]", r"[\1 + 1]"),
        (r" \+ (lanes|col|row|i)(?=[,)])", r" + \1 + 1"),
    ],
    "mask": [
        (r', mask=(inside|col < COLS)(, other=(0\.0|-float\("inf"\)))?', ""),
        (r"other=0\.0", "other=1.0"),
        (r'other=-float\("inf"\)', "other=0.0"),
        (r"\b(mask\[col\]|masked\[col\]|masked) \?", r"!\1 ?"),
        (r"tl\.load\(mask \+ col\)", r"\g<0> == 0"),
    ],
    "constant": [
        (r"\b0\.0f", "1.0f"),
        (r"\b1\.0(?=f? /)", "1.001"),
        ("-INFINITY", "0.0f"),
        (r'(?<=, )-float\("inf"\)', "0.0"),
        ("step = 16", "step = 8"),
        (r"(?<=x [/%] )32\b", "16"),
        (r"\b(value|masked|first|own)\.[yw]\b", r"\1.x"),
    ],
    "operator": [
        (r" \+ ", " - "),
        (r" - (?=largest|tl\.max)", " + "),
        (r" - (largest|tl\.max\(row, axis=0\))", ""),
        (r"\b(total|sums|value) [+*]= ", r"\1 = "),
        (r" \* scale", " / scale"),
        (r"\b(f|tl\.)max", r"\1min"),
        ("__expf", "exp2f"),
        (r"tl\.exp\(", "tl.exp2("),
    ],
    "barrier": [(r"__syncthreads\(\);", "")],
}
# Lines that only check arguments, choose between right kernels or size a block, or that no shape reaches.
_LEFT_ALONE = re.compile(
    r"^\s*(#|//)|TORCH_CHECK|align|packs <= \d|while \(warps|needed < |__shared__|launch<float, "
)
_KERNELS = re.compile(r'^CUDA_SOURCE = r""".*?^"""|^@triton\.jit.*?\n\n\n|^ +\w+\[\(.*?$', re.M | re.S)

_ON_EACH_SHAPE = """

Single = {name}


class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.single = Single()

    def forward(self, *matrices):
        return [self.single(x) for x in matrices]
"""
_INPUTS = "\n\ndef get_inputs():\n    return [torch.randn(shape) for shape in {shapes}]\n"


@dataclass(frozen=True)
class Mutant:
    problem: str
    name: str
    kind: str
    source: str
    diff: str

    @property
    def key(self) -> str:
        return f"{self.problem}/{self.name}"


def solutions() -> list[Path]:
    folders = (ROOT / "solutions" / problem for problem in SHAPES)
    return [path for each in folders for path in sorted(each.glob("*.py")) if not path.stem.startswith("cpp")]


def altered(line: str) -> Iterator[tuple[str, str]]:
    """Each kind of fault that fits the line, and the line with it."""
    code = "" if _LEFT_ALONE.search(line) else line.partition("  // ")[0]
    for kind, alterations in ALTERATIONS.items():
        for pattern, replacement in alterations:
            for found in re.finditer(pattern, code):
                yield kind, code[: found.start()] + found.expand(replacement) + code[found.end() :]


def mutants_of(path: Path) -> Iterator[Mutant]:
    """A name follows from the alteration, so it means the same under every seed."""
    text = path.read_text()
    lines = text.split("\n")
    for kernel in _KERNELS.finditer(text):
        for at in range(text.count("\n", 0, kernel.start()), text.count("\n", 0, kernel.end()) + 1):
            for kind, line in altered(lines[at]):
                name = f"{path.stem}_{at + 1}_{kind}_{hashlib.sha256(line.encode()).hexdigest()[:4]}"
                source = "\n".join([*lines[:at], line, *lines[at + 1 :]])
                yield Mutant(path.parent.name, name, kind, source, f"{lines[at].strip()}  =>  {line.strip()}")


def draw(mutants: Sequence[Mutant], count: int, seed: int) -> list[Mutant]:
    """There are few barriers, so every draw drops each of them."""
    shuffled = random.Random(seed).sample(mutants, len(mutants))
    return sorted(shuffled, key=lambda mutant: mutant.kind != "barrier")[:count]


def unaltered(path: Path) -> Mutant:
    return Mutant(path.parent.name, f"as_bundled_{path.stem}", "", path.read_text(), "")


def write_workspace(root: Path, mutants: Sequence[Mutant]) -> None:
    for problem in {mutant.problem for mutant in mutants}:
        for folder in ("problems", "solutions"):
            (root / folder / problem).mkdir(parents=True)
        reference = (ROOT / "problems" / problem / "reference.py").read_text()
        reference += _ON_EACH_SHAPE.format(name="Model") + _INPUTS.format(shapes=SHAPES[problem])
        (root / "problems" / problem / "reference.py").write_text(reference)
    for mutant in mutants:
        source = mutant.source + _ON_EACH_SHAPE.format(name="ModelNew")
        (root / "solutions" / f"{mutant.key}.py").write_text(source)


def outcome(row: Row | None) -> str:
    return "/".join(filter(None, [row["status"], row["reason"]])) if row else "not_judged"


def summarise(mutants: Sequence[Mutant], rows: dict[str, Row]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A mutant that did not compile or run says nothing about the checks, and is not counted as caught."""
    status = {mutant.key: rows.get(mutant.key, {}).get("status", "not_judged") for mutant in mutants}
    catches = ("incorrect", "fragile", "runtime_error", "crash", "timeout")
    caught = [mutant for mutant in mutants if status[mutant.key] in catches]
    survivors = [mutant for mutant in mutants if status[mutant.key] == "pass"]
    summary = {
        "mutants": len(mutants),
        "caught": len(caught),
        "survived": len(survivors),
        "by_status": dict(Counter(status.values()).most_common()),
        "caught_by": dict(Counter(outcome(rows[mutant.key]) for mutant in caught).most_common()),
        "survivors_by_kind": dict(Counter(mutant.kind for mutant in survivors).most_common()),
    }
    others = [mutant for mutant in mutants if mutant not in survivors]
    return summary, {
        "survivors": {mutant.name: mutant.diff for mutant in survivors},
        "others": {mutant.name: f"{outcome(rows.get(mutant.key))}: {mutant.diff}" for mutant in others},
    }


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the mutants; default 0")
    parser.add_argument("--count", type=int, default=210, help="default 210")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="judge these mutants instead")
    parser.add_argument("--sanitize", action="store_true", help="under compute-sanitizer, which is slow")
    parser.add_argument("--list", action="store_true", help="print the mutants, and judge nothing")
    args = parser.parse_args()
    known = {mutant.name: mutant for path in solutions() for mutant in mutants_of(path)}
    if unknown := sorted(set(args.only or ()) - known.keys()):
        parser.error(f"no mutant is called {', '.join(unknown)}; --list --count {len(known)} names them all")
    if args.count < 1:
        parser.error("--count must be at least 1")
    names = args.only or [mutant.name for mutant in draw(list(known.values()), args.count, args.seed)]
    mutants = [mutant for name, mutant in known.items() if name in names]
    if args.list:
        print("\n".join(f"{mutant.name}: {mutant.diff}" for mutant in mutants))
        return 0

    work, deadline = begin(args)
    controls = [unaltered(path) for path in solutions() if any(name.startswith(path.stem) for name in names)]
    write_workspace(unused(work / "workspace"), controls + mutants)
    config = work / "config.yaml"
    settings = {"timing": False, "sanitize": args.sanitize, "timeout": 120 if args.sanitize else 10}
    config.write_text(json.dumps(settings))
    arguments: list[str | Path] = ["run", "--root", work / "workspace", "--config", config]
    ended = evaluate(arguments, work / "run", cache_root(), deadline)

    rows = read_rows(work / "run")
    summary, details = summarise(mutants, rows)
    outcomes = {control.name: outcome(rows.get(control.key)) for control in controls}
    unproven = {name: found for name, found in outcomes.items() if found.partition("/")[0] != "pass"}
    summary |= {"unaltered_but_not_passed": unproven, "seed": args.seed, "seconds": ended.seconds}
    for name, diff in details["survivors"].items():
        print(f"survived {name}: {diff}")
    report(summary, details, args.out)
    return int(bool(unproven))


if __name__ == "__main__":
    sys.exit(main())
