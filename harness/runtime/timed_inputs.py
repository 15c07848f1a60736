"""The inputs and outputs of one round of timed calls, as they lie in the arena.

The arena holds a block for each call: its inputs with every bit inverted, then room for its outputs.
Each call reads the first block, so the addresses stay the same while the values change.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from harness.protocol.worker import Description, Layout, Slot
from harness.runtime.arena import Arena
from harness.runtime.cuda_memory import copy_on_stream
from harness.runtime.laid_out import is_laid_out
from harness.runtime.models import seed_all
from harness.runtime.timer import Calls
from harness.runtime.trees import decode, describe, flatten, tensors_in

# Bound before a candidate can replace them.
_torch_invert, _torch_copy, _set_stream = torch.bitwise_not, torch.Tensor.copy_, torch.cuda.set_stream
_numpy_invert, _move = np.invert, ctypes.memmove


def _invert(words: torch.Tensor) -> None:
    """The CPU uses one thread, as `_copy` does: threads that wait for busy cores blur the judge's clock."""
    if words.is_cpu:
        _numpy_invert(array := words.numpy(), out=array)
    else:
        _torch_invert(words, out=words)


def _copy(place: torch.Tensor, source: torch.Tensor) -> None:
    is_on_host = place.is_cpu and source.is_cpu and type(source) is torch.Tensor
    if is_on_host and place.dtype == source.dtype and is_laid_out(place) and is_laid_out(source):
        _move(place.data_ptr(), source.data_ptr(), place.nbytes)
    else:
        _torch_copy(place, source)


def _is_plainly_like(output: Any, place: torch.Tensor) -> bool:
    return (
        type(output) is torch.Tensor
        and (output.dtype, output.shape, output.layout) == (place.dtype, place.shape, place.layout)
        and output.is_cuda
        and is_laid_out(output)
        and output.data_ptr() != 0
    )


def input_blocks(arena: Arena, layout: Layout, count: int) -> torch.Tensor:
    """A row a call, in words, since inverting bytes is slower."""
    blocks = arena.data[: count * layout["block_bytes"]].view(count, layout["block_bytes"])
    return blocks[:, : layout["input_bytes"]].view(torch.int64)


def stacked(arena: Arena, layout: Layout, slot: Slot, count: int) -> torch.Tensor:
    """One slot of every block, along a new first axis."""
    step = layout["block_bytes"]
    strides = [step // getattr(torch, slot["dtype"]).itemsize, *slot["strides"]]
    size = (count - 1) * step + slot["bytes"]
    return arena.view({**slot, "shape": [count, *slot["shape"]], "strides": strides, "bytes": size})


class TimedInputs(Calls):
    """`trees` has each call's arguments, since plain values may differ. `described` gets what it returned."""

    def __init__(self, arena: Arena, layout: Layout, trees: list[Any], inputs: list[Any]) -> None:
        super().__init__(len(trees))
        tensors = tensors_in(inputs)
        self.described: list[dict[str, Description]] = []
        self.storages: list[dict[str, StorageWeakRef]] = []  # where each call's outputs lay
        self._arena = arena
        self._seed = layout["seed"]
        self._arguments = [list(decode(tree, tensors)) for tree in trees]
        self._blocks = input_blocks(arena, layout, self.count).unbind()
        self._updated = {f"input {index}": tensors[index] for index in layout["updated"]}
        self._outputs = {
            path: stacked(arena, layout, slot, self.count).unbind()
            for path, slot in layout["outputs"].items()
        }
        is_lone = [*self._outputs] == ["output"] and self._outputs["output"][0].is_contiguous()
        self._lone = self._outputs["output"] if is_lone else ()
        # Where an output lies moves a call's time by up to 0.5 us or 2%. Holding on to each one gives
        # the next another address, from memory that the allocator is made to fetch now.
        self._held: list[Any] | None = None
        if arena.data.is_cuda and self.count > 1:
            self._held = [torch.empty_like(place) for places in self._outputs.values() for place in places]
            self._held.clear()

    def begin(self) -> None:
        self._arena.pull()

    def load(self, call: int, inputs: list[Any]) -> list[Any]:
        seed_all(self._seed, "call")
        if call:
            _copy(self._blocks[0], self._blocks[call])
        return self._arguments[call]

    def unlock(self) -> None:
        _invert(self._blocks[0])

    def keep(self, call: int, output: Any, stream: torch.cuda.Stream | None = None) -> None:
        """After a call that waits for the GPU, the judge's clock counts the host's time in here."""
        if stream is not None:
            if self._lone and _is_plainly_like(output, place := self._lone[call]):
                return copy_on_stream(place.data_ptr(), output.data_ptr(), place.nbytes, stream.cuda_stream)
            _set_stream(stream)
        leaves = flatten(output) | self._updated
        for path, places in self._outputs.items():
            leaf, place = leaves.get(path), places[call]
            if isinstance(leaf, torch.Tensor) and (leaf.shape, leaf.layout) == (place.shape, place.layout):
                _copy(place, leaf.detach() if leaf.requires_grad else leaf)

    def note(self, output: Any) -> None:
        leaves = flatten(output)
        self.storages.append(
            {
                path: StorageWeakRef(leaf.untyped_storage())
                for path, leaf in leaves.items()
                if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout is torch.strided
            }
        )
        self.described.append({path: describe(leaf) for path, leaf in leaves.items()})
        if self._held is not None:
            self._held.append(output)

    def end(self) -> None:
        self._held = None
        self._arena.push()
