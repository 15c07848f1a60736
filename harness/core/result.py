"""One result is one (problem, solution, case)."""

import html
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any

from harness.core.text import printable

FORMAT_VERSION = 1
ALLOWED = "allowed"  # the reason of a torch_only row under allow_torch_only
FALSE_TIME = "false_time"  # a right row's time cannot be true
BUSY = "busy"  # other work kept a right row from a time
RULED_OUT = (FALSE_TIME, BUSY)
# These are for a problem's author.
DOMAIN_HINT = "if such inputs cannot occur, say so with `domain` in problem.yaml"
PRECISION_HINT = "`precision: {}` allows that"
TIES_HINT = "if any order of ties is right, define check_output in the reference"
# Notebooks look for formulas in all text that is not in <pre> or <code>.
_NOTEBOOK_ROW = (
    '<tr><th>{}</th><td><pre style="margin:0;text-align:left;white-space:pre-wrap">{}</pre></td></tr>'
)


class Status(StrEnum):
    PASS = "pass"
    """The outputs are right, and the solution's own kernels made them."""
    FRAGILE = "fragile"
    """It is right on the problem's inputs but not on varied ones, or a later call overwrites its output."""
    TORCH_ONLY = "torch_only"
    """It is right, but its own kernels did not run or did not make the answer."""
    INCORRECT = "incorrect"
    """The values, shapes, dtypes or structure are wrong."""
    COMPILE_ERROR = "compile_error"
    """It does not compile."""
    RUNTIME_ERROR = "runtime_error"
    """It raised an exception."""
    CRASH = "crash"
    """Its process died, passed a limit or sent an invalid reply."""
    TIMEOUT = "timeout"
    """It ran past `timeout`, or its build ran past `build_timeout`."""
    BUILT = "built"
    """It compiled, but this machine cannot run it."""
    SELF_CHECKED = "self_checked"
    """A standalone script reported that its own test passed."""
    SKIPPED = "skipped"
    """It could not be judged here, and the message says what is missing."""
    PROBLEM_ERROR = "problem_error"
    """The reference is at fault."""
    HARNESS_ERROR = "harness_error"
    """The machine or kernelgauge is at fault."""

    @property
    def failed(self) -> bool:
        """Whether this is the candidate's fault."""
        unjudged = (self.BUILT, self.SELF_CHECKED, self.SKIPPED, self.PROBLEM_ERROR, self.HARNESS_ERROR)
        return self not in (self.PASS, *unjudged)

    @property
    def may_be_timed(self) -> bool:
        return self in (self.PASS, self.FRAGILE, self.TORCH_ONLY)


@dataclass(frozen=True)
class Result:
    """What was not measured is None. The manual's tables of fields and statuses come from this file."""

    problem: str
    """The problem's name. With `solution` and `case`, it is the row's key."""
    solution: str
    """The solution's name."""
    case: str
    """The case's name."""
    backend: str
    """The kernel language, such as `cuda` or `triton`, or several joined by `+`, or `torch` for none."""
    device: str
    """`cpu` or `cuda:N`, and on a cluster `cuda:N@NODE`."""
    status: Status
    """One of the statuses."""
    reason: str | None = None
    """A short code within the status, such as `compiler` or `no_nvcc`. Programs should match on this."""
    message: str | None = None
    """The explanation for people. Its wording can change."""
    time_us: float | None = None
    """The solution's mean time for a call on the device, in microseconds."""
    reference_time_us: float | None = None
    """The same for the reference."""
    speedup: float | None = None
    """The reference's time over the solution's."""
    speedup_low: float | None = None
    """The low end of the speedup's 95% interval."""
    speedup_high: float | None = None
    """The high end of that interval."""
    verdict: str | None = None
    """`faster` or `slower` if the interval excludes 1 and the effect is large enough, else `tie`."""
    wall_us: float | None = None
    """The solution's time for a call on the host's clock, with the cost of launching."""
    reference_wall_us: float | None = None
    """The same for the reference."""
    gbps: float | None = None
    """The call's bytes over its time, in GB/s."""
    tflops: float | None = None
    """The call's FLOPs over its time, in TFLOP/s."""
    ceiling_gbps: float | None = None
    """The rate of a copy of as many bytes, up to 1 GiB, on the same GPU."""
    ceiling_tflops: float | None = None
    """The rate of a 4096x4096x4096 `torch.mm`, in the case's dtype or the allowed `precision`."""
    ceiling_share: float | None = None
    """The call's share of the nearer ceiling, where 1 is all of it."""
    bound: str | None = None
    """`launch` if `wall_us` is over twice `time_us`, else `memory` or `compute` by the nearer ceiling."""
    peak_memory_mb: float | None = None
    """The most GPU memory that one call holds through torch, its outputs included."""
    reference_peak_memory_mb: float | None = None
    """The same for the reference."""
    warning: str | None = None
    """Why the time may be off or was ruled out, or that an answer's last draft was passed over."""
    max_abs_error: float | None = None
    """The largest absolute difference from the reference's output."""
    build_s: float | None = None
    """The seconds that building took."""
    build_path: str | None = None
    """How it was built: `fast`, `stock` or `cached`."""
    judge_s: float | None = None
    """The seconds that checking and timing took."""
    own_share: float | None = None
    """The own kernels' share of a call's GPU time, from 0 to 1. On the CPU, of the whole call."""
    own_kernels: str | None = None
    """The names of the solution's own kernels in one call."""
    problem_flaw: str | None = None
    """Why the problem cannot judge. Such a row is not scored."""
    protocol: str | None = None
    """`strict`, or `kernelbench` for a row that was judged by KernelBench's rules."""
    lenient: str | None = None
    """The verdict by the problem set's own rule: `correct`, `incorrect` or `not_compiled`."""
    lenient_time_us: float | None = None
    """The time that goes with the lenient verdict."""
    lenient_speedup: float | None = None
    """The speedup that goes with the lenient verdict."""
    phase: str | None = None
    """The step in which a failure happened."""
    line: int | None = None
    """The line of `file` at which it happened."""
    role: str = "candidate"
    """`candidate` or `baseline`."""
    device_name: str | None = None
    """The device's model."""
    versions: str | None = None
    """The row's software, as `name=version` with spaces between."""
    method: str | None = None
    """How the time was taken: `cuda-events cold-l2`, `cuda-events warm-l2` or `host-clock`."""
    file: str | None = None
    """The solution's path."""
    source_hash: str | None = None
    """A hash of the solution and its helper files."""
    problem_hash: str | None = None
    """A hash of the problem."""
    log: str | None = None
    """The log's path, relative to the run folder. `harness.evaluate` makes it absolute."""
    format_version: int = FORMAT_VERSION
    """The version of this format. A file with a higher one is refused."""
    precision: str | None = None
    """The tightest precision that a right row meets: `native`, `tf32`, `float16` or `bfloat16`."""
    lowered_time_us: float | None = None
    """The reference's time at the allowed `precision`, which is a median and has no interval."""
    lowered_speedup: float | None = None
    """The speedup over that time."""
    ruled_out: str | None = None
    """`false_time` or `busy`, if a time was ruled out."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", Status(self.status))
        if self.reason in RULED_OUT and not self.ruled_out:  # a stored row may have only the reason
            object.__setattr__(self, "ruled_out", self.reason)
        for name, value in vars(self).items():
            if isinstance(value, float):  # JSON has no NaN, and digits past the sixth are noise
                object.__setattr__(self, name, float(f"{value:.6g}") if math.isfinite(value) else None)
        if self.speedup is not None and not self.status.may_be_timed:
            raise ValueError(f"a result with status {self.status} cannot have a speedup")

    @property
    def key(self) -> tuple[str, str, str]:
        return self.problem, self.solution, self.case

    @property
    def failed(self) -> bool:
        """Whether this row makes the command exit with 1."""
        return self.role == "candidate" and self.status.failed and self.reason != ALLOWED

    @property
    def scored(self) -> bool:
        """Whether this row is ranked and enters means."""
        right = self.status is Status.PASS or (self.status is Status.TORCH_ONLY and self.reason == ALLOWED)
        return self.role == "candidate" and right and not self.problem_flaw

    @property
    def was_disturbed(self) -> bool:
        """Whether other work kept it from a time."""
        return self.ruled_out == BUSY

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"status": self.status.value}

    def _repr_html_(self) -> str:
        """A small table, for notebooks."""
        speedup = self.speedup and f"{self.speedup:.3g}x {self.verdict or ''}"
        if speedup and self.speedup_low and self.speedup_high:
            speedup += f" ({self.speedup_low:.3g} to {self.speedup_high:.3g})"
        rows = {
            "solution": f"{self.problem}/{self.solution} [{self.case}]",
            "status": f"{self.status} ({self.reason})" if self.reason else self.status,
            "device": f"{self.device} ({self.device_name})" if self.device_name else self.device,
            "time": self.time_us and f"{self.time_us:,.2f} us",
            "reference": self.reference_time_us and f"{self.reference_time_us:,.2f} us",
            "speedup": speedup,
            "of the ceiling": self.ceiling_share and f"{self.ceiling_share:.0%}",
            "message": self.message,
            "line": self.line,
            "warning": self.warning,
            "cannot judge": self.problem_flaw,
            "log": self.log,
        }
        texts = {name: html.escape(printable(str(text))) for name, text in rows.items() if text}
        return f"<table>{''.join(_NOTEBOOK_ROW.format(*row) for row in texts.items())}</table>"

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Result":
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})


def key_fields(key: tuple[str, str, str]) -> dict[str, Any]:
    """A result's key, for records that belong to one."""
    return dict(zip(("problem", "solution", "case"), key, strict=True))


class Finding(Exception):
    """Ends the judging of one row, with that row's status."""

    def __init__(self, status: Status, reason: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message
        self.details = details

    def to_fields(self) -> dict[str, Any]:
        return {"status": self.status.value, "reason": self.reason, "message": self.message, **self.details}

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> "Finding":
        """The inverse of `to_fields`, for what the harness wrote. A worker's fields need checking first."""
        return cls(Status(values["status"]), **{name: values[name] for name in values if name != "status"})
