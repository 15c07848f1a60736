"""Runs a candidate with an empty kernel in place of each of its own, to see whether it needs them."""

import contextlib
import math
from collections import deque
from typing import Any

import torch

from harness.protocol.worker import Layout
from harness.runtime import torch_private
from harness.runtime.torch_private import OpOverload
from harness.worker import cupti, launch_sites, origin
from harness.worker.guards import is_fresh
from harness.worker.stock import allocated_tensors, has_values
from harness.worker.watching import EMPTY, Watcher, operator_name

_SPARES = 4
_FILL = 0.75  # NaN would make `0 * own` matter


class Skipper:
    """Skips them for the rest of the process. It is made before the import, which may capture a graph."""

    def __init__(self, libraries: list[str]) -> None:
        self._libraries = libraries
        self._is_own: dict[str, bool] = {}
        self._for_good = contextlib.ExitStack()
        cupti.recorder().load_empty_kernel()
        self._for_good.enter_context(launch_sites.watching(self._should_skip))

    def _should_skip(self, symbol: str) -> bool:
        if symbol not in self._is_own:
            launch_sites.note(symbol)
            self._is_own[symbol] = True
            with contextlib.suppress(cupti.Unavailable):
                self._is_own[symbol] = bool(origin.own_kernels([symbol], self._libraries))
        return self._is_own[symbol]


class Spares(Watcher):
    """Fills what `torch.empty` returns, and keeps what a library may have written the answer into."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._sizes = {math.prod(slot["shape"]) for slot in layout["outputs"].values()}
        self._new: deque[torch.Tensor] = deque(maxlen=_SPARES)

    def run_aten(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        with torch_private.without_torch_function():
            if operator_name(func) in EMPTY and is_fresh(result, kwargs) and result.is_cuda:
                result.fill_(_FILL if result.is_floating_point() else 0)
                torch.cuda.current_stream().synchronize()
                if result.numel() in self._sizes:
                    self._new.append(result)
        return result

    def in_place_of(self, leaves: dict[str, Any]) -> list[dict[str, Any]]:
        """Outputs that have a recent tensor of its size and dtype in place of their only one."""
        tensors = [(path, leaf) for path, leaf in leaves.items() if has_values(leaf)]
        if len(tensors) != 1:
            return []
        ((path, output),) = tensors
        alike = {
            each.data_ptr(): each
            for each in (*allocated_tensors(), *self._new)
            if (each.numel(), each.dtype, each.device) == (output.numel(), output.dtype, output.device)
        }
        alike.pop(output.data_ptr(), None)
        return [leaves | {path: each.reshape(output.shape)} for each in [*alike.values()][-2 * _SPARES :]]
