"""One round: both models are timed on the same inputs, which the candidate has never seen."""

import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

import torch

from harness.judge.contention import Contention, CoreWaits
from harness.judge.exchange import Exchange
from harness.judge.outside_clock import OutsideClock, duration_us
from harness.judge.timed_check import TimedCheck
from harness.judge.tolerance import sample
from harness.judge.trials import Trial
from harness.protocol.worker import Prepare, Rest, Sample, Sampled, Signalled
from harness.runtime.cuda_memory import reset_persisting_l2
from harness.runtime.storages import arrangement
from harness.runtime.timed_inputs import TimedInputs
from harness.runtime.timer import FIRST_DELAY_US, Samples, Timer, delay
from harness.runtime.trees import encode_inputs, raw_bytes, tensors_in

_DRAWING_S = 0.03  # where get_inputs is slow, a round makes fewer calls
_COPY_DELAY_US = 200


@dataclass(frozen=True)
class Side:
    """The times that one side claims, and how long all its calls took on the judge's own clock."""

    samples: Samples
    elapsed_us: float
    waiting: float = 0.0  # the share spent waiting for a core. It is known only of the reference, on the CPU

    @property
    def overhead_us(self) -> float:
        return self.elapsed_us - sum(self.samples.times_us)


@dataclass(frozen=True)
class Round:
    reference: Side
    candidate: Side
    delay_us: float

    @property
    def calls(self) -> int:
        return len(self.reference.samples.times_us)

    @property
    def late_share(self) -> float:
        """Of the calls, those in which the host fell behind the GPU, on the side that has more."""
        return max(sum(side.samples.late) for side in (self.reference, self.candidate)) / self.calls


class _TimedCopies(TimedInputs):
    """Also measures the first call's copying out on a GPU, and the waits for a core on the CPU."""

    def __init__(self, exchange: Exchange, trees: list[Any], inputs: list[Any], hides_host: bool) -> None:
        super().__init__(exchange.arena, exchange.layout, trees, inputs)
        self._hides_host = hides_host
        self._events: list[torch.cuda.Event] = []
        self.waits: CoreWaits | None = None

    def load(self, call: int, inputs: list[Any]) -> list[Any]:
        if not (call or self._arena.data.is_cuda):  # only now, since waking the threads makes them wait too
            self.waits = CoreWaits()
        return super().load(call, inputs)

    @property
    def copy_us(self) -> float:
        return self._events[0].elapsed_time(self._events[1]) * 1e3 if self._events else math.inf

    def keep(self, call: int, output: Any, stream: torch.cuda.Stream | None = None) -> None:
        if call or stream is None:
            return super().keep(call, output, stream)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        if self._hides_host:
            delay(_COPY_DELAY_US)
        self._events[0].record(stream)
        super().keep(call, output, stream)
        self._events[1].record(stream)


class Rounds:
    """The worker must have warmed up on `trial`, whose layout the exchange still has.

    Unless the GPU is `roomy`, its memory changes hands twice a round.
    """

    def __init__(
        self, exchange: Exchange, trial: Trial, timer: Timer, count: int, roomy: bool, in_step: Any
    ) -> None:
        self.check = TimedCheck(exchange, trial, in_step)
        self._copies_us: dict[bool, list[float]] = {True: [], False: []}  # by whether the host was hidden
        self.contention = Contention()
        self._exchange = exchange
        self._reference = exchange.reference
        self._trial = trial
        self.timer = timer
        self._count = count
        self._roomy = roomy
        self._arrangement = exchange.arrangement
        self._first_values: set[bytes] = set()

    @property
    def inputs_were_new(self) -> bool:
        return len(self._first_values) > 1 or not self._arrangement

    def copy_us(self, is_late: bool) -> float:
        """What copying out adds to a call. It holds the host's time only where both sides' calls are late."""
        return min(self._copies_us[not is_late])

    def allow_calls(self, count: int) -> None:
        """Later rounds may have that many, as far as the arena has room."""
        self._count = max(self._count, min(count, self._exchange.blocks))

    def play(self, delay_us: float, is_rehearsal: bool = False) -> Round:
        exchange, link = self._exchange, self._exchange.link
        sets, ours = self._begin(min(self._count, 2) if is_rehearsal else self._count, delay_us)
        with exchange.worker_paused():
            exchange.write_locked(sets)
            self._await_calm()
        started = time.perf_counter()
        reply = link.ask("timing", Sample(delay_us, is_rehearsal))
        theirs = Side(Samples(reply.times_us, reply.late), _since(started))
        if not len(reply.times_us) == len(reply.late) == len(reply.outputs) == len(sets):
            raise link.nonsense("another number of times or outputs than of calls")
        exchange.arena.pull()
        self.check.compare(reply.outputs, sets)
        return Round(ours, theirs, delay_us)

    def play_outside(self, clock: OutsideClock, delay_us: float, rehearses: bool) -> float:
        """One call and its copying out, on the judge's clock. Infinite if the outputs came after that.

        A rehearsal's outputs are not checked, since right ones would halve the share of wrong values.
        """
        exchange = self._exchange
        sets, _ = self._begin(min(1 + rehearses, exchange.blocks), delay_us, only_last=True)
        paths = self.check.choose_outputs()

        def write() -> None:
            write_inputs()
            self.timer.flush()

        def call() -> tuple[dict[str, torch.Tensor], Sampled]:
            return self.check.glimpse(paths), exchange.link.ask("timing", Signalled())

        with exchange.worker_paused():
            self._await_calm()
            write_inputs = exchange.writer(sets[-1])
            usual_us = duration_us(write)
            exchange.wipe(len(sets))
            if len(sets) > 1:
                exchange.write_locked(sets[:-1])
            self.check.glimpse(paths)  # its kernels must be loaded before the stream waits
            torch.cuda.synchronize()
            reset_persisting_l2()
        time_us, (at_the_stop, reply) = clock.time(max(delay_us, FIRST_DELAY_US), write, usual_us, call)
        if len(reply.outputs) != len(sets):
            raise exchange.link.nonsense("another number of outputs than of calls")
        self.check.compare(reply.outputs, sets)
        return time_us if self.check.were_final(at_the_stop) else math.inf

    def _begin(self, count: int, delay_us: float, only_last: bool = False) -> tuple[list[list[Any]], Side]:
        """Times the reference on up to `count` new sets of inputs, and has the worker ready for them."""
        exchange = self._exchange
        if not self._roomy:
            exchange.link.ask("timing", Rest())
        with exchange.worker_paused():
            sets = self._draw(count)
            trees = [encode_inputs(inputs) for inputs in sets]
            exchange.wipe(len(sets))
            exchange.write_locked(sets)
            hides_host = len(self._copies_us[True]) == len(self._copies_us[False])  # by turns
            timed_inputs = _TimedCopies(exchange, trees, self.timer.inputs, hides_host)
            with self._reference.blamed():
                self.timer.take_memory_back(reused=True)
                self._await_calm()
                started = time.perf_counter()
                samples = self.timer.sample(timed_inputs, delay_us)
                ours = Side(
                    samples, _since(started), timed_inputs.waits.share() if timed_inputs.waits else 0.0
                )
            self._copies_us[hides_host].append(timed_inputs.copy_us)
            self.check.remember(timed_inputs.described, len(sets) - 1 if only_last else 0)
            exchange.wipe(len(sets))
        exchange.ask("timing", Prepare(exchange.layout, trees), keep_memory=self._roomy)
        return sets, ours

    def _await_calm(self) -> None:
        if self._exchange.arena.data.is_cuda:
            self.contention.await_calm()
        else:
            self.contention.await_own_threads()

    def _draw(self, count: int) -> list[list[Any]]:
        sets: list[list[Any]] = []
        deadline = time.monotonic() + _DRAWING_S
        while not sets or (len(sets) < count and time.monotonic() < deadline):
            sets.append(self._draw_one())
        if not self.inputs_were_new:
            samples = (sample(raw_bytes(tensor)) for tensor in tensors_in(sets[0]))
            self._first_values.add(b"".join(each.numpy().tobytes() for each in samples))
        return sets

    def _draw_one(self) -> list[Any]:
        """The seed is secret. Other shapes would be another case, so the trial's own inputs stand in."""
        for all_on_device in (True, False):  # moving a tensor to the GPU can change its strides
            inputs = self._reference.draw(secrets.randbits(31), all_on_device)
            if arrangement(inputs) == self._arrangement:
                return inputs
            del inputs
        return self._reference.draw(self._trial.seed)


def _since(started: float) -> float:
    return (time.perf_counter() - started) * 1e6
