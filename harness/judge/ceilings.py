"""A call's rates, beside what this GPU reaches on a plain copy and a large matrix product."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from harness.core import formula
from harness.core.result import Finding, Status
from harness.judge.reference import Reference, float32_as
from harness.judge.stress import may_fail
from harness.judge.trials import Trial
from harness.runtime.storages import clone_all
from harness.runtime.timer import Calls, Timer
from harness.runtime.work import Work, count_work
from harness.stats import faster_half

_LARGEST_COPY_BYTES = 2**30  # the rate has long levelled off
_MATRIX_SIDE = 4096
_SAMPLES = 9
_DELAY_US = 100
_LAUNCH_BOUND_RATIO = 2
_NEAR_THE_CEILING = 0.5
_DTYPE_OF_PRECISION = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_counted: WeakKeyDictionary[Reference, Work] = WeakKeyDictionary()


def rates(
    reference: Reference, trial: Trial, formulas: Mapping[str, str], time_us: float, wall_us: float
) -> dict[str, Any]:
    """The fields that say how much is left. On the CPU there are no ceilings."""
    given: dict[str, Any] = {name: _evaluate(name, text, reference) for name, text in formulas.items()}
    if given.keys() != {"flops", "bytes"}:
        given = vars(work_of(reference, trial)) | given
    moved, flops = given["bytes"], given["flops"]
    fields: dict[str, Any] = {
        "gbps": moved / time_us / 1e3 or None,
        "tflops": flops / time_us / 1e6 if flops else None,
    }
    if reference.setup.device != "cuda":
        return fields
    shares = {}
    if moved:
        fields["ceiling_gbps"] = _copy_gbps(int(min(moved, _LARGEST_COPY_BYTES)), reference.settings.warm_l2)
        shares["memory"] = fields["gbps"] / fields["ceiling_gbps"]
    if flops and reference.float_dtype.itemsize > 1:  # torch.mm has no 8-bit kernels
        precision = reference.settings.precision
        dtype = _DTYPE_OF_PRECISION.get(precision, reference.float_dtype)
        fields["ceiling_tflops"] = _product_tflops(dtype, precision == "tf32")
        shares["compute"] = fields["tflops"] / fields["ceiling_tflops"]
    bound = nearer_ceiling(shares, flops, is_launch_bound=wall_us > _LAUNCH_BOUND_RATIO * time_us)
    return fields | {"ceiling_share": max(shares.values(), default=None), "bound": bound}


def nearer_ceiling(shares: Mapping[str, float], flops: float | None, is_launch_bound: bool) -> str | None:
    """None where arithmetic that has no count, or no ceiling, may be what bounds the call."""
    if is_launch_bound:
        return "launch"
    if "compute" not in shares and flops != 0 and shares.get("memory", 0) < _NEAR_THE_CEILING:
        return None
    return max(shares, key=shares.__getitem__, default=None)


def work_of(reference: Reference, trial: Trial) -> Work:
    """Takes one more call of the reference for each case, which leaves its state and inputs as they are."""
    if reference not in _counted:
        sizes = _counted[reference] = Work(None, reference.input_bytes + reference.output_bytes)
        with may_fail():
            if reference.stateful:
                model, inputs = reference.fresh_model(), reference.draw(trial.seed)
            else:
                model, inputs = reference.model, reference.expect(trial).inputs
            work = count_work(model, *(clone_all(inputs) if reference.in_place else inputs))
            _counted[reference] = work if work.bytes else sizes  # a view moves nothing, but a kernel has to
    return _counted[reference]


def _evaluate(name: str, text: str, reference: Reference) -> float:
    try:
        return formula.evaluate(
            text, {formula.ITEMSIZE: reference.float_dtype.itemsize, **reference.variables}
        )
    except ValueError as error:
        message = f"{reference.setup.reference}: `{name}: {text}` in its problem.yaml is unusable: {error}"
        raise Finding(Status.PROBLEM_ERROR, "bad_formula", message, phase="reference") from None


@lru_cache(maxsize=4096)
def _copy_gbps(moved: int, warm_l2: bool) -> float:
    """The faster of the driver's copy and an elementwise kernel, moving as many bytes as the call."""
    source = torch.empty(max(moved // 8, 1), dtype=torch.float32, device="cuda")
    source.view(torch.int32).random_(generator=torch.Generator("cuda"))
    best = min(_time(copy, [source], warm_l2) for copy in (torch.clone, torch.neg))
    return moved / best / 1e3


@lru_cache
def _product_tflops(dtype: torch.dtype, tf32: bool) -> float:
    """On random values, since zeros draw less power and run faster."""
    side = _MATRIX_SIDE
    matrix = torch.randn(side, side, device="cuda", generator=torch.Generator("cuda")).to(dtype)
    with float32_as("tf32" if tf32 else "ieee"):
        return 2 * side**3 / _time(torch.mm, [matrix, matrix.t()], warm_l2=False) / 1e6


def _time(call: Callable[..., Any], inputs: list[Any], warm_l2: bool) -> float:
    call(*inputs)
    return faster_half(Timer(call, inputs, "cuda", warm_l2).sample(Calls(_SAMPLES), _DELAY_US).on_time_us)
