import contextlib

from harness.core.result import Finding
from harness.judge.row import Row
from harness.judge.timing import time_both
from harness.runtime.heap import keep_freed_memory, return_freed_memory


def is_right_when_timed(row: Row) -> Finding | None:
    """Takes the times, and catches answers that are replayed or skipped once the calls are timed."""
    if row.interpreted:
        row.fields["reason"] = "interpreted"
        row.notes.append("checked in an interpreter, not timed; still to be tried on a GPU")
    elif row.settings.timing:
        if row.may_time_itself:
            row.exchange.link.keep_alone(from_start=True)
        row.exchange.link.allow(row.settings.timeout)
        twins = row.buffer_twins if row.settings.protocol == "strict" else {}
        with row.exchange.link.quiet(), contextlib.ExitStack() as exits:
            if row.reference.setup.device == "cpu":
                keep_freed_memory()
                exits.callback(return_freed_memory)
            row.timing = time_both(row.exchange, row.last_trial, row.formulas, row.construct, twins)
    if row.wants_profile:
        with row.exchange.link.quiet():
            row.record_profile()
    return None
