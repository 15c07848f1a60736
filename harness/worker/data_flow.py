"""Follows a call's values through PyTorch's operators, to see whether any from elsewhere reach the output.

Memory that changes between two operators was written by the candidate's kernels, in whatever language.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from harness.protocol.worker import Follow, Followed, Nearness
from harness.runtime import torch_private
from harness.runtime.torch_private import OpOverload
from harness.worker.guards import PoisonedMemory, bytes_of
from harness.worker.stock import allocated_tensors, has_values, storage_key
from harness.worker.watching import CONSTANT, EMPTY, FULL, leaves, operator_name, written_by

_WORDS = 2**22  # that are hashed at once
_PIECE = 2**24
_KEPT_RESULTS, _KEPT_BYTES = 4, 2**30
_NEW_VALUES = EMPTY | CONSTANT | FULL  # they take only a shape from their argument
_ARITHMETIC = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)

_UNUSED = "nothing that they write reaches the output"
_COPIED = "they only copy values, or write what has no effect"
_NEEDLESS = "a result of PyTorch's is right without them"
_UNWATCHED = "a tensor was made where PyTorch's operators are not watched, as in another thread"


class Source(Enum):
    GIVEN = auto()  # there before the call, as inputs and weights are
    TORCH = auto()
    COPIED = auto()  # from what was given, by the candidate
    OWN = auto()


class _Contents(NamedTuple):
    """Of one storage. `numbers` is a hash of all the Python numbers that went into it."""

    digest: int
    source: Source
    numbers: int = 0
    is_after_own: bool = False  # the candidate's kernels had a hand in it, with or without effect
    is_from_inputs: bool = False  # by way of PyTorch's operators and of copies

    @property
    def is_own(self) -> bool:
        """Zeros that a kernel works out look like anyone's, but PyTorch cannot answer without the inputs."""
        return self.source in (Source.OWN, Source.COPIED) or (self.is_after_own and not self.is_from_inputs)


class DataFlow(PoisonedMemory):
    """Stale memory could hold a kernel's result already, so the call before must have had other inputs."""

    def __init__(self, request: Follow, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.is_doubtful = False
        self._inputs, self._outputs = inputs, request.outputs
        self._unchanging = set() if request.in_place else set(map(storage_key, _with_values(inputs)))
        self._has_met_strangers = False
        self._deadline = time.monotonic() + request.seconds
        self._storages: dict[StorageWeakRef, _Contents] = {}
        self._not_own: dict[int, _Contents] = {}  # by digest
        self._numbers = 0  # of all operators so far, since a kernel may have read any result
        # PyTorch's, of an output's size, each with its numbers.
        self._results: deque[tuple[torch.Tensor, int]] = deque(maxlen=_KEPT_RESULTS)
        for tensors, are_inputs in ((_with_values(inputs), True), (allocated_tensors(), False)):
            for tensor in (each for each in tensors if storage_key(each) not in self._storages):
                self._record(tensor, _Contents(_digest(tensor), Source.GIVEN, is_from_inputs=are_inputs))

    def following(self) -> contextlib.AbstractContextManager[Any]:
        return self

    def run_aten(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator_name(func)
        keeps_values = (func.is_view and name != "lift_fresh") or torch.Tag.inplace_view in func.tags
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if keeps_values or is_captured or time.monotonic() > self._deadline:
            return func(*args, **kwargs)
        with torch_private.without_torch_function():
            if name == "lift_fresh":  # torch.tensor, whose values come from the host
                for tensor in _with_values(args):
                    self._record(tensor, _Contents(digest := _digest(tensor), Source.TORCH, digest))
            given = _with_values((args, kwargs))
            overwritten = [each for each in _with_values(kwargs.get("out")) if _is_whole(each)]
            read = [each for each in given if name not in _NEW_VALUES and not _is_among(each, overwritten)]
            parents = [self._look_at(each) for each in read]
            before = set(map(storage_key, given))
        result = super().run_aten(func, args, kwargs)
        numbers = [repr(leaf) for leaf in leaves((args, kwargs)) if isinstance(leaf, int | float | complex)]
        self._numbers = hash((self._numbers, *numbers))
        with torch_private.without_torch_function():
            new = [each for each in _with_values(result) if storage_key(each) not in before]
            for tensor in (*new, *_with_values(written_by(func, args, kwargs))):
                self._note_result(tensor, parents, hash((*numbers, *(each.numbers for each in parents))))
        return result

    def begin_opaque_operator(self) -> Callable[[], None]:
        """For PyTorch's work on unknown tensors. Call what it gives once that is done."""
        kept = {storage_key(each) for each, _ in self._results}
        tensors = [each for each in allocated_tensors() if storage_key(each) not in kept]
        for tensor in (each for each in tensors if storage_key(each) not in self._storages):
            self._record(tensor, _Contents(_digest(tensor), Source.GIVEN))
        parents = [self._look_at(each) for each in (*_with_values(self._inputs), *tensors)]

        def note_results() -> None:
            for tensor in tensors:
                self._note_result(tensor, parents, 0)

        return note_results

    def conclude(self, outputs: Mapping[str, Any], state: list[torch.Tensor]) -> Followed:
        """Inputs and state count too, since a problem may be to update them."""
        if time.monotonic() > self._deadline:
            return Followed(error="that takes too long; --timeout allows more")
        numbers: list[object] = [repr(leaf) for leaf in outputs.values() if isinstance(leaf, int | float)]
        causes = set()
        for path, leaf in [*outputs.items(), *(("", tensor) for tensor in (*self._inputs, *state))]:
            for tensor in _with_values(leaf):
                contents = self._look_at(tensor)
                earlier = self._torch_had(tensor, self._outputs.get(path))
                if not contents.is_own:
                    numbers.append(contents.numbers if earlier is None else earlier)
                    causes.add(_COPIED if contents.is_after_own else _UNUSED)
                elif earlier is not None:
                    causes.add(_NEEDLESS)
                else:
                    return Followed(is_doubtful=self.is_doubtful)
        if self._has_met_strangers:
            return Followed(error=_UNWATCHED)
        cause = next((each for each in (_NEEDLESS, _COPIED) if each in causes), _UNUSED)
        return Followed(cause, str(hash(tuple(numbers))))

    def _look_at(self, tensor: torch.Tensor) -> _Contents:
        if (digest := self._new_digest(tensor)) is None:
            return self._storages[storage_key(tensor)]
        # On a GPU the launches show whose work it is. Memory that cannot grow is not from torch's allocator.
        is_new = storage_key(tensor) not in self._storages and digest not in self._not_own
        if is_new and tensor.is_cpu and tensor.untyped_storage().resizable():
            self._has_met_strangers = True
            return self._record(tensor, _Contents(digest, Source.TORCH, is_from_inputs=True))
        if (same := self._not_own.get(digest)) is None:
            return self._record(tensor, _Contents(digest, Source.OWN, self._numbers, is_after_own=True))
        source = Source.COPIED if same.source is Source.GIVEN else Source.TORCH
        return self._record(tensor, same._replace(source=source, numbers=self._numbers, is_after_own=True))

    def _note_result(self, tensor: torch.Tensor, parents: list[_Contents], numbers: int) -> None:
        if (digest := self._new_digest(tensor)) is None:
            return
        is_after_own = any(each.is_after_own for each in parents)
        same = self._not_own.get(digest)
        is_new = not same and any(each.source is Source.OWN for each in parents)
        if is_new and not _is_all_zeros(tensor):  # as `0 * own` is
            self._record(tensor, _Contents(digest, Source.OWN, numbers, is_after_own))
            return
        numbers = same.numbers if same and same.is_from_inputs else numbers  # which then made no difference
        is_from_inputs = any(each and each.is_from_inputs for each in (same, *parents))
        self._record(tensor, _Contents(digest, Source.TORCH, numbers, is_after_own, is_from_inputs))
        if is_from_inputs and self._is_as_large_as_an_output(tensor):
            while (
                self._results and tensor.nbytes + sum(each.nbytes for each, _ in self._results) > _KEPT_BYTES
            ):
                self._results.popleft()
            with contextlib.suppress(torch.OutOfMemoryError):
                self._results.append((tensor.detach().clone(memory_format=torch.contiguous_format), numbers))

    def _new_digest(self, tensor: torch.Tensor) -> int | None:
        """None if its storage is as it was last recorded."""
        known = self._storages.get(storage_key(tensor))
        if known and self._is_settled(tensor, known):
            return None
        digest = _digest(tensor)
        return None if known and known.digest == digest else digest

    def _is_settled(self, tensor: torch.Tensor, known: _Contents) -> bool:
        """Saves hashing a whole sequence for each step of a loop over it."""
        is_a_step = not (_is_whole(tensor) or self._is_as_large_as_an_output(tensor))
        return storage_key(tensor) in self._unchanging or (known.source is Source.OWN and is_a_step)

    def _is_as_large_as_an_output(self, tensor: torch.Tensor) -> bool:
        return any(tensor.numel() == each.elements for each in self._outputs.values())

    def _record(self, tensor: torch.Tensor, contents: _Contents) -> _Contents:
        self._storages[storage_key(tensor)] = contents
        if contents.source in (Source.GIVEN, Source.TORCH):
            self._not_own.setdefault(contents.digest, contents)
        return contents

    def _torch_had(self, output: torch.Tensor, wanted: Nearness | None) -> int | None:
        """The numbers that went into the first result that is as good as the output, if there is one."""
        kind = output.numel(), output.dtype, output.device
        for each, numbers in self._results:
            if wanted and (each.numel(), each.dtype, each.device) == kind and _is_near(each, output, wanted):
                return numbers
        return None


def _with_values(value: Any) -> list[torch.Tensor]:
    return list(filter(has_values, leaves(value)))


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_all_zeros(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _ARITHMETIC and _is_whole(tensor) and not tensor.any()


def _is_among(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(tensor is other for other in others)


def _digest(tensor: torch.Tensor) -> int:
    """Of its whole storage, worked out on its device."""
    memory, parts = bytes_of(tensor), []
    for piece in memory.split(8 * _WORDS):
        if piece.numel() % 8 or piece.data_ptr() % 8:
            piece = torch.cat([piece, piece.new_zeros(-piece.numel() % 8 + 8)])
        words = piece.view(torch.int64)
        places = torch.arange(1, 2 * len(words), 2, device=words.device)
        high = (words >> 29).bitwise_and_(2**35 - 1)  # or flips of the top bit would cancel in pairs
        parts.append(high.bitwise_xor_(words).mul_(places).sum())
    return hash((memory.numel(), *map(str, torch.stack(parts).tolist())))


def _is_near(result: torch.Tensor, output: torch.Tensor, wanted: Nearness) -> bool:
    pieces = zip(result.view(-1).split(_PIECE), output.detach().reshape(-1).split(_PIECE), strict=True)
    for had, made in pieces:
        if had.is_floating_point() and had.element_size() < 4:
            had, made = had.float(), made.float()
        if not wanted.rtol:
            is_near = torch.equal(had, made)
        else:  # as the judge compares: small values are held to the size of a typical one
            atol = wanted.rtol * float(made[:: len(made) // 4096 | 1].abs().nan_to_num_(0.0, 0.0).median())
            is_near = torch.allclose(had, made, wanted.rtol, atol, equal_nan=True)
        if not is_near:
            return False
    return True
