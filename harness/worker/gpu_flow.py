"""Follows values on a GPU, where a library's kernels can also run outside PyTorch's operators."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from functools import partialmethod
from typing import Any

import torch

from harness.protocol.worker import Follow
from harness.runtime import torch_private
from harness.runtime.fake_gpu import patched
from harness.runtime.torch_private import OpOverload, hide_from_dynamo
from harness.worker import cupti, gpu_kernels, launch_sites
from harness.worker.data_flow import DataFlow

_MOST_REPLAYS = 4  # each hashes all memory twice


class GpuDataFlow(DataFlow):
    """What such a kernel writes looks like the candidate's work, so `is_doubtful` is set if one ran.

    It is set too if the candidate's kernels are not those that were `traced`: it may act for the watcher.
    """

    def __init__(
        self, request: Follow, inputs: list[torch.Tensor], libraries: list[str], traced: list[cupti.Activity]
    ) -> None:
        super().__init__(request, inputs)
        self._traced = traced
        self._libraries = libraries
        self._inside: set[int] = set()  # threads that are in an operator
        self._ran: list[cupti.Activity] = []
        self._watched: Counter[str] = Counter()
        self._replays = 0

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        recorder, graph = cupti.recorder(), torch.cuda.CUDAGraph
        recorder.start()
        try:
            replay = partialmethod(lambda each, real: self._replay(each, real), graph.replay)
            with launch_sites.watching(self._note), patched(graph, replay=replay), self:
                yield
            self._collect()
        finally:
            recorder.stop()
        ran = Counter(each.kernel for each in self._ran if each.kernel)
        unwatched = set(ran - self._watched)
        own = self._own_among(unwatched)
        followed, traced = (
            Counter((each.kernel, each.shape) for each in activities if each.kernel in own)
            for activities in (self._ran, self._traced)
        )
        self.is_doubtful = any(map(_may_compute, unwatched - own)) or followed != traced

    def run_aten(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._watching():
            return super().run_aten(func, args, kwargs)

    def _replay(self, graph: torch.cuda.CUDAGraph, real: Any) -> None:
        """A graph with none of the candidate's kernels is like an operator that may read all memory."""
        self._replays += 1
        if self._replays > _MOST_REPLAYS or torch.cuda.is_current_stream_capturing():
            real(graph)
            return
        with self._watching(), torch_private.without_modes():
            note_results = self.begin_opaque_operator()
            self._collect()
            real(graph)
            if not self._own_among(self._collect()):
                note_results()

    def _own_among(self, symbols: set[str]) -> set[str]:
        with contextlib.suppress(cupti.Unavailable):
            return gpu_kernels.own_among(symbols, self._libraries)
        return set()

    def _collect(self) -> set[str]:
        self._ran += (activities := cupti.recorder().collect())
        return {each.kernel for each in activities if each.kernel}

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        self._inside.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._inside.discard(thread)

    def _note(self, symbol: str) -> None:
        if threading.get_ident() not in self._inside or symbol not in launch_sites.sites:
            launch_sites.note(symbol)
        if threading.get_ident() in self._inside:
            self._watched[symbol] += 1


hide_from_dynamo(GpuDataFlow._replay)


def _may_compute(symbol: str) -> bool:
    """A graph's replay fills in seeds, and the driver copies with kernels of its own."""
    return not (symbol.startswith(("memcpy", "memset")) or "FillFunctor" in symbol)
