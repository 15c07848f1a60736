"""One round: both models are timed on the same inputs, which the candidate has never seen."""

import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

import torch

from harness.core.wire import Message
from harness.judge.exchange import Exchange
from harness.judge.timed_check import TimedCheck
from harness.judge.trials import Trial
from harness.runtime.bank import Bank
from harness.runtime.timer import Timer
from harness.runtime.trees import encode

_DRAWING_S = 0.03  # where get_inputs is slow, a round makes fewer calls


@dataclass(frozen=True)
class Side:
    """The times that one side claims, and how long all its calls took on the judge's own clock."""

    times_us: list[float]
    elapsed_us: float


@dataclass(frozen=True)
class Round:
    reference: Side
    candidate: Side


class Rounds:
    """The worker must have warmed up on `trial`, whose layout the exchange still has."""

    def __init__(self, exchange: Exchange, trial: Trial, timer: Timer, count: int, delay_us: float) -> None:
        self._exchange = exchange
        self._reference = exchange.reference
        self._trial = trial
        self._timer = timer
        self._count = count
        self._delay_us = delay_us
        self._form = _form(self._reference.expect(trial).inputs)
        self._check = TimedCheck(exchange, trial)

    def play(self) -> Round:
        exchange, link = self._exchange, self._exchange.link
        with exchange.worker_paused():
            sets = self._draw()
            exchange.wipe(len(sets))
            exchange.write_locked(sets)
            bank = Bank(exchange.arena, exchange.layout, len(sets), self._timer.inputs)
            with self._reference.blamed():
                self._timer.take_memory_back()
                started = time.perf_counter()
                ours = Side(self._timer.sample(bank, self._delay_us), _since(started))
            self._check.remember(bank.described)
            exchange.wipe(len(sets))
        exchange.ask("timing", {"do": "prepare", "count": len(sets)})
        with exchange.worker_paused():
            exchange.write_locked(sets)
        started = time.perf_counter()
        reply = link.ask("timing", {"do": "sample", "delay_us": self._delay_us})
        theirs = Side(read_times(exchange, reply, len(sets)), _since(started))
        link.ask("timing", {"do": "rest"})
        exchange.arena.pull()
        self._check.compare(reply, sets)
        return Round(ours, theirs)

    def _draw(self) -> list[list[Any]]:
        """The seeds are secret. A draw whose shapes or plain values differ would be another case."""
        sets: list[list[Any]] = []
        deadline = time.monotonic() + _DRAWING_S
        while not sets or (len(sets) < self._count and time.monotonic() < deadline):
            inputs = self._reference.draw(secrets.randbits(31), all_on_device=True)
            sets.append(inputs if _form(inputs) == self._form else self._reference.expect(self._trial).inputs)
        return sets


def read_times(exchange: Exchange, reply: Message, count: int) -> list[float]:
    times = exchange.link.read(reply, "times", list)
    if len(times) != count or not all(isinstance(each, float) and 0 < each < math.inf for each in times):
        raise exchange.link.nonsense("times that cannot be true")
    return times


def _form(inputs: list[Any]) -> Any:
    seen: list[torch.Tensor] = []

    def place(tensor: torch.Tensor) -> int:
        seen.append(tensor)
        return next(index for index, each in enumerate(seen) if each is tensor)

    return encode(inputs, place), [(each.shape, each.stride(), each.dtype) for each in seen]


def _since(started: float) -> float:
    return (time.perf_counter() - started) * 1e6
