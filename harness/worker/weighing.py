"""The most memory that a call of the reference holds at once, found on tensors without values."""

import contextlib
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from harness.protocol.worker import WeighCall, Weighed
from harness.runtime.fake_gpu import fake_cuda
from harness.runtime.models import Setup
from harness.runtime.torch_private import DispatchMode
from harness.runtime.trees import tensors_in


def weigh(request: WeighCall) -> Weighed:
    setup, watch, finished = Setup.of(request.setup), _Peak(), False
    with contextlib.suppress(Exception), fake_cuda("meta", request.capability), watch:
        reference = setup.load_reference()
        inputs = setup.make_inputs(reference, setup.seed)
        setup.make_model(reference, reference.Model)(*inputs)
        finished = True
    return Weighed(watch.peak_bytes, finished)


class _Peak(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            self._sizes[StorageWeakRef(storage)] = storage.nbytes()
        if sum(self._sizes.values()) > self.peak_bytes:
            self._sizes = {each: size for each, size in self._sizes.items() if not each.expired()}
            self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))
        return result
