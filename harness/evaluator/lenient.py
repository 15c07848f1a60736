"""The verdict of a set's own harness on a row, beside ours."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from harness.core import kernelbench
from harness.core.records import Case, Problem
from harness.core.result import Status
from harness.core.settings import Settings

Fields = Mapping[str, Any]


def lenient_fields(
    strict: Fields, case: Case, problem: Problem, judge_again: Callable[[Settings], Fields]
) -> dict[str, Any]:
    """The row is judged again under the set's rules only where they could decide otherwise."""
    if not (problem.lenient or problem.settings.protocol == kernelbench.PROTOCOL):
        return {}
    row, status, settings = strict, Status(strict["status"]), problem.settings
    tolerance = kernelbench.TOLERANCES.get(case.dtype or "float32", 0.0)
    is_open = status is Status.INCORRECT or strict.get("reason") == "unknown_origin"
    in_doubt = is_open or (strict.get("max_abs_error") or 0) > tolerance
    timed = strict
    if settings.protocol != kernelbench.PROTOCOL:
        if problem.has_own_rule and status.may_be_timed:
            row = judge_again(replace(kernelbench.lenient(settings), timing=False))
        elif in_doubt:
            row = timed = judge_again(kernelbench.lenient(settings))
        status = Status(row["status"])
    # KernelBench has given its verdict before it times.
    if status.may_be_timed or (status.failed and row.get("phase") == "timing"):
        times = {"lenient_time_us": timed.get("time_us"), "lenient_speedup": timed.get("speedup")}
        return {"lenient": kernelbench.CORRECT, **times}
    if not status.failed:
        return {}
    # KernelBench calls a file compiled once it has been imported.
    return {"lenient": kernelbench.NOT_COMPILED if row.get("phase") == "import" else kernelbench.INCORRECT}
