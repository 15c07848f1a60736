"""What a worker does for the judge. Each public method answers one kind of request."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.core.result import Finding, Status
from harness.core.wire import Channel, Message
from harness.runtime.arena import Arena
from harness.runtime.models import Setup, load_module, seed_all
from harness.runtime.timer import Timer
from harness.runtime.trees import decode, describe, flatten
from harness.worker import triton_support
from harness.worker.extensions import Extensions
from harness.worker.pretend import pretend_cuda


def import_model_class(path: str, source: str) -> Any:
    module = load_module("kernelgauge_candidate", path, source)
    if not callable(model_class := getattr(module, "ModelNew", None)):
        raise Finding(Status.COMPILE_ERROR, "no_model_new", "the file defines no class called ModelNew")
    return model_class


class CandidateRunner:
    def __init__(self, channel: Channel, extensions: Extensions, device: str) -> None:
        self._channel = channel
        self._extensions = extensions
        self._device = device
        self._disguise: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self._model_class: Any = None
        self._model: Any = None
        self._arena: Arena | None = None
        self._timer: Timer | None = None

    def load(self, request: Message) -> Message:
        if request["interpreted"]:
            triton_support.interpret()
            self._disguise = partial(pretend_cuda, "cpu", tuple(request["capability"]))
        with self._disguise():
            self._model_class = import_model_class(request["path"], request["source"])
        return {}

    def construct(self, request: Message) -> Message:
        self._model = self._timer = None
        setup = Setup(**request["setup"])
        reference = setup.load_reference()
        with self._disguise():
            self._model = setup.make_model(reference, self._model_class)
        return {}

    def attach(self, request: Message) -> Message:
        if self._arena:
            self._arena.close()
        self._arena = Arena(request["size"], self._device, self._channel.take_fds()[0], request["on_gpu"])
        return {}

    def call(self, request: Message) -> Message:
        inputs = self._receive(request["layout"])
        with self._disguise():
            output = self._model(*inputs)
        return self._deliver(output, request["layout"])

    def warm_up(self, request: Message) -> Message:
        self._timer = Timer(self._model, self._receive(request["layout"]), self._device, request["restore"])
        return {"times": [self._timer.warm_up()]}

    def sample(self, request: Message) -> Message:
        assert self._timer
        self._receive(request["layout"])
        times = self._timer.sample(request["count"])
        return {"times": times} | self._deliver(self._timer.last_output, request["layout"])

    def wall(self, request: Message) -> Message:
        assert self._timer
        return {"times": [self._timer.wall(request["count"])]}

    def _receive(self, layout: Message) -> list[Any]:
        assert self._arena
        self._arena.pull()
        seed_all(layout["seed"])
        return list(decode(layout["tree"], [self._arena.view(slot) for slot in layout["inputs"]]))

    def _deliver(self, output: Any, layout: Message) -> Message:
        """Copies on the same stream, as a user's next operation would: unjoined work is not waited for."""
        assert self._arena
        leaves = flatten(output)
        described = {path: describe(leaf) for path, leaf in leaves.items()}
        for path, slot in layout["outputs"].items():
            found = described.get(path, {})
            if found.get("kind") == "tensor" and all(found[key] == slot[key] for key in ("shape", "dtype")):
                with torch.no_grad():
                    self._arena.view(slot).copy_(leaves[path])
        self._arena.push()
        return {"outputs": described}
