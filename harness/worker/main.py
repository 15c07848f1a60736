"""The worker's process, and the warm-up of the fork server that it comes from."""

import contextlib
import ctypes
import importlib
import os
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from harness import languages
from harness.core.text import decode
from harness.languages.cuda.extensions import Extensions
from harness.languages.cuda.torch_private import describe_torch
from harness.protocol import worker as messages
from harness.protocol.builds import BuildReply, BuildRequest
from harness.protocol.channel import Channel, ChannelClosed
from harness.protocol.message import Message
from harness.runtime import audit_events, fake_gpu, torch_private
from harness.runtime.cuda_memory import failed_allocations, reserved_bytes
from harness.runtime.libraries import warm_libraries_while_idle
from harness.worker.candidate import CandidateRunner
from harness.worker.dry_run import DryRun
from harness.worker.faults import as_failure, classify
from harness.worker.heartbeat import heartbeat
from harness.worker.resources import list_kernels
from harness.worker.self_timing import before_timing
from harness.worker.tampering import watch_own_code
from harness.worker.weighing import weigh

_HOARD_SHARE = 0.15  # of the GPU's memory
_TUNING_S = 0.5  # for which an autotuner may go on timing with the events that it has made
_TAMPERED = "it replaced {}, which is part of the judge; leave kernelgauge as it is"
_MAY_COMPILE = (
    *(messages.Load, messages.DryCall, messages.RunScript),
    *(messages.Construct, messages.Call, messages.CallSkipping),
)
_TIMED = (messages.Sample, messages.Signalled, messages.SignalledNothing, messages.Wall)
_flush_c_streams = ctypes.CDLL(None).fflush


def warm_up() -> dict[str, Any]:
    """Runs once, before any fork, and describes torch. Nothing here may create a CUDA context."""
    on_gpu = bool(os.environ.get("KERNELGAUGE_WARM_GPU")) and torch.version.cuda is not None
    expected = os.environ.get("KERNELGAUGE_WARM_LANGUAGES", "").split()
    for language, hooks in languages.hooks().items():
        hooks.warm_up(on_gpu, language.name in expected)
    importlib.import_module("numpy.random")
    decode(b"pass")  # imports its library, which would take each child 40 ms
    if expected:  # their dry runs use meta tensors, which bring in all of sympy
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
    return describe_torch()


def import_inductor(fd: int) -> None:
    """Only for the bytecode that this leaves, which a confined worker may not write."""
    torch_private.import_inductor()


def serve(fd: int) -> None:
    """KERNELGAUGE_DEVICE is cuda, cpu, or meta for a dry run."""
    torch.set_grad_enabled(False)
    _Worker(Channel(fd, accept_fds=True), os.environ["KERNELGAUGE_DEVICE"]).serve()


class _Worker:
    def __init__(self, channel: Channel, device: str) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._device = device
        if device == "cuda":
            torch.cuda.synchronize()  # makes the context while the candidate before this one is judged
        self._audit_log = audit_events.install(languages.ALWAYS_INSTALLED)
        self._extensions = Extensions(self._request_build, runnable=device != "meta")
        self._extensions.install()
        self._dry_run = DryRun(self._extensions)
        self._candidate = CandidateRunner(self._extensions, device)
        self._path = ""
        self._has_quiet = False
        self._timing_until = 0.0
        self._failed_allocations = 0

    def serve(self) -> None:
        replaced, leave = watch_own_code(), os._exit
        self._send(messages.Ready(os.getpid()))
        if self._device == "cuda":
            warm_libraries_while_idle(self._channel)
        while True:
            request = self._channel.receive(messages.AnyRequest)
            try:
                with self._watched() if isinstance(request, _MAY_COMPILE) else contextlib.nullcontext():
                    reply = self._answer(request)
            except ChannelClosed:
                raise
            except BaseException as error:
                traceback.print_exc()
                finding = classify(
                    error, self._path, isinstance(request, messages.Load), self._extensions.failures
                )
                reply = as_failure(finding, self._depends_on_gpu())
            # The judge's clock runs during a round. What is replaced then shows at the next request.
            is_timed = isinstance(request, _TIMED)
            if not is_timed and (name := replaced(self, self._channel, *self._candidate.instruments)):
                try:
                    self._send(messages.Failure("runtime_error", "tampered", _TAMPERED.format(name)))
                finally:
                    leave(1)  # since sending may be what was replaced
            if not (is_timed or isinstance(request, messages.WarmUp | messages.Prepare)):
                self._give_memory_back()
            _flush_c_streams(None)  # printf output reaches the log before the worker is killed
            self._send(reply)

    def _answer(self, request: messages.AnyRequest) -> Message:
        candidate = self._candidate
        match request:
            case messages.Load():
                self._path = request.path
                return (self._dry_run if self._device == "meta" else candidate).load(request)
            case messages.DryCall():
                return self._dry_run.call(request)
            case messages.WeighCall():
                return weigh(request)
            case messages.ListKernels():
                self._path = request.load.path
                return list_kernels(request, self._dry_run)
            case messages.RunScript():
                self._path = request.load.path
                return candidate.run_script(request)
            case messages.Construct():
                return candidate.construct(request)
            case messages.Attach():
                return candidate.attach(request, self._channel.take_fds()[0])
            case messages.Call():
                return candidate.call(request)
            case messages.Follow():
                return candidate.follow(request)
            case messages.CallSkipping():
                return candidate.call_skipping(request)
            case messages.HandInSpare():
                return candidate.hand_in_spare(request)
            case messages.Record():
                return candidate.record(request)
            case messages.WarmUp():
                return candidate.warm_up(request)
            case messages.Sample():
                return candidate.timed.sample(request)
            case messages.ShareSignals():
                return candidate.timed.share_signals(self._channel.take_fds()[0])
            case messages.Signalled():
                return candidate.timed.call_signalled()
            case messages.Wall():
                return candidate.timed.wall(request)
            case messages.MoveScratch():
                return candidate.timed.move_scratch(request)
            case messages.CallAgain():
                return candidate.call_again(request)
            case messages.CountedCall():
                candidate.call_counted(request)
            case messages.ReadState():
                candidate.read_state(request)
            case messages.Prepare():
                candidate.timed.prepare(request)
            case messages.SignalledNothing():
                candidate.timed.signal_nothing()
            case messages.SkipOwnKernels():
                candidate.skip_own_kernels()
            case messages.Release():
                candidate.release()
        return messages.Done()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._has_quiet = False
        try:
            with heartbeat(self._beat), before_timing(self._request_quiet):
                yield
        finally:
            with self._sending:
                self._has_quiet = True  # so that no thread of the candidate's asks between two requests

    def _depends_on_gpu(self) -> bool:
        """Whether a dry run has used a made-up figure, or had a way to see that there is no GPU."""
        return fake_gpu.has_guessed() or self._audit_log.left_python or self._dry_run.needs_real_gpu

    def _give_memory_back(self) -> None:
        """The judge needs the room for the next trial."""
        if self._device == "cuda":
            with contextlib.suppress(RuntimeError):
                if (failed := failed_allocations()) > self._failed_allocations:
                    self._failed_allocations = failed
                    self._send(messages.RanShort())
                if reserved_bytes() > _HOARD_SHARE * torch.cuda.get_device_properties(0).total_memory:
                    torch.cuda.empty_cache()

    def _request_build(self, request: BuildRequest) -> BuildReply:
        with self._sending:  # a beat that nobody reads would only fill the socket
            self._has_quiet = False
            self._channel.send(messages.NeedsBuild(request))
            return self._channel.receive(BuildReply)

    def _request_quiet(self) -> None:
        with self._sending:
            if not self._has_quiet:
                self._channel.send(messages.NeedsQuiet())
                self._channel.receive(messages.Done)
                self._has_quiet = True
            self._timing_until = time.monotonic() + _TUNING_S

    def _beat(self, is_compiling: bool) -> None:
        with self._sending:
            is_timing = time.monotonic() < self._timing_until
            self._has_quiet &= is_timing or not is_compiling
            self._channel.send(messages.StillRunning(is_compiling, is_timing))

    def _send(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)
