"""Finds the outputs that a later write in place would change together with something else."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch

from harness.runtime.trees import flatten, raw_bytes

Aliases = set[tuple[str, str | int]]


def aliases(output: Any, given: Sequence[torch.Tensor]) -> Aliases:
    """An output's path, with that of another output or the position in `given`, for each two that overlap."""
    outputs = sorted((path, leaf) for path, leaf in flatten(output).items() if isinstance(leaf, torch.Tensor))
    found: Aliases = {(path, other) for (path, a), (other, b) in combinations(outputs, 2) if _overlap(a, b)}
    return found | {(path, at) for path, a in outputs for at, b in enumerate(given) if _overlap(a, b)}


def to_copy(found: Aliases, wanted: Aliases) -> set[str]:
    """One output of each pair that should not overlap: if possible, one that should overlap nothing."""
    bound = {each for pair in wanted for each in pair}
    return {other if path in bound and isinstance(other, str) else path for path, other in found - wanted}


def _overlap(*both: torch.Tensor) -> bool:
    """Byte by byte, since the chunks of one tensor may interleave and have none in common."""
    if not all(each.layout is torch.strided and each.numel() for each in both):
        return False
    starts = [each.data_ptr() for each in both]
    ends = [each.data_ptr() + raw_bytes(each).numel() for each in both]
    if both[0].device != both[1].device or max(starts) >= min(ends):
        return False
    marks = torch.zeros(max(ends) - min(starts), dtype=torch.bool, device=both[0].device)
    first, second = (
        _bytes_of(each, marks, start - min(starts)) for each, start in zip(both, starts, strict=True)
    )
    first.fill_(True)
    return bool(second.any())


def _bytes_of(tensor: torch.Tensor, marks: torch.Tensor, offset: int) -> torch.Tensor:
    size = tensor.element_size()
    return marks.as_strided((*tensor.shape, size), (*(size * each for each in tensor.stride()), 1), offset)
