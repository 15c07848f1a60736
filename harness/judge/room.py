"""How the judge and a worker share one GPU's memory. Neither can use what the other's allocator keeps."""

import re

import torch

from harness.judge.reference import Reference
from harness.runtime.cuda_memory import reserved_bytes

_SLACK = 1.25


def make_room(size: int) -> None:
    """Gives the judge's unused GPU memory back when the worker might need it. Doing so always is slow."""
    if torch.cuda.is_initialized() and reserved_bytes() + size > _total_bytes() // 2:
        torch.cuda.empty_cache()


def both_fit(reference: Reference, our_peak_bytes: int, their_peak_bytes: int) -> bool:
    """Whether each side can keep its memory through all rounds, while the judge also draws new inputs."""
    if reference.setup.device != "cuda":
        return True
    needed = _SLACK * (our_peak_bytes + their_peak_bytes) + 2 * reference.input_bytes
    if needed < _total_bytes() // 64:  # asking the driver is slow
        return True
    return needed < torch.cuda.mem_get_info()[0] + reserved_bytes() - torch.cuda.memory_allocated()


def crowds_the_gpu(arena_bytes: int, complaint: str) -> bool:
    """Whether the judge holds so much that a worker's shortage is not the candidate's fault."""
    if not torch.cuda.is_initialized():
        return False
    held, total = reserved_bytes() + arena_bytes, _total_bytes()
    wanted = re.search(r"Tried to allocate (\d+\.?\d*) GiB", complaint)
    return held > total // 4 and not (wanted and float(wanted[1]) * 2**30 > total - arena_bytes)


def _total_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)
