"""What is asked of a worker, and what it may answer. A candidate can forge any answer, so each is bounded."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NotRequired, TypedDict, TypeVar

from msgspec import Meta

from harness.core.profile import Launches, Recording
from harness.protocol.builds import BuildRequest
from harness.protocol.message import Message

Microseconds = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Count = Annotated[int, Meta(ge=0, le=2**60)]
R = TypeVar("R", bound=Message)
SKIPPED_KERNEL = "kernelgauge_skipped"


@dataclass(frozen=True)
class CaseSetup:
    """How one case's model and inputs are made. With `backward`, a call runs both passes."""

    reference: str
    variables: dict[str, Any]
    dtype: str | None
    device: str
    seed: int
    mode: str
    draws: str = "fast"
    backward: bool = False
    weights_on_host: bool = False
    source: str | None = None  # the reference's text; None reads the file
    root: str | None = None  # the workspace, whose modules can be imported
    lenient: bool = False  # it is judged as its set's own harness would
    zeroes_outputs: bool = False
    lends_modules: bool = False  # candidates may import what the reference has loaded


class Slot(TypedDict):
    """Where a tensor lies in the arena. `offset` and `bytes` are its storage's, which inputs may share."""

    offset: int
    bytes: int
    storage_offset: int
    shape: list[int]
    strides: list[int]
    dtype: str


class Layout(TypedDict):
    """One call's block of the arena. `tree` has the arguments, with numbers in place of tensors."""

    block_bytes: int
    input_bytes: int
    tree: Any
    inputs: list[Slot]
    outputs: dict[str, Slot]
    seed: int
    updated: list[int]  # the inputs that a timed call hands in


class Description(TypedDict):
    """One leaf of an output, without a tensor's values."""

    kind: str
    value: NotRequired[bool | int | float | str | None]
    shape: NotRequired[list[int]]
    dtype: NotRequired[str]
    device: NotRequired[str]


class WeightSummary(TypedDict):
    """`range` has the count, the least and the greatest value."""

    parameter: bool
    shape: list[int]
    range: tuple[int, int | float, int | float]
    sample: str


# What a worker sends.


class Ready(Message):
    pid: int


class NeedsBuild(Message):
    request: BuildRequest


class StillRunning(Message):
    """The candidate's Python has moved on, so the GPU is not stuck in one kernel."""

    is_compiling: bool = False
    is_timing: bool = False  # as Inductor does in the midst of compiling


class NeedsQuiet(Message):
    """The candidate is about to time its kernels. It has the GPU alone until it compiles or its call ends."""


class RanShort(Message):
    """An allocation has failed, after which a library may have taken a slower way."""


class Failure(Message):
    """The other statuses are the judge's to give. `may_differ`: a real GPU could have changed the outcome."""

    status: Literal["compile_error", "runtime_error", "built", "skipped"]
    reason: str
    message: str
    line: int | None = None
    may_differ: bool = False


class Done(Message):
    pass


class Loaded(Message):
    """`languages` are those that the candidate has imported."""

    languages: list[str]
    builds_late: bool = False


class DryCalled(Message):
    elements: Count
    finished: bool
    kernels: Count
    languages: list[str]


class Weighed(Message):
    peak_bytes: Count
    finished: bool


class KernelList(Message):
    launches: Launches
    notes: list[str]


class SelfChecked(Message):
    held: bool


class Constructed(Message):
    """`state` has what may stand for a buffer, if that was asked for."""

    weights: dict[str, WeightSummary]
    state: dict[str, WeightSummary]
    keeps_weights: bool = False  # it is a live object, which is judged with the weights that it came with


class Attached(Message):
    refusal: str | None = None


class Origin(Message):
    """Whose kernels ran in a call. With a `doubt`, that is not known."""

    own: list[str]
    own_share: Annotated[float, Meta(ge=0, le=1)] | None
    languages: list[str]
    doubt: str | None
    unjoined: bool  # work on another stream went on after the call's own stream had finished
    caught: Failure | None  # a build's error that the candidate hid
    busy_us: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = 0.0  # of the GPU, at the least
    launches: Count = 0  # of kernels, copies and fills on the GPU


class Followed(Message):
    """With a `cause`, the candidate's kernels did not make the outputs. With an `error`, that is not known.

    `numbers` stands for the Python numbers that went into the outputs. It `is_doubtful` if a library's
    kernels may have passed for the candidate's, or if the candidate launched others than in the traced call.
    """

    cause: str | None = None
    numbers: str = ""
    error: str | None = None
    is_doubtful: bool = False


class Called(Message):
    """The tensors are in the arena. `outputs` is None for repeats that all agreed."""

    outputs: dict[str, Description] | None
    notes: list[str]
    overrun: str | None = None
    origin: Origin | None = None
    field_names: dict[str, list[str]] | None = None  # of each named tuple, by its path


class CalledAgain(Message):
    made_ahead: Count  # the most calls in a row whose outputs were there before


class Profiled(Message):
    recording: Recording | None
    notes: list[str]


class WarmedUp(Message):
    call_us: Microseconds
    host_us: Microseconds
    empty_launch_us: Microseconds
    peak_bytes: int
    has_converted: bool  # an output to the reference's layout


class Sampled(Message):
    """An item a call."""

    times_us: list[Microseconds]
    late: list[bool]
    outputs: list[dict[str, Description]]


class WallTime(Message):
    us: Microseconds


class TimesByPlace(Message):
    times_us: list[Microseconds]


# What it is asked.


class Request(Message, Generic[R]):
    """R is its answer, unless it fails."""


class Load(Request[Loaded]):
    """`gpu_name` is None where there is no GPU to build for. `setup` is of its first case."""

    setup: CaseSetup
    path: str
    source: str
    root: str | None
    interpreted: bool
    capability: tuple[int, int]
    gpu_name: str | None


class DryCall(Request[DryCalled]):
    setup: CaseSetup


class WeighCall(Request[Weighed]):
    setup: CaseSetup
    capability: tuple[int, int]


class ListKernels(Request[KernelList]):
    """With no GPU: the kernels in `libraries`, and those that a call in `setup` launches."""

    load: Load
    libraries: list[str]
    setup: CaseSetup | None


class RunScript(Request[SelfChecked]):
    load: Load
    arguments: dict[str, Any]
    seed: int


class Construct(Request[Constructed]):
    """With a `layout`, the arena holds weights for it. Those in `keep` outlast what __init__ does to them."""

    setup: CaseSetup
    layout: Layout | None
    keep: list[str]
    with_state: bool
    poisoned: bool  # so that a workspace does not hold what the last model's did


class Attach(Request[Attached]):
    """Comes with the arena's descriptor."""

    size: int
    on_gpu: bool


class Release(Request[Done]):
    """Shared memory is freed only once both sides have let go."""


class Rest(Request[Done]):
    """The judge needs room. Memory is given back after any request but those of a round."""


CallMode = Literal["plain", "guarded", "traced", "repeated", "held"]


class Call(Request[Called]):
    layout: Layout
    mode: CallMode


class Nearness(Message):
    """An output's size, and how near a result has to be to it to be right as well."""

    elements: int
    rtol: float


class Follow(Request[Followed]):
    """Makes a call, and follows its values through torch's operators."""

    layout: Layout
    outputs: dict[str, Nearness]
    state: list[str]  # buffers that are to be updated
    in_place: bool  # inputs are
    seconds: float  # after which it gives up
    calls: int = 1  # the last one's outputs count


class SkipOwnKernels(Request[Done]):
    """From now on, SKIPPED_KERNEL runs in place of each."""


class CallSkipping(Request[Called]):
    layout: Layout
    keeps_spares: bool  # which takes a dispatch mode, and a candidate can see one


class HandInSpare(Request[Called]):
    """The next tensor that is like the last call's one output, in its place. No `outputs` if none is left."""

    layout: Layout


class CallAgain(Request[CalledAgain]):
    """Makes up to `calls` calls, and then hands in the outputs of the `held` call as they are now.

    While outputs among `new_paths` lie in memory from before their call, it goes on for `most_ahead` calls.
    """

    layout: Layout
    calls: int
    new_paths: list[str]
    most_ahead: int


class ReadState(Request[Done]):
    """The layout's outputs are named for the model's buffers."""

    layout: Layout


class CountedCall(Request[Done]):
    """The only call that Nsight Compute looks at."""

    layout: Layout


class Record(Request[Profiled]):
    layout: Layout
    warm_l2: bool
    restore: bool


class WarmUp(Request[WarmedUp]):
    layout: Layout
    warm_l2: bool
    restore: bool
    calls: int | None
    dense: dict[str, list[int]]  # see runtime/laid_out.py


class Prepare(Request[Done]):
    """All that Sample needs, done before the judge starts its clock. `trees` has each call's arguments."""

    layout: Layout
    trees: list[Any]


class Sample(Request[Sampled]):
    delay_us: float
    is_rehearsal: bool  # which is part of the warm-up


class ShareSignals(Request[Attached]):
    """Comes with the descriptor of the flags in runtime/signals.py."""


class Signalled(Request[Sampled]):
    """Makes the prepared calls, the last between the judge's signals. Its inputs are not inverted."""


class SignalledNothing(Request[Done]):
    """Launches an empty kernel between them."""


class Wall(Request[WallTime]):
    count: int


class MoveScratch(Request[TimesByPlace]):
    """Times a few calls with their temporary memory in each of several places."""

    peak_bytes: int
    delay_us: float


AnyRequest = (
    Load
    | DryCall
    | WeighCall
    | ListKernels
    | RunScript
    | Construct
    | Attach
    | Release
    | Rest
    | Call
    | Follow
    | SkipOwnKernels
    | CallSkipping
    | HandInSpare
    | CallAgain
    | ReadState
    | CountedCall
    | Record
    | WarmUp
    | Prepare
    | Sample
    | ShareSignals
    | Signalled
    | SignalledNothing
    | Wall
    | MoveScratch
)
