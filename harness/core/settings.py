"""Every setting: its type, bounds, default and description.

Validation, docs/settings.md, configs/default.yaml and the service's OpenAPI schema all come from this model.
After a change, run `python docs/generate.py` to write the two files again.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

from msgspec import Meta

Dtype = Literal["float32", "float16", "bfloat16", "float64"]
_Bound = Annotated[float, Meta(ge=0, le=1e9)]
Tolerance = _Bound | dict[Dtype, _Bound] | None
Precision = Literal["native", "tf32", "float16", "bfloat16"]
_Seconds = Annotated[float, Meta(ge=0.01, le=86400)]
_Rounds = Annotated[int, Meta(ge=3, le=1000)]

# A title says in words what a type accepts, where its bounds would not.
_Device = Annotated[
    str, Meta(pattern=r"^(auto|cpu|cuda(:\d{1,9}(,\d{1,9})*)?)$", title="auto, cpu, cuda or cuda:N")
]
_Address = Annotated[
    str,
    Meta(
        pattern=r"^(local|auto|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5})$",
        title="local, auto, or the HOST:PORT that `ray start --head` printed",
    ),
]
_Names = Annotated[list[str], Meta(title="a list of names")]
_Paths = Annotated[list[str], Meta(title="a list of files and folders")]
_Range = Annotated[
    list[float], Meta(min_length=2, max_length=2, extra_json_schema={"items": {"type": ["number", "null"]}})
]
_Domain = Annotated[
    dict[Annotated[str, Meta(min_length=1)], _Range],
    Meta(title="ranges by input name or position, such as {x: [0, 1], 1: [0, null]}"),
]

# Not a setting, since it changes no result and belongs to a machine, not to a run.
NO_DAEMON_VARIABLE = "KERNELGAUGE_NO_DAEMON"

RUN, CHECKING, TIMING = "The whole run", "Checking", "Timing"


def _run_wide(description: str) -> Meta:
    """A problem.yaml or a job of the service cannot set it."""
    return Meta(description=description, extra={"section": RUN})


def _checking(description: str) -> Meta:
    return Meta(description=description, extra={"section": CHECKING})


def _timing(description: str) -> Meta:
    return Meta(description=description, extra={"section": TIMING})


@dataclass(frozen=True)
class Settings:
    device: Annotated[_Device, _run_wide("auto is a GPU if there is one, and cuda is every GPU.")] = "auto"
    ray: Annotated[
        _Address | None,
        _run_wide(
            "Builds and judges on a Ray cluster: its HOST:PORT, auto for the one that this machine is in, "
            "or local to start one. null uses this machine, without Ray."
        ),
    ] = None
    jobs: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, _run_wide("Builds at a time. null uses every core.")
    ] = None
    gpu_jobs: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        _run_wide(
            "Solutions that are checked on one GPU at a time, as its memory allows. Each is timed alone. "
            "null is one for every two cores, up to 8."
        ),
    ] = None
    build_timeout: Annotated[_Seconds, _run_wide("Seconds allowed for one build.")] = 600.0
    stock_build: Annotated[
        bool, _run_wide("Builds every extension with PyTorch's own headers instead of taking the fast path.")
    ] = False
    cache_limit_gb: Annotated[
        float,
        Meta(ge=0, le=1e6),
        _run_wide("Size of the build cache, above which the entries unused for longest are removed."),
    ] = 10.0
    baselines: Annotated[
        _Names,
        _run_wide("What to time beside the solutions: compile, jit, or files in a problem's baselines/."),
    ] = field(default_factory=list)
    confine: Annotated[
        bool,
        _run_wide(
            "Keeps candidates, compilers and references from the network and from other files, "
            "and limits what they use."
        ),
    ] = True
    confine_judge: Annotated[
        bool, _run_wide("false frees only the judge, which runs the references. `serve` always confines it.")
    ] = True
    readable: Annotated[
        _Paths,
        _run_wide(
            "More that candidates, references and compilers may read. "
            "In a config, a relative path starts from that file's folder."
        ),
    ] = field(default_factory=list)
    memory_limit_gb: Annotated[
        Annotated[float, Meta(ge=0.1, le=1e6)] | None,
        _run_wide(
            "The memory that one worker, compiler or judge may use, with all that it starts. "
            "null is half of the machine's, and nine tenths for a judge."
        ),
    ] = None
    disk_limit_gb: Annotated[
        float, Meta(ge=0.001, le=1e6), _run_wide("The disk space that one worker, compiler or judge may use.")
    ] = 8.0
    process_limit: Annotated[
        int, Meta(ge=1, le=10**6), _run_wide("The processes that one worker, compiler or judge may have.")
    ] = 512
    sanitize: Annotated[bool, _run_wide("Runs each candidate under compute-sanitizer. Slow.")] = False
    all_drafts: Annotated[
        bool,
        _run_wide("true judges each draft of a raw answer as its own row, and false the last complete one."),
    ] = False
    lenient: Annotated[
        bool,
        _run_wide("Also gives each row of a problem set that set's own verdict. That judges some twice."),
    ] = True

    protocol: Annotated[
        Literal["strict", "kernelbench"],
        _checking("kernelbench compares outputs only: no guard bands, repeats or look at the inputs."),
    ] = "strict"
    dtype: Annotated[
        Dtype | None, _checking("Runs every problem in this dtype. null leaves that to the problem.")
    ] = None
    draws: Annotated[
        Literal["fast", "kernelbench"],
        _checking("fast draws large tensors on the GPU. kernelbench draws them with its seeds, on the CPU."),
    ] = "fast"
    seed: Annotated[
        int, Meta(ge=0, le=2**32 - 1), _checking("Inputs and weights are drawn from this seed.")
    ] = 42
    trials: Annotated[int, Meta(ge=1, le=1000), _checking("Sets of inputs that each case is checked on.")] = 3
    timeout: Annotated[
        _Seconds, _checking("Seconds that a candidate may run before it is stopped. Building does not count.")
    ] = 60.0
    atol: Annotated[
        Tolerance,
        _checking(
            "An element is right when `abs(output - expected) <= atol + rtol * abs(expected)`. "
            "Give a number, or one a dtype: {float32: 1e-4, float16: 1e-2}. null lets the judge choose."
        ),
    ] = None
    rtol: Annotated[Tolerance, _checking("The relative tolerance, given as atol is.")] = None
    truth: Annotated[
        Literal["precise", "reference"],
        _checking(
            "Where expected outputs come from. precise is the reference in higher precision, where that "
            "can run. reference is the reference as written."
        ),
    ] = "precise"
    precision: Annotated[
        Precision,
        _checking("The arithmetic that a candidate may use. native is that of the case's dtype."),
    ] = "native"
    mode: Annotated[
        Literal["train", "eval"], _checking("The mode of both models. A new nn.Module is in train mode.")
    ] = "train"
    backward: Annotated[
        bool,
        _checking("Makes a call the forward and the backward pass. Gradients are checked, and both timed."),
    ] = False
    stress: Annotated[
        bool,
        _checking("After the problem's inputs, tries signed, scaled and uneven ones, and changed weights."),
    ] = True
    domain: Annotated[
        _Domain,
        _checking(
            "The values that inputs may take, by name or position: {x: [0, 1]}. Stress trials stay inside. "
            "null leaves a side open."
        ),
    ] = field(default_factory=dict)
    allow_torch_only: Annotated[
        bool, _checking("Scores a right answer that ran none of its own kernels, and does not fail it.")
    ] = False
    interpreter_max_elements: Annotated[
        int,
        Meta(ge=0, le=10**12),
        _checking("With no GPU, an interpreter checks only cases with at most this many inputs and weights."),
    ] = 2_000_000

    timing: Annotated[bool, _timing("false checks without timing.")] = True
    layout: Annotated[
        Literal["dense", "any"],
        _timing(
            "Where the reference's output is dense and a candidate's is laid out otherwise, dense times "
            "the conversion with the candidate, and any does not."
        ),
    ] = "dense"
    warm_l2: Annotated[
        bool,
        _timing("Leaves out the flush, so a call finds its inputs and weights in L2 as far as they fit."),
    ] = False
    min_rounds: Annotated[
        _Rounds,
        _timing(
            "A round times both the reference and the candidate. "
            "Timing stops after this many once the speedup's interval is within 0.5%."
        ),
    ] = 5
    max_rounds: Annotated[_Rounds, _timing("Timing stops after this many rounds in any case.")] = 20
    timing_budget_s: Annotated[
        float,
        Meta(ge=0, le=3600),
        _timing(
            "Seconds of timing for one result, after which no round beyond the third starts. Disturbed "
            "calls earn up to 1.5 s more on a GPU, and 5 s on the CPU."
        ),
    ] = 0.5
    min_effect_percent: Annotated[
        float, Meta(ge=0, le=100), _timing("A difference smaller than this is a tie.")
    ] = 1.0


TYPES = dict(Settings.__annotations__)
_ABOUT = {name: get_args(annotation)[-1] for name, annotation in TYPES.items()}
DESCRIPTIONS: dict[str, str] = {name: meta.description for name, meta in _ABOUT.items()}
SECTIONS: dict[str, str] = {name: meta.extra["section"] for name, meta in _ABOUT.items()}
RUN_WIDE = tuple(name for name, section in SECTIONS.items() if section == RUN)
