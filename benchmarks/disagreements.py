"""Where a run and KernelBench disagree: `python benchmarks/disagreements.py RUN VERDICTS.json`.

VERDICTS.json is the --out of throughput.py, or a list of {problem, solution, published}, where
`published` is KernelBench's verdict: correct, incorrect or not_compiled. They disagree on a file when
one side passes it and the other fails it. Files on which either side has no verdict are counted apart.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from _common import Row, read_rows

from harness.core.result import Result, Status

_NO_VERDICT = (None, "out_of_memory")
_MESSAGE_CHARACTERS = 400

Groups = dict[str, dict[str, dict[str, Any]]]


def read_verdicts(path: Path) -> dict[str, Row]:
    """KernelBench's verdict, and its message if there is one, by problem/solution."""
    loaded = json.loads(path.read_text())
    if isinstance(loaded, list):
        return {f"{each['problem']}/{each['solution']}": {"verdict": each["published"]} for each in loaded}
    return {name: {"verdict": row["verdict"]} | row for name, row in loaded["details"]["kernelbench"].items()}


def join(ours: dict[str, Row], theirs: dict[str, Row]) -> tuple[int, Groups, Groups]:
    """How many files agree, and by cause those that disagree and those that cannot be compared."""
    agreed = 0
    differing: Groups = defaultdict(dict)
    undecided: Groups = defaultdict(dict)
    for name in sorted(ours.keys() | theirs.keys()):
        other = theirs.get(name, {"verdict": None})
        if name not in ours:
            undecided["not in the run"][name] = {}
            continue
        result = Result.from_dict(ours[name])
        cause = "/".join(filter(None, [result.status.value, result.reason]))
        found = {"ours": result.message, "flaw": result.problem_flaw, "kernelbench": other.get("message")}
        found = {side: text for side, text in found.items() if text}
        if not (result.status is Status.PASS or result.status.failed):
            undecided[f"ours {cause}"][name] = found
        elif other["verdict"] in _NO_VERDICT:
            undecided[f"KernelBench {other['verdict'] or 'has no verdict'}"][name] = {}
        elif result.failed == (other["verdict"] != "correct"):
            agreed += 1
        else:
            differing[f"ours {cause}, KernelBench {other['verdict']}"][name] = found
    return agreed, differing, undecided


def show(title: str, groups: Groups, name_all: bool) -> None:
    print(f"{title}: {sum(map(len, groups.values()))}")
    for cause, files in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        print(f"  {len(files)} {cause}")
        for name, messages in files.items():
            if messages or name_all:
                print(f"      {name}")
            for side, text in messages.items():
                print(f"          {side}: {' '.join(text.split())[:_MESSAGE_CHARACTERS]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("verdicts", type=Path)
    parser.add_argument("--out", type=Path, help="write the groups, with whole messages, to this JSON file")
    args = parser.parse_args()
    if not (ours := read_rows(args.run)):
        parser.error(f"{args.run} holds no results; name the folder that has results.jsonl")
    try:
        theirs = read_verdicts(args.verdicts)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.verdicts} holds no verdicts ({error!r}); --help says what it should hold")
    agreed, differing, undecided = join(ours, theirs)
    print(f"Agree: {agreed}")
    show("Disagree", differing, name_all=True)
    show("Not compared", undecided, name_all=False)
    if args.out:
        groups = {"agree": agreed, "disagree": differing, "not_compared": undecided}
        args.out.write_text(json.dumps(groups, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
