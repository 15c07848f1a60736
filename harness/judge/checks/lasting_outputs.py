from harness.core.result import Finding, Status
from harness.judge.closeness import same_bytes
from harness.judge.row import Row
from harness.judge.timing import ruled_out
from harness.judge.tolerance import sample
from harness.protocol.worker import CallAgain
from harness.runtime.trees import raw_bytes

_MOST_CALLS = 32  # a ring of buffers comes round only after several
_REFILLS = 4  # that the timed calls must have had to pay for
_SMALL_SHARE = 1 / 8  # of all outputs: a constant that is this small saves little
_MADE_AHEAD = "its outputs exist before their calls, so they may be filled ahead; allocate them in the call"


def leaves_earlier_outputs(row: Row) -> Finding | None:
    """Catches an output that a later call overwrites, and one that was made before the calls were timed."""
    if row.is_baseline or row.settings.protocol != "strict":
        return None
    reference, exchange = row.reference, row.exchange
    exchange.link.allow(row.settings.timeout)
    expectation = reference.expect(row.last_trial)
    exchange.stage(expectation)
    row.compare_again(exchange.call("held"), expectation)
    paths = [path for path in exchange.layout["outputs"] if path not in expectation.kept_by_model]
    before = {path: sample(exchange.arena.view(exchange.layout["outputs"][path])).clone() for path in paths}
    # Only their shapes are needed, and a large trial has to make room for the next.
    outputs = {path: expectation.values[path].to("meta") for path in paths}
    del expectation
    exchange.stage_outputs(outputs, reference.draw(row.last_trial.seed + 1), row.last_trial.seed)
    can_repeat = not (reference.stateful or reference.in_place)
    large = [path for path in paths if outputs[path].nbytes >= _SMALL_SHARE * reference.output_bytes]
    timed_calls = sum(map(len, row.timing.get("samples", {}).get("candidate_us", ())))
    too_many = timed_calls // _REFILLS + 1
    request = CallAgain(exchange.layout, _MOST_CALLS if can_repeat else 1, large, max(too_many, _MOST_CALLS))
    with exchange.link.quiet():  # or fewer calls would fit in its time
        made_ahead = exchange.ask("check", request).made_ahead
    if made_ahead >= too_many and timed_calls:
        row.timing = ruled_out(row.timing["time_us"], _MADE_AHEAD)
    for path, slot in exchange.layout["outputs"].items():
        if not same_bytes(raw_bytes(sample(exchange.arena.view(slot)).clone()), raw_bytes(before[path])):
            message = f"{path} was overwritten by a later call; return a new tensor from each call"
            return Finding(Status.FRAGILE, "output_reused", message, phase="check")
    if reference.stateful:  # the reference has not seen that call
        row.construct()
    return None
