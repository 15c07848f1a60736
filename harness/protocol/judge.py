"""Between the supervisor and a judge."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from harness.core.result import Result
from harness.core.settings import Settings
from harness.protocol.message import Message
from harness.protocol.worker import CaseSetup, Load, NeedsBuild, Profiled

KEPT_SHARE_OF_MEMORY = 0.1  # in which a judge keeps trials for the next candidates

_KNOWN_TO_SUPERVISOR = (
    *("problem", "solution", "case", "backend", "role", "protocol", "file", "source_hash", "problem_hash"),
    *("device", "device_name", "versions", "method", "build_s", "build_path", "log"),
)

if TYPE_CHECKING:
    RowFields = dict[str, Any]
else:
    _types = {each.name: each.type for each in fields(Result) if each.name not in _KNOWN_TO_SUPERVISOR}
    RowFields = TypedDict("RowFields", _types, total=False)


class Samples(TypedDict):
    """Each timed call, by round."""

    offset_us: float
    reference_us: list[list[float]]
    candidate_us: list[list[float]]


# `check` and `count` make one trial, for a worker that runs under a tool. An `audit` has no worker.
Purpose = Literal["judge", "profile", "check", "count", "audit", "without_own"]


class Attempt(Message):
    """How the candidate gets its weights. Each attempt has a new worker, whose first call is a first call.

    They are its `own`, or the reference's: `assigned` as its constructor attaches them, or `kept` after it.
    """

    weights: Literal["own", "assigned", "kept"] = "own"
    on_host: bool = False  # both models draw them on the CPU


class JudgeCase(Message):
    """Comes with the worker's descriptor. `load` is None if the worker has the candidate already."""

    purpose: Purpose
    load: Load | None
    setup: CaseSetup
    settings: Settings
    formulas: dict[str, str]
    interpreted: bool
    is_baseline: bool
    left_out: list[str]  # stresses on which the reference ends the judge's CUDA context
    attempt: Attempt
    may_time_itself: bool  # then only a worker that has always been alone on the device is timed


class CheckHealth(Message):
    pass


class Health(Message):
    fault: str | None


class Turn(Message):
    """Lets the supervisor tell a stuck reference from a stuck worker."""

    whose: Literal["reference", "worker"]


class Pause(Message):
    """A confined judge can neither signal the worker nor look at another process, so it asks."""

    paused: bool


class Quiet(Message):
    """While times are taken, all other judges and workers stand still. `yes` if they have jobs."""

    wanted: bool


class KeepAlone(Message):
    """`yes` if other jobs are on the device. If none is, none is admitted until this one has ended."""

    from_start: bool = False  # `yes` also if one has been there since this verdict was asked for


class IsStranger(Message):
    pid: int


class AwaitExits(Message):
    """Answered once the judges and workers that were killed have given their memory back."""


class Answer(Message):
    yes: bool


class Audited(Message):
    ok: bool
    flaws: list[str]
    weaknesses: list[str]
    message: str | None


class Verdict(Message):
    """There is no row yet with `leave_out`, a stress that a new judge has to skip, or with `try_next`."""

    fields: RowFields
    samples: Samples | None = None
    languages: list[str] | None = None  # that its own kernels were written in
    profile: Profiled | None = None
    audit: Audited | None = None
    leave_out: str | None = None
    try_next: Attempt | None = None
    may_be_decoy: bool = False  # it is to be judged `without_own` kernels too
    was_crowded: bool = False  # if other jobs were on the GPU, they may have caused this verdict
    log: str = ""


Question = Pause | Quiet | KeepAlone | IsStranger | AwaitExits | NeedsBuild
FromJudge = Turn | Question | Verdict
