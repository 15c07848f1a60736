"""Hands one trial's inputs to the worker, and checks what comes back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.core.result import Finding, Status
from harness.judge.closeness import same_bytes
from harness.judge.comparison import check_field_names, check_outputs, check_structure, check_value, incorrect
from harness.judge.outside_clock import OutsideClock
from harness.judge.reference import Expectation, Reference
from harness.judge.room import crowds_the_gpu, make_room, taken_by_strangers
from harness.protocol.judge import Pause
from harness.protocol.link import WorkerLink
from harness.protocol.worker import Call, Called, CallMode, Layout, R, Request, Slot
from harness.runtime.arena import Arena
from harness.runtime.storages import arrangement, by_storage, stored_bytes
from harness.runtime.timed_inputs import input_blocks
from harness.runtime.trees import decode, dtype_name, encode_inputs, raw_bytes, tensors_in

_ALIGNMENT = 512
_GUARD_BYTES = 8192
_MOST_BLOCKS = 15
_MOST_COPIES = 16
_TIMED_INPUT_BYTES = {"cuda": 3 * 2**29, "cpu": 2**26}
_POISON = 0xFF  # NaN in every float type, so a read outside an input spoils the result


class Exchange:
    """Inputs lie in the arena between guard bands, and the outputs after them.

    For timed calls the arena has room for `blocks` such blocks, one after the other.
    """

    def __init__(
        self,
        link: WorkerLink,
        reference: Reference,
        ask_supervisor: Callable[[Pause], object],
        clock: OutsideClock | None = None,
    ) -> None:
        self.clock = clock
        self.link = link
        self.reference = reference
        self.accepted_errors: dict[str, float] = {}
        self._ask_supervisor = ask_supervisor
        self._arena: Arena | None = None
        self.layout: Layout  # of what was staged last
        self.arrangement: list[Any] = []  # of those inputs

    def close(self) -> None:
        if self._arena:
            self._arena.close()
            self._arena = None

    @property
    def arena(self) -> Arena:
        assert self._arena is not None, "stage() comes first"
        return self._arena

    @property
    def blocks(self) -> int:
        return self._fitting(self.arena.size)

    @contextlib.contextmanager
    def worker_paused(self) -> Iterator[None]:
        """Its threads can neither slow the reference down nor look at inputs ahead of their call."""
        self._ask_supervisor(Pause(True))
        try:
            yield
        finally:
            self._ask_supervisor(Pause(False))

    @contextlib.contextmanager
    def layout_kept(self) -> Iterator[None]:
        layout = self.layout
        try:
            yield
        finally:
            self.layout = layout

    def stage(self, expectation: Expectation, timed: bool = False) -> None:
        """Writes the inputs and wipes the rest. Timed calls hand in the inputs that they update, too."""
        paths = [path for path, each in expectation.descriptions.items() if each["kind"] == "tensor"]
        updated = [i for i in expectation.changed_inputs if timed and i not in expectation.returned_inputs]
        outputs = {path: expectation.values[path] for path in [*paths, *(f"input {i}" for i in updated)]}
        self._stage(expectation.inputs, outputs, expectation.trial.seed)
        self.layout["updated"] = updated

    def wipe(self, blocks: int) -> None:
        self.arena.data[: blocks * self.layout["block_bytes"]].fill_(_POISON)

    def write_locked(self, sets: list[list[Any]]) -> None:
        """Writes a round's inputs, a block a set, for runtime/timed_inputs.py."""
        for block, inputs in enumerate(sets):
            for slot, group in self._storages(inputs):
                self._region(slot, block).copy_(stored_bytes(group))
        input_blocks(self.arena, self.layout, len(sets)).bitwise_not_()
        self.arena.push()

    def writer(self, inputs: list[Any]) -> Callable[[], None]:
        """Gives what writes one call's inputs, in so few launches that a waiting stream can take them."""
        copies = [(self._region(slot), stored_bytes(group)) for slot, group in self._storages(inputs)]

        def write() -> None:
            for place, source in copies:
                place.copy_(source)

        if len(copies) > _MOST_COPIES:
            write()
            whole = self.arena.data[: self.layout["input_bytes"]]
            copies = [(whole, whole.clone())]
        return write

    def stage_tensors(self, named: dict[str, torch.Tensor]) -> None:
        self._stage([named], {}, 0)

    def stage_outputs(self, outputs: dict[str, torch.Tensor], inputs: list[Any], seed: int) -> None:
        """Makes room for tensors like `outputs`, whatever `inputs` would give."""
        self._stage(inputs, outputs, seed)

    def _stage(self, tree: list[Any], outputs: dict[str, torch.Tensor], seed: int) -> None:
        end = _GUARD_BYTES

        def place(group: list[torch.Tensor], size: int, as_stored: bool) -> list[Slot]:
            nonlocal end
            offset, end = end, end + -(-size // _ALIGNMENT) * _ALIGNMENT + _GUARD_BYTES
            return [_slot(tensor, offset, size, as_stored) for tensor in group]

        inputs: dict[int, Slot] = {}
        for group in by_storage(tree):
            inputs.update(zip(map(id, group), place(group, stored_bytes(group).numel(), True), strict=True))
        input_bytes = end - _GUARD_BYTES if outputs else end
        slots = {path: place([each], raw_bytes(each).numel(), False)[0] for path, each in outputs.items()}
        self.arrangement = arrangement(tree)
        self.layout = {
            "block_bytes": end,
            "input_bytes": input_bytes,
            "tree": encode_inputs(tree),
            "inputs": [inputs[id(tensor)] for tensor in tensors_in(tree)],
            "outputs": slots,
            "seed": seed,
            "updated": [],
        }
        if not self._arena or self._arena.size < end:
            self._share(end)
        self.wipe(1)
        for slot, group in self._storages(tree):
            self._region(slot).copy_(stored_bytes(group))
        self.arena.push()

    def _storages(self, tree: list[Any]) -> list[tuple[Slot, list[torch.Tensor]]]:
        """The staged inputs that share a storage, and where that lies."""
        slots = dict(zip(map(id, tensors_in(tree)), self.layout["inputs"], strict=True))
        return [(slots[id(group[0])], group) for group in by_storage(tree)]

    def _fitting(self, room: int) -> int:
        return int(max(1, min(_MOST_BLOCKS, room // self.layout["block_bytes"])))

    def _share(self, block_bytes: int) -> None:
        """On the GPU if the worker can map it there, else through the host."""
        make_room(2 * block_bytes)
        for on_gpu in (True, False):
            self.close()
            room = _TIMED_INPUT_BYTES[self.reference.setup.device if on_gpu else "cpu"]
            size = block_bytes * self._fitting(room if self.reference.settings.timing else 0)
            self._arena = Arena(size, self.reference.setup.device, on_gpu=on_gpu)
            reply = self.link.ask("check", self.arena.describe(), [self.arena.fd])
            if reply.refusal is None:
                return
        raise Finding(Status.HARNESS_ERROR, "no_worker", "the worker could not map the inputs")

    def staged_inputs(self) -> list[Any]:
        return list(decode(self.layout["tree"], [self.arena.view(slot) for slot in self.layout["inputs"]]))

    def outputs(self) -> dict[str, torch.Tensor]:
        slots = self.layout["outputs"].items()
        return {path: self.arena.view(slot) for path, slot in slots if not path.startswith("input ")}

    def call(self, mode: CallMode) -> Called:
        return self.ask("check", Call(self.layout, mode))

    def ask(self, phase: str, request: Request[R], keep_memory: bool = False) -> R:
        """Sends a request that works on the staged inputs."""
        self.arena.push()
        if not keep_memory:
            make_room(2 * self.arena.size)
        try:
            reply = self.link.ask(phase, request)
        except Finding as finding:
            if finding.reason == "out_of_memory" and (
                taken_by_strangers() or crowds_the_gpu(self.arena.size, finding.message)
            ):
                raise torch.OutOfMemoryError("no room was left for the candidate") from None
            raise
        self.arena.pull()
        return reply

    def check(self, reply: Called, expectation: Expectation) -> float:
        """Every check on one call. Returns the largest error."""
        described = reply.outputs or {}
        check_structure(described, expectation)
        strict = self.reference.settings.protocol == "strict"
        if strict:
            check_field_names(reply.field_names or {}, expectation)
            self._check_guards(expectation)
        if strict and reply.overrun:
            raise incorrect("out_of_bounds", reply.overrun)
        outputs = {path: each.get("value") for path, each in described.items()} | self.outputs()
        errors = check_outputs(outputs, expectation, self.reference)
        for path, error in errors.items():
            self.accepted_errors[path] = max(self.accepted_errors.get(path, 0.0), error)
        if strict:
            self._check_inputs(expectation)
        return max(errors.values(), default=0.0)

    def _check_inputs(self, expectation: Expectation) -> None:
        """Catches an input used as scratch, and one that the reference updates but the candidate does not."""
        for index, original in enumerate(tensors_in(expectation.inputs)):
            slot = self.layout["inputs"][index]
            untouched = same_bytes(raw_bytes(self.arena.view(slot)), raw_bytes(original))
            if index not in expectation.changed_inputs:
                if not untouched:
                    name = self._input_name(index, expectation)
                    raise incorrect("input_changed", f"{name} was changed; the reference leaves it alone")
            elif not (untouched and index in expectation.returned_inputs):
                try:
                    check_value(f"input {index}", self.arena.view(slot), expectation, self.reference)
                except Finding as finding:
                    if untouched:
                        finding.message = f"an update in place is missing: {finding.message}"
                    raise
        changed = {self.layout["inputs"][index]["offset"] for index in expectation.changed_inputs}
        for slot, group in self._storages(expectation.inputs):
            has_more = slot["offset"] not in changed and (len(group) > 1 or slot["storage_offset"])
            if has_more and not same_bytes(self._region(slot), stored_bytes(group)):
                raise incorrect("out_of_bounds", "a tensor that an input is a slice of was written beside it")

    def _input_name(self, index: int, expectation: Expectation) -> str:
        """Upstream gradients travel as the last inputs."""
        if self.reference.setup.backward and (at := index - len(tensors_in(expectation.inputs[:-1]))) >= 0:
            return f"the upstream gradient of {list(expectation.inputs[-1]['upstream'])[at]}"
        return f"input {index}"

    def _check_guards(self, expectation: Expectation) -> None:
        """Catches a write just outside an input."""
        half = _GUARD_BYTES // 2
        for index, slot in enumerate(self.layout["inputs"]):
            start, end = slot["offset"], slot["offset"] + slot["bytes"]
            bands = torch.stack(
                [self.arena.data[start - half : start], self.arena.data[end : end + half]]
            ).cpu()
            for side, band in zip(("before", "after"), bands, strict=True):
                if (band != _POISON).any():
                    name = self._input_name(index, expectation)
                    raise incorrect("out_of_bounds", f"memory just {side} {name} was written")

    def _region(self, slot: Slot, block: int = 0) -> torch.Tensor:
        start = block * self.layout["block_bytes"] + slot["offset"]
        return self.arena.data[start : start + slot["bytes"]]


def _slot(tensor: torch.Tensor, offset: int, size: int, as_stored: bool) -> Slot:
    return Slot(
        offset=offset,
        bytes=size,
        storage_offset=int(tensor.storage_offset()) if as_stored and tensor.numel() else 0,
        shape=list(tensor.shape),
        strides=list(tensor.stride()),
        dtype=dtype_name(tensor.dtype),
    )
