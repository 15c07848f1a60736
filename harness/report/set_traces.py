"""Rows as traces, the result format of SOL-ExecBench and FlashInfer Trace."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.result import Result, Status
from harness.core.version import __version__
from harness.formats import definitions, solution_json
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace
from harness.results.load import require_results, results_file
from harness.results.run_folder import RESULT_FILES, stored_record

_PASSED, _NUMERICAL = "PASSED", "INCORRECT_NUMERICAL"
_BY_REASON = {"shape": "INCORRECT_SHAPE", "structure": "INCORRECT_SHAPE", "dtype": "INCORRECT_DTYPE"}
_BY_STATUS = {Status.COMPILE_ERROR: "COMPILE_ERROR", Status.TIMEOUT: "TIMEOUT", Status.INCORRECT: _NUMERICAL}


@dataclass(frozen=True)
class Traces:
    """`left_out` counts the rows that have no trace, by the cause."""

    traces: list[dict[str, Any]]
    left_out: Counter[str]


def traces_of(run: Path, tree: Tree | None) -> Traces:
    """A trace repeats its workload, so the problems are read again: from `tree`, or where they were."""
    rows = [row for row in require_results(run) if row.role == "candidate"]
    file = results_file(run)
    record = stored_record(file.parent) if file.name in RESULT_FILES else {}
    written = datetime.fromtimestamp(file.stat().st_mtime, UTC).isoformat(timespec="seconds")
    subjects = dict(_subjects(_references(record, tree, run), {row.problem for row in rows}))
    name_of = cache(solution_json.name_of)
    found = Traces([], Counter())
    for row in rows:
        if not (subject := subjects.get((row.problem, row.problem_hash, row.case))):
            found.left_out["no workload is as it was then; --problems says where they are"] += 1
        elif not (status := _status(row)):
            found.left_out["no verdict"] += 1
        elif status == _PASSED and not (row.lenient_time_us or row.time_us):
            found.left_out["right, but not timed"] += 1  # their schemas would read it as a time of 0
        else:
            solution = (row.file and name_of(Path(row.file))) or row.solution
            evaluation = _evaluation(row, status) | {"timestamp": str(record.get("ended") or written)}
            found.traces.append(subject | {"solution": solution, "evaluation": evaluation})
    return found


def _references(record: Mapping[str, Any], tree: Tree | None, run: Path) -> Mapping[str, Path]:
    match record:
        case _ if tree:
            return tree.references
        case {"command": {"reference": str(path)}} if definitions.FORMAT.find_reference(Path(path)):
            return {definitions.FORMAT.problem_name(Path(path)): Path(path)}
        case {"command": {"tree": {"path": str(path)}}} if Path(path).is_dir():
            return Tree(path).references
    message = f"{run} does not lead to problems of SOL-ExecBench or FlashInfer Trace."
    raise UsageError(message, "If it was run on such problems, say where they are with --problems.")


def _subjects(
    references: Mapping[str, Path], wanted: set[str]
) -> Iterator[tuple[tuple[str, str | None, str], dict[str, Any]]]:
    """The definition and the workload of each case, by a row's problem, problem_hash and case."""
    workspace = Workspace(None, {}, {})
    for name, path in references.items():
        if name in wanted and definitions.FORMAT.find_reference(path):
            problem, workloads = workspace.problem_at(path), definitions.published_workloads(path)
            for case, workload in zip(problem.cases, workloads, strict=False):  # with none, it has one case
                yield (
                    (name, problem.content_hash, case.name),
                    {"definition": problem.name, "workload": workload},
                )


def _status(row: Result) -> str | None:
    """By the set's own rule, if the row has that verdict. There a fault in timing is a failure too."""
    is_right = row.lenient == kernelbench.CORRECT if row.lenient else row.status.may_be_timed
    if is_right and not (row.phase == "timing" and not row.status.may_be_timed and not row.lenient_time_us):
        return _PASSED
    if row.status.may_be_timed:  # right by our rule alone
        return _NUMERICAL
    if row.status is Status.INCORRECT and row.reason in _BY_REASON:
        return _BY_REASON[row.reason]
    return _BY_STATUS.get(row.status, "RUNTIME_ERROR") if row.status.failed else None


def _evaluation(row: Result, status: str) -> dict[str, Any]:
    libraries = dict(each.partition("=")[::2] for each in (row.versions or "").split())
    verdict = f"{row.status} ({row.reason})" if row.reason else row.status
    evaluation: dict[str, Any] = {
        "status": status,
        "environment": {
            "hardware": row.device_name or row.device,
            "libs": libraries | {"kernelgauge": __version__},
        },
        "log": ": ".join(filter(None, ["kernelgauge", verdict, row.message])),
    }
    if status in (_PASSED, _NUMERICAL):
        error = {} if row.max_abs_error is None else {"max_absolute_error": row.max_abs_error}
        evaluation["correctness"] = error | {"extra": {"kernelgauge_status": row.status.value}}
    if status == _PASSED and (time_us := row.lenient_time_us or row.time_us):
        evaluation["performance"] = {"latency_ms": time_us / 1e3}
        if speedup := row.lenient_speedup or row.speedup:
            evaluation["performance"] |= {
                "reference_latency_ms": time_us * speedup / 1e3,
                "speedup_factor": speedup,
            }
    return evaluation
