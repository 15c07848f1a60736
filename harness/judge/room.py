"""How the judge and a worker share one GPU's memory. Neither can use what the other's allocator keeps."""

import contextlib
import re

import torch

from harness.core.result import Finding, Status
from harness.judge.reference import Reference
from harness.runtime.cuda_memory import failed_allocations, reserved_bytes
from harness.system.gpu_state import foreign_bytes, used_share

_SLACK = 1.25
_OURS_SHARE = 0.85
_FULL_SHARE = 0.8


def make_room(size: int) -> None:
    """Gives the judge's unused GPU memory back when the worker might need it. Doing so always is slow."""
    if torch.cuda.is_initialized() and reserved_bytes() + size > _total_bytes() // 2:
        torch.cuda.empty_cache()


def is_all_ours() -> bool:
    """Whether other processes hold little of the GPU's memory."""
    with contextlib.suppress(RuntimeError):  # the row will find out what is wrong
        free, total = torch.cuda.mem_get_info()
        return bool(free + reserved_bytes() > _OURS_SHARE * total)
    return False


def both_fit(reference: Reference, peak_bytes: int) -> bool:
    """Whether the judge can draw inputs and call the reference while the worker keeps what it holds now."""
    if reference.setup.device != "cuda":
        return True
    needed = _SLACK * peak_bytes + 2 * reference.input_bytes
    if needed < _total_bytes() // 64:  # asking the driver is slow
        return True
    return needed < torch.cuda.mem_get_info()[0] + reserved_bytes() - torch.cuda.memory_allocated()


def taken_by_strangers() -> Finding | None:
    """In place of a shortage of memory for which other programs may be to blame."""
    if not torch.cuda.is_initialized() or (held := foreign_bytes()) < _total_bytes() // 20:
        return None
    message = (
        f"out of memory while another process holds {held / 2**30:.0f} GiB of the GPU; end it, and --resume"
    )
    return Finding(Status.HARNESS_ERROR, "out_of_memory", message)


def crowds_the_gpu(arena_bytes: int, complaint: str) -> bool:
    """Whether the judge holds so much that a worker's shortage is not the candidate's fault."""
    if not torch.cuda.is_initialized():
        return False
    held, total = reserved_bytes() + arena_bytes, _total_bytes()
    wanted = re.search(r"Tried to allocate (\d+\.?\d*) GiB", complaint)
    return held > total // 4 and not (wanted and float(wanted[1]) * 2**30 > total - arena_bytes)


def may_have_lacked_room(has_passed: bool, failed_before: int) -> bool:
    """`failed_before` is the count of the judge's failed allocations when the row began."""
    return failed_allocations() > failed_before or (not has_passed and (used_share() or 0) > _FULL_SHARE)


def _total_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)
