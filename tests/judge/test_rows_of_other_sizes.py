"""An output whose rows differ in size: each may have the rounding errors of its own size, and no more."""

import pytest
from scenarios import run, torch_candidate, write_problem

pytestmark = pytest.mark.slow

REFERENCE = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {}

def get_inputs():
    x = torch.randn(256, 256)
    x[:4] *= 32
    return [x]
"""
PRODUCT = "(x * {0}) @ (x[4:132].t() / {0} / 64)"  # other factors give other roundings
MASK = ".masked_fill(torch.arange(128) >= 68, -9999.5)"
CANDIDATES = {
    "rounds_otherwise": PRODUCT.format(5),
    "large_rows_off": PRODUCT.format(5) + " * (1 + 0.1 * (torch.arange(256) < 4))[:, None].to(x.dtype)",
    "small_row_off": PRODUCT.format(5) + " + 0.05 * (torch.arange(256) == 200)[:, None].to(x.dtype)",
    "infinite": f"({PRODUCT.format(5)}).masked_fill(torch.eye(256, 128) * torch.eye(256, 1) > 0, torch.inf)",
}


@pytest.mark.parametrize("mask", ["", MASK], ids=["plain", "masked"])
def test_only_rounding_passes(tmp_path, mask):
    solutions = {name: torch_candidate(f"({each}){mask}") for name, each in CANDIDATES.items()}
    write_problem(tmp_path, solutions, REFERENCE.format(f"({PRODUCT.format(3)}){mask}"))
    (tmp_path / "problems/tiny/problem.yaml").write_text("dtypes: [bfloat16]\ntiming: false\n")
    statuses = run(tmp_path, "--device", "cpu").statuses
    assert statuses == dict.fromkeys(CANDIDATES, "incorrect") | {"rounds_otherwise": "torch_only"}
