"""A row of large values keeps its allowance where a mask or a ReLU sets much of it to a constant."""

import pytest
import torch
from scenarios import DEVICES

from harness.core.result import Finding
from harness.core.settings import Settings
from harness.judge import allowances, closeness
from harness.judge.comparison import check_value
from harness.judge.reference import Reference
from harness.judge.tolerance import Bounds
from harness.judge.trials import Trial
from harness.runtime.models import Setup

REFERENCE = """\
import torch

columns = torch.arange(128)

def finish(y):
    return {}

class Model(torch.nn.Module):
    def forward(self, x):
        return finish((x * 3) @ (x[4:132].t() / 3 / 64))

def get_inputs():
    x = torch.randn(256, 256)
    x[:4] *= 32
    return [x]
"""
MASKS = {
    "zeros": "y.masked_fill(columns >= 40, 0)",
    "triangle": "y.tril(30)",
    "relu": "y.relu()",
    "infinity": "y.masked_fill(columns >= 40, -torch.inf)",
    "fill": "y.masked_fill(columns >= 40, -1e4)",
    "least": "y.masked_fill(columns >= 40, torch.finfo(y.dtype).min)",
    "two_constants": "y.masked_fill(columns >= 30, -1e4).masked_fill(columns >= 50, 0)",
}
BOUNDS = Bounds(1e-3, 0.0)


@pytest.mark.parametrize("mask", MASKS)
def test_a_solution_that_is_more_exact_passes_and_wrong_ones_do_not(tmp_path, mask):
    (file := tmp_path / "reference.py").write_text(REFERENCE.format(MASKS[mask]))
    reference = Reference(Setup(str(file), {}, "bfloat16", "cpu", 0, "eval"), Settings(), 2**24)
    finish = reference.variables["finish"]
    for seed in range(4):
        expectation = reference.expect(Trial(seed))
        (x,) = expectation.inputs
        y = ((x * 5).float() @ (x[4:132].t().float() / 5 / 64)).bfloat16()  # rounds one factor, not both
        check_value("output", finish(y), expectation, reference)
    for large_rows in (1.1 * y[:4], torch.ones_like(y[:4])):
        with pytest.raises(Finding):
            check_value("output", finish(torch.cat([large_rows, y[4:]])), expectation, reference)


def passes(kept, fill, column, error, device="cpu"):
    """For rows of 128 that keep 1, 2, 3 and so on, on which the reference errs by 0.1."""
    truth = torch.full((3, 128), fill, device=device)
    truth[:, :kept] = torch.arange(1, kept + 1, device=device)
    actual = truth.clone()
    actual[:, column] += error
    wrong = closeness.outside(actual, truth, BOUNDS)
    assert wrong.any()
    return allowances.is_right_by_row(actual, truth + 0.1, truth, wrong, BOUNDS)


@pytest.mark.parametrize("fill", [0.0, -1e4])
def test_only_what_the_mask_leaves_has_an_allowance(fill):
    assert passes(40, fill, column=0, error=0.25)
    assert not passes(40, fill, column=0, error=0.35)  # over three times the reference's error
    assert not passes(9, fill, column=0, error=0.25)  # over 5% of the median deviation
    assert not passes(40, fill, column=40, error=0.01)


def test_a_bias_over_the_unmasked_part_has_no_allowance():
    assert passes(40, 0.0, column=slice(40), error=0.15)
    assert not passes(40, 0.0, column=slice(40), error=0.25)


@pytest.mark.parametrize("fill", [0.0, -1e4, -torch.inf])
@pytest.mark.parametrize("kept", [1, 2])
def test_one_or_two_values_have_no_allowance(kept, fill):
    assert not passes(kept, fill, column=0, error=0.01)


def test_a_row_that_is_all_mask_has_no_allowance():
    assert not passes(0, 0.0, column=0, error=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_are_judged_in_pieces_and_with_deterministic_algorithms(monkeypatch, device):
    monkeypatch.setattr(closeness, "_CHUNK", 4)
    torch.set_deterministic_debug_mode("error")  # use_deterministic_algorithms takes seconds to import
    try:
        assert passes(40, 0.0, column=0, error=0.25, device=device)
    finally:
        torch.set_deterministic_debug_mode("default")


@pytest.mark.parametrize("longest", [127, 128])
def test_a_row_too_long_to_sort_has_no_allowance(monkeypatch, longest):
    monkeypatch.setattr(allowances, "_LONGEST_ROW", longest)
    assert passes(40, 0.0, column=0, error=0.25) == (longest == 128)
