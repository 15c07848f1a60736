"""A result as a short text that tells a model, or a person, what to fix next."""

from typing import get_args

from harness.core.result import ALLOWED, DOMAIN_HINT, PRECISION_HINT, TIES_HINT, Result, Status
from harness.core.settings import Precision
from harness.core.text import printable
from harness.report.cells import duration, figure

_MAX_MESSAGE_LINES = 12
_MAX_MESSAGE_CHARS = 1500
_NEAR_THE_CEILING = 0.9
_MOSTLY_PYTORCH = 0.5
_NOT_YOUR_FAULT = "This says nothing about the solution."
# What happened, and what to do about it.
_BY_STATUS = {
    Status.PASS: ("Correct", ""),
    Status.FRAGILE: (
        "Correct on the problem's own inputs, but wrong on others",
        "Make it right for any values and weights.",
    ),
    Status.TORCH_ONLY: ("Correct, but PyTorch did all the work", "Launch a kernel of your own from forward."),
    Status.INCORRECT: ("Wrong", "Make the output match the reference before tuning for speed."),
    Status.COMPILE_ERROR: ("It does not compile", "Fix the first error; the others may follow from it."),
    Status.RUNTIME_ERROR: ("It raised an error", "Fix its cause."),
    Status.CRASH: (
        "It crashed",
        "Look for a bad pointer or index, or a GPU tensor that is read on the host.",
    ),
    Status.TIMEOUT: (
        "It ran out of time",
        "Look for an endless loop, or a loop that every thread runs in full.",
    ),
    Status.BUILT: ("It compiles, but was not run", "Run it on a GPU."),
    Status.SELF_CHECKED: ("Its own check held", "Give it a reference to have it judged and timed."),
    Status.SKIPPED: ("It was not judged", _NOT_YOUR_FAULT),
    Status.PROBLEM_ERROR: ("The reference failed", _NOT_YOUR_FAULT),
    Status.HARNESS_ERROR: ("The harness failed", _NOT_YOUR_FAULT),
}
_BY_REASON = {
    "no_code": "Answer with code.",
    "unclosed_fence": "Shorten the answer, so that the code fits.",
    "lost_indentation": "Indent the code.",
    "no_model_new": "Define it at the top level of the file, with the same arguments as the reference.",
    "build_failed": "Fix the build error that the file catches.",
    "out_of_bounds": "Guard every access with the tensor's true size.",
    "input_changed": "Write to a new tensor, and leave the inputs as they are.",
    "no_gradient": "Wrap the kernels in a torch.autograd.Function whose backward returns every gradient.",
    "decoy": "Compute the output in your own kernels.",
    "state": "Update the buffers as Model does, under the same names.",
    "output_reused": "Return a new tensor from each call.",
    "race": "Add the missing barrier or atomic.",
    "weights_differ": "Create the same layers as Model, under the same names.",
    "wrong_when_timed": "Compute every call's output from that call's inputs.",
    "out_of_memory": "Allocate less: do not hold large intermediate tensors.",
}


def feedback(result: Result) -> str:
    """What happened, the evidence, and a last line that starts with "Next:"."""
    headline, advice = _BY_STATUS[result.status]
    where = [f"case {result.case}"] if result.case != "default" else []
    if result.line:
        where.append(f"line {result.line}")
    lines = [headline + (f" ({', '.join(where)})." if where else ".")]
    message = result.message or ""
    for hint in (DOMAIN_HINT, TIES_HINT, *map(PRECISION_HINT.format, get_args(Precision))):
        message = message.replace(f"; {hint}", "")  # a solution's author cannot change the problem
    lines += message[:_MAX_MESSAGE_CHARS].strip().splitlines()[:_MAX_MESSAGE_LINES]
    if result.problem_flaw:
        lines.append(f"The problem cannot judge: {result.problem_flaw}.")
    if result.warning:
        lines.append(f"Warning: {result.warning}.")
    lines += _speed(result)
    if result.status is Status.PASS or result.reason == ALLOWED:
        advice = _speed_advice(result)
    return printable("\n".join([*lines, f"Next: {_BY_REASON.get(result.reason or '', advice)}"]))


def advice_by_status() -> dict[Status, str]:
    """What each status means and asks for, whatever the row."""
    return {status: f"{what}. {advice or 'Make it faster.'}" for status, (what, advice) in _BY_STATUS.items()}


def _speed(result: Result) -> list[str]:
    if not result.time_us:
        return []
    text = f"It takes {duration(result.time_us)}"
    if result.speedup and result.reference_time_us:
        text += f" and PyTorch {duration(result.reference_time_us)}: a speedup of {figure(result.speedup)}x"
        text += f", {result.verdict}" if result.verdict else ""
    lines = [text + (", on the CPU." if result.device == "cpu" else ".")]
    if result.lowered_speedup:
        lines.append(
            f"With the allowed precision in PyTorch too, the speedup is {figure(result.lowered_speedup)}x."
        )
    for rate, ceiling, unit, what in (
        (result.gbps, result.ceiling_gbps, "GB/s", "a plain copy"),
        (result.tflops, result.ceiling_tflops, "TFLOP/s", "a large matrix product"),
    ):
        if rate and ceiling:
            lines.append(
                f"That is {figure(rate)} {unit}, {rate / ceiling:.0%} of what {what} reaches on this GPU."
            )
    return lines


def _speed_advice(result: Result) -> str:
    if not result.time_us:
        if result.ruled_out:
            return "Remove the cause of the warning."
        return "It has no time yet, so have it timed."
    # On the CPU the rest may be Python's own time.
    if result.device != "cpu" and result.own_share is not None and result.own_share < _MOSTLY_PYTORCH:
        return (
            f"Your kernels take only {result.own_share:.0%} of the time. Fuse or replace the PyTorch calls."
        )
    if result.bound == "launch":
        return (
            f"A call takes {duration(result.wall_us)} on the host, so launch fewer kernels with less Python."
        )
    if (result.ceiling_share or 0) >= _NEAR_THE_CEILING:
        return "It is near the hardware's limit. Little is left to gain."
    if result.bound == "compute":
        return "Arithmetic bounds it: use tensor cores, and reuse tiles from shared memory and registers."
    return "Read and write each byte once, with wide, coalesced accesses; reuse what is read more than once."
