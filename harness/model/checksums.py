"""Sees a write to a weight that torch does not count: through `.data` or NumPy, or by a fused optimizer."""

import ctypes
import zlib
from collections.abc import Callable
from typing import Any, Protocol

import torch

from harness.runtime.trees import raw_bytes


class Checksums(Protocol):
    """They go by address, so the weights must still be where they were."""

    def guarded(self, call: Callable[[], Any]) -> tuple[bool, Any]:
        """Whether the weights have their first values, and if so what `call` gives, which may run anyway."""


def checksums_of(weights: list[torch.Tensor]) -> Checksums:
    spans = [(span.data_ptr(), len(span)) for span in map(raw_bytes, weights) if len(span)]
    if not (spans and weights[0].is_cuda):
        return _CpuChecksums(spans)
    from harness.model.gpu_checksums import GpuChecksums  # only a GPU needs Triton

    return GpuChecksums(spans, weights[0].device)


class _CpuChecksums:
    def __init__(self, spans: list[tuple[int, int]]) -> None:
        # Not by `.numpy()`, after which a weight's storage could never be resized.
        self._memory = [(ctypes.c_char * size).from_address(address) for address, size in spans]
        self._known = list(map(zlib.crc32, self._memory))

    def guarded(self, call: Callable[[], Any]) -> tuple[bool, Any]:
        if list(map(zlib.crc32, self._memory)) != self._known:
            return False, None
        return True, call()
