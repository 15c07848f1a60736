"""The verdict of a set's own harness on a row, beside ours."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from harness.core import kernelbench
from harness.core.records import Case, Problem
from harness.core.result import BUSY, Status

Fields = Mapping[str, Any]
_ZEROING = "its time includes zeroing its outputs, since it got no time without that"


def lenient_fields(
    strict: Fields, case: Case, problem: Problem, judge_again: Callable[[Problem], Fields]
) -> dict[str, Any]:
    """The row is judged again under the set's rules only where they could decide otherwise."""
    if not (problem.lenient or problem.settings.protocol == kernelbench.PROTOCOL):
        return {}
    row, status, settings = strict, Status(strict["status"]), problem.settings
    tolerance = kernelbench.TOLERANCES.get(case.dtype or "float32", 0.0)
    is_open = status is Status.INCORRECT or strict.get("reason") == "unknown_origin"
    in_doubt = is_open or (strict.get("max_abs_error") or 0) > tolerance
    timed, lenient = strict, replace(problem, settings=kernelbench.lenient(settings))
    if settings.protocol == kernelbench.PROTOCOL:
        timed = _without_zeroing(row, problem, judge_again)
    elif problem.has_own_rule and status.may_be_timed:
        row = judge_again(replace(lenient, settings=replace(lenient.settings, timing=False)))
    elif in_doubt:
        row = judge_again(lenient)
        timed = _without_zeroing(row, lenient, judge_again)
    status = Status(row["status"])
    # KernelBench has given its verdict before it times.
    if status.may_be_timed or (status.failed and row.get("phase") == "timing"):
        times = {"lenient_time_us": timed.get("time_us"), "lenient_speedup": timed.get("speedup")}
        if timed is not strict and timed.get("warning"):
            times["warning"] = "; ".join(
                filter(None, [strict.get("warning"), f"lenient: {timed['warning']}"])
            )
        if timed.get("ruled_out") == BUSY:  # so that resuming tries again
            times["ruled_out"] = BUSY
        return {"lenient": kernelbench.CORRECT, **times}
    if not status.failed:
        return {}
    # KernelBench calls a file compiled once it has been imported.
    return {"lenient": kernelbench.NOT_COMPILED if row.get("phase") == "import" else kernelbench.INCORRECT}


def _without_zeroing(row: Fields, problem: Problem, judge_again: Callable[[Problem], Fields]) -> Fields:
    """A set that zeroes a solution's outputs does not time that."""
    if not (problem.zeroes_outputs and row.get("time_us")):
        return row
    timed = judge_again(replace(problem, zeroes_outputs=False))
    why = timed.get("warning") or timed.get("message")
    if timed.get("time_us"):
        return timed
    return {**row, "warning": f"{_ZEROING} ({why})", "ruled_out": timed.get("ruled_out")}
