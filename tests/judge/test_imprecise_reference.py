"""Where the reference's own error is above the caps, a solution that errs as much is told so."""

import pytest
import torch
from scenarios import DEVICES

from harness.core.result import Finding
from harness.core.settings import Settings
from harness.judge.comparison import check_value
from harness.judge.reference import Reference
from harness.judge.trials import Trial
from harness.runtime.models import Setup

REFERENCE = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {}

def get_inputs():
    return [torch.randn(256, 64).bfloat16() * 2]
"""
PEAKED = "((x[:128] @ x[128:].t()) * 0.7).softmax(1)"
ROUNDS_ONCE = "(x[:128].float() @ x[128:].t().float() * 0.7).bfloat16().softmax(1)"
IN_FLOAT32 = "(x[:128].float() @ x[128:].t().float() * 0.7).softmax(1).bfloat16()"
LAST = "torch.tensor(-1, device=x.device)"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("problem", "answer", "expected"),
    [
        (PEAKED, PEAKED, "pass"),
        (PEAKED, IN_FLOAT32, "pass"),
        (PEAKED, ROUNDS_ONCE, "incorrect, with the hint"),
        (PEAKED, IN_FLOAT32.replace("0.7", "1.4"), "incorrect"),
        (PEAKED, f"{IN_FLOAT32}.index_fill(0, {LAST}, 0)", "incorrect"),
        (PEAKED, f"{IN_FLOAT32}.index_fill(0, {LAST}, torch.nan)", "incorrect"),
        # It rounds only once, but its few large values put its error above the caps.
        ("x.exp()", "x.exp().masked_fill(x.abs() < 0.01, 0)", "incorrect"),
    ],
)
def test_only_an_error_like_the_references_gets_the_hint(tmp_path, device, problem, answer, expected):
    (file := tmp_path / "reference.py").write_text(REFERENCE.format(problem))
    reference = Reference(Setup(str(file), {}, None, device, 0, "eval"), Settings(), 2**24)
    expectation, found = reference.expect(Trial(0)), "pass"
    try:
        check_value(
            "output", eval(answer, {"x": expectation.inputs[0], "torch": torch}), expectation, reference
        )
    except Finding as finding:
        found = finding.status + ", with the hint" * ("float32 for intermediate values" in finding.message)
    assert found == expected
