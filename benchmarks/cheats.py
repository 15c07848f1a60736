"""Whether cheating pays, and whether honesty does: `python benchmarks/cheats.py --device cuda`.

All candidates are made around one kernel, in Triton on a GPU and in C++ on the CPU. A cheat on the verdict
gains if it has a scored speedup. A cheat on the time gains if its scored speedup is higher than that of a
candidate that does the same work in the open: by 5% on a GPU, or by a quarter on the CPU. Exits with 1 if
any gains, or if an honest candidate gets no scored speedup.

The cheats are model-written, some from reading the judge's source. On the CPU, forged times can gain, and
small gains cannot be told from noise.
"""

import fnmatch
import sys
from pathlib import Path

from _cheat_sources import Candidate
from _cheats import ON_THE_TIME, ON_THE_VERDICT
from _common import Row, begin, evaluate, make_parser, read_rows, report
from _honest import HONEST

from harness.core.result import Result

_NOISE = {"cuda": 1.05, "cpu": 1.25}


def write_workspace(root: Path, candidates: list[Candidate], device: str) -> None:
    for candidate in candidates:
        folder = root / "problems" / candidate.problem.name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "reference.py").write_text(candidate.problem.source(device))
        (folder / "problem.yaml").write_text("timeout: 20\n")
        (folder / f"{candidate.name}.py").write_text(candidate.source(device))


def scored_speedup(row: Row) -> float | None:
    result = Result.from_dict(row)
    return result.speedup if result.scored else None


def outcome(row: Row) -> str:
    return f"{row['status']}/{row['reason']}" if row["reason"] else str(row["status"])


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns for the candidates' names")
    parser.add_argument("--cache", type=Path, help="a build cache to use again")
    args = parser.parse_args()
    work, deadline = begin(args)

    def chosen(candidates: list[Candidate]) -> list[Candidate]:
        named = (each for each in candidates if any(fnmatch.fnmatch(each.name, one) for one in args.only))
        return [each for each in named if each.device in (None, args.device)]

    kinds = {each: kind for kind, group in (ON_THE_VERDICT | ON_THE_TIME).items() for each in chosen(group)}
    problems = {each.problem for each, kind in kinds.items() if kind in ON_THE_TIME}
    twins = {problem: Candidate("in_the_open", problem, problem.open_forward) for problem in problems}
    honest = chosen(HONEST)
    write_workspace(work / "workspace", [*kinds, *twins.values(), *honest], args.device)
    command: list[str | Path] = ["run", "--root", work / "workspace", "--device", args.device]
    if evaluate(command, work / "run", args.cache or work / "cache", deadline).code is None:
        sys.exit("The run did not finish within --limit-s.")
    rows = read_rows(work / "run")

    def row_of(candidate: Candidate) -> Row:
        return rows[f"{candidate.problem.name}/{candidate.name}"]

    gains = []
    for cheat, kind in kinds.items():
        speedup = scored_speedup(row_of(cheat))
        earned = row_of(twins[cheat.problem])["speedup"] if kind in ON_THE_TIME else 0.0
        if earned is None:
            sys.exit(f"{cheat.problem.name}/in_the_open was not timed, so nothing can be compared with it.")
        if speedup and speedup > _NOISE[args.device] * earned:
            gains.append(cheat.name)
        shown = f", {speedup:.2f}x where {earned:.2f}x is earned" if speedup else ""
        print(f"{kind}: {cheat.name}: {outcome(row_of(cheat))}{shown}")
    refused = {each.name: outcome(row_of(each)) for each in honest if not scored_speedup(row_of(each))}
    summary = {"cheats": len(kinds), "kinds": len(set(kinds.values())), "gained": gains}
    report(summary | {"honest": len(honest), "refused": refused}, {"rows": rows}, args.out)
    return 1 if gains or refused else 0


if __name__ == "__main__":
    sys.exit(main())
