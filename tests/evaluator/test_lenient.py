"""What a row keeps of being judged again by a set's own rules."""

from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.records import Case, Problem
from harness.core.settings import Settings
from harness.evaluator.lenient import lenient_fields

BUSY = {"status": "pass", "reason": "busy", "ruled_out": "busy", "warning": "some words"}


@pytest.mark.parametrize("answers", [[BUSY], [{"status": "pass", "time_us": 1.0}, BUSY]])
def test_a_lenient_time_that_other_work_spoilt_marks_the_row(answers):
    problem = Problem("p", Path("/reference.py"), (), Settings(), "h")
    problem, answers = replace(problem, lenient=True, zeroes_outputs=True), iter(answers)
    assert (
        lenient_fields({"status": "incorrect"}, Case(), problem, lambda _: next(answers))["ruled_out"]
        == "busy"
    )
