from harness.core.result import Finding
from harness.judge.row import Row


def is_repeatable(row: Row) -> Finding | None:
    """Catches a race: the worker repeats the last call, and hands in the outcome that differs most."""
    if row.settings.protocol != "strict" or not row.reference.repeatable or row.interpreted:
        return None
    expectation = row.reference.expect(row.last_trial)
    if not expectation.changed_inputs:
        with row.watching_for_slow_calls():
            with row.exchange.link.quiet():  # or fewer calls would fit in its time
                reply = row.exchange.call("repeated")
            if reply.outputs is not None:
                row.compare_again(reply, expectation)
    return None
