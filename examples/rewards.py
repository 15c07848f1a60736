"""Turns results into rewards for a training loop.

    python examples/rewards.py REFERENCE ANSWER... [--url http://127.0.0.1:8177]

The answers stand in for a policy's samples on one prompt. With --url a service judges them, and the token
comes from KERNELGAUGE_TOKEN.
"""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from harness import Client, Result, Status, feedback

# Partial credit, so that a policy that is not right yet still has a slope to climb.
_CREDIT = {Status.INCORRECT: 0.1, Status.FRAGILE: 0.3}
_MOST_DOUBLINGS = 3


def row_reward(row: Result) -> float | None:
    """None where the row says nothing about the answer, so that no policy learns from a broken machine."""
    if row.problem_flaw or not (row.scored or row.status.failed):
        return None  # harness_error, problem_error, skipped, built, or a problem that anything passes
    if not row.scored:
        return _CREDIT.get(row.status, 0.0)  # fragile and torch_only rows have times, but earn none by them
    if row.verdict != "faster" or not row.speedup_low:
        return 1.0
    # The interval's low end, so that noise earns nothing.
    return 1.0 + min(max(math.log2(row.speedup_low), 0.0), _MOST_DOUBLINGS)


def reward(results: Sequence[Result]) -> float | None:
    """An answer is as good as its worst case. One that failed a case has failed, whatever the others say."""
    rewards = [row_reward(row) for row in results]
    known = [each for each in rewards if each is not None]
    return min(known) if known and (None not in rewards or min(known) < 1) else None


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Against the group's mean. A sample with no reward neither moves the mean nor gets a gradient."""
    mean = statistics.fmean([each for each in rewards if each is not None] or [0.0])
    return [0.0 if each is None else each - mean for each in rewards]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("reference", type=Path)
    parser.add_argument("answers", type=Path, nargs="+")
    parser.add_argument("--url")
    args = parser.parse_args()
    reference = args.reference.read_text()
    samples = ((reference, path.read_text(errors="replace")) for path in args.answers)
    with Client(args.url) as client:
        judged = dict(client.evaluate_many(samples))
    rewards = [reward(judged[index]) for index in range(len(judged))]
    for index, advantage in enumerate(advantages(rewards)):
        worst = min(judged[index], key=lambda row: row_reward(row) or 0.0)
        line = {"answer": str(args.answers[index]), "reward": rewards[index], "advantage": advantage}
        print(json.dumps(line | {"next_prompt": feedback(worst)}))


if __name__ == "__main__":
    main()
