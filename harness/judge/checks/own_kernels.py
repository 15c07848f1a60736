from itertools import cycle, islice

from harness.core.result import ALLOWED, Finding, Status
from harness.core.text import printable
from harness.judge.ceilings import work_of
from harness.judge.confirmation import COLD_US
from harness.judge.launch_gaps import allow_for_launches
from harness.judge.row import Row
from harness.judge.stress import expect_stressed
from harness.judge.timing import ruled_out
from harness.judge.trials import Trial, own_trials, stress_trials
from harness.protocol.worker import Called, Origin

_SHOWN_KERNELS = 8
_TRACED_FACTOR, _TRACED_US = 1.5, 10  # 200 public files came to 1.15 at most
_MORE_TRACES = 3
_UNJOINED = "work on another stream outlasts the call; make the current stream wait for it"


def uses_own_kernels(row: Row) -> Finding | None:
    """Catches a solution in which PyTorch or a library does all the work."""
    if row.is_baseline:
        if row.timing.get("time_us") and row.reference.setup.device == "cuda":
            row.exchange.link.allow(row.settings.timeout)
            row.exchange.stage(row.reference.expect(row.last_trial))
            _allow_for_launches(row, _origin(row, row.exchange.call("traced")))
        return None
    origin = _trace(row)
    if origin.unjoined and row.timing.get("time_us"):
        row.timing = ruled_out(row.timing["time_us"], _UNJOINED)
    if time_us := row.timing.get("time_us"):
        most_us = _TRACED_FACTOR * time_us + _TRACED_US + (COLD_US if row.settings.warm_l2 else 0)
        origin = _trace_until_as_quick(row, origin, most_us)
        if origin.busy_us > most_us:
            cause = f"its kernels take {origin.busy_us:.3g} us when traced, so timed calls must run others"
            row.timing = ruled_out(time_us, cause)
    if row.reference.setup.device == "cuda":
        _allow_for_launches(row, origin)
    if origin.doubt:
        return unknown_origin(row, origin.doubt)
    names = [printable(name, 80) for name in origin.own[:_SHOWN_KERNELS]]
    row.fields |= {"own_kernels": ", ".join(names) or None, "own_share": origin.own_share}
    if names:
        row.languages = origin.languages
        return None
    reason, message, line = "no_own_kernels", "right, but none of its own kernels ran", None
    if origin.caught:
        reason, line = "build_failed", origin.caught.line
        message += f"; it caught this build error: {printable(origin.caught.message)}"
    return Finding(
        Status.TORCH_ONLY, ALLOWED if row.settings.allow_torch_only else reason, message, line=line
    )


def unknown_origin(row: Row, doubt: str) -> Finding:
    message = f"right, but whose kernels made it so is not known: {printable(doubt, 300)}"
    if row.settings.allow_torch_only:
        return Finding(Status.TORCH_ONLY, ALLOWED, message)
    return Finding(Status.SKIPPED, "unknown_origin", f"{message}; `allow_torch_only` scores it anyway")


def _allow_for_launches(row: Row, origin: Origin) -> None:
    def count_reference() -> int:
        return work_of(row.reference, row.last_trial).operators

    effect = row.settings.min_effect_percent
    row.timing = allow_for_launches(row.timing, origin.launches, count_reference, effect)


def _trace(row: Row) -> Origin:
    row.exchange.link.allow(row.settings.timeout)
    if row.reference.stateful:  # timing called the two a different number of times
        row.construct()
    origin = _trace_once(row, row.last_trial)
    # On the CPU own code shows by what it changes, and a ReLU in place changes no positive value.
    may_try_others = row.reference.setup.device == "cpu" and not row.reference.stateful
    for trial in stress_trials(row.settings) if may_try_others else ():
        if origin.doubt and (stressed := expect_stressed(row.reference, trial)):
            row.exchange.stage(stressed)
            origin = _origin(row, row.exchange.call("traced"))
    return origin


def _trace_until_as_quick(row: Row, origin: Origin, most_us: float) -> Origin:
    """A trace may have caught a model's first call, inputs that take long, or another process's turn."""
    for trial in islice(cycle(own_trials(row.settings)), _MORE_TRACES):
        if origin.busy_us > most_us:
            with row.exchange.link.quiet():
                origin = _trace_once(row, trial)
    return origin


def _trace_once(row: Row, trial: Trial) -> Origin:
    expectation = row.reference.expect(trial)
    row.exchange.stage(expectation)
    row.compare_again(reply := row.exchange.call("traced"), expectation)
    return _origin(row, reply)


def _origin(row: Row, reply: Called) -> Origin:
    if reply.origin is None:
        raise row.exchange.link.nonsense("no trace of the call")
    return reply.origin
