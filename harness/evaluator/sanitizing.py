"""Runs a candidate that was found right once more under each of compute-sanitizer's tools."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

from harness.core.records import Case
from harness.core.result import Finding, Status
from harness.core.text import printable
from harness.evaluator.job import Job
from harness.evaluator.sanitizer_report import Code, first_finding, tool_fault
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.system.child_log import LOG_TAIL_BYTES
from harness.system.processes import Wrapper

# With torch's caching allocator, an overrun lands in memory that the process owns.
_TOOLS = {"memcheck": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "racecheck": {}}
# Parts of mangled names. Checking PyTorch's, cuDNN's and cuBLAS's kernels is slow, and is no use.
_LIBRARY_KERNELS = ("_ZN2at6native", "at_cuda_detail", "_ZN5cudnn", "_xmma_", "nvjet_")
_OPTIONS = ("--report-api-errors=no", "--show-backtrace=device", "--print-limit=1000", "--launch-timeout=120")
_EXIT_TIMEOUT_S = 60
_MAX_REPORT_BYTES = 16 * 2**20

JudgeRow = Callable[[Worker], dict[str, Any]]


def sanitize(job: Job, case: Case, session: Session, judge_row: JudgeRow) -> Finding | None:
    """`judge_row` judges one trial with a worker that is ready but has loaded nothing."""
    if job.device != "cuda":
        return None
    return next(filter(None, (_check(tool, job, case, session, judge_row) for tool in _TOOLS)), None)


def _check(tool: str, job: Job, case: Case, session: Session, judge_row: JudgeRow) -> Finding | None:
    assert session.sanitizer
    # Outside the worker's folder, and apart from what the candidate prints.
    with tempfile.TemporaryDirectory(dir=session.scratch) as folder:
        report = f"{folder}/report"
        command = [session.sanitizer, f"--tool={tool}", f"--log-file={report.replace('%', '%%')}", *_OPTIONS]
        command += [f"--kernel-name-exclude=kns={part}" for part in _LIBRARY_KERNELS]
        wrapper = Wrapper(command, _TOOLS[tool] | {"KERNELGAUGE_SANITIZER": tool})
        row = judge_wrapped(job, session, wrapper, judge_row)
        output = ""
        with contextlib.suppress(OSError), open(report, errors="replace") as file:
            output = file.read(_MAX_REPORT_BYTES)
    job.log.append(f"$ compute-sanitizer --tool={tool}  # {case.name}\n{output[:LOG_TAIL_BYTES]}")
    return conclude(tool, output, row, Code(job.candidate.path.name, job.source, job.compiled))


def judge_wrapped(job: Job, session: Session, wrapper: Wrapper, judge_row: JudgeRow) -> dict[str, Any]:
    """The row of a new worker under `wrapper`, which has written all its files by the time this returns.

    The worker is confined as usual. So is the wrapper, except that it is not under Landlock.
    """
    with contextlib.closing(Worker(session, job, "cuda", wrapper)) as worker:
        try:
            worker.await_ready()
            row = judge_row(worker)
        except Finding as finding:
            row = finding.to_fields()
        worker.finish(_EXIT_TIMEOUT_S)
    return row


def conclude(tool: str, output: str, row: dict[str, Any], code: Code) -> Finding | None:
    """None only if the trial was right and the tool saw it through."""
    if finding := first_finding(tool, output, code):
        return finding
    status, fault = Status(row["status"]), tool_fault(output)
    if status is Status.INCORRECT and not fault:  # the tools change the order in which threads run
        return Finding(Status.INCORRECT, "sanitizer", f"wrong under {tool}: {row.get('message')}")
    faults = [text for text in (fault, None if status.may_be_timed else row.get("message") or status) if text]
    if not faults:
        return None
    message = f"compute-sanitizer's {tool} did not finish: {'; '.join(faults)}"
    return Finding(Status.HARNESS_ERROR, "sanitizer_failed", printable(message))
