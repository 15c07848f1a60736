"""SOL-ExecBench's score: 0.5 for a call as fast as the baseline, and 1 for one at the hardware's limit."""

from typing import Any


def sol_score(row: Any) -> float | None:
    """`row` has a Result's fields. The baseline is what its speedup is over, and the limit is its ceiling.

    None where the limit is not known: a row has no `bound` if arithmetic that was not counted may set it.
    """
    if not (row.bound and row.time_us and row.speedup and row.ceiling_share):
        return None
    # In units of the row's time. The ceiling is measured, so a call can pass it.
    baseline, limit = row.speedup, row.ceiling_share
    if limit >= 1:
        return 1.0
    return float(f"{1 / (1 + (1 - limit) / (baseline - limit)):.6g}") if baseline > limit else 0.0
