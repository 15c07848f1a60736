"""What one call or worker of a job may decide for the rest of it."""

import json

import pytest
from scenarios import kernelgauge, run, torch_candidate, write_problem

pytestmark = pytest.mark.slow

DECLINES = """\
import torch, unittest

class ModelNew(torch.nn.Module):
    def forward(self, x):
        if {}:
            raise unittest.SkipTest("no TMA")
        return x + 1
"""
FILLS_INDUCTORS_FOLDER = """
import os, pathlib
def fill(x):
    if x.dtype is torch.float32 and x.is_cpu:
        pathlib.Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "large").write_bytes(bytes(60_000_000))
    return x
"""


def test_a_solution_may_decline_the_real_machine_and_only_at_its_start(tmp_path):
    sources = {
        "at_once": DECLINES.format("True"),
        "dry_run": "import triton\n" + DECLINES.format("not x.is_cpu"),
        "under_stress": DECLINES.format("x.abs().max() > 50"),
    }
    write_problem(tmp_path, sources)
    (tmp_path / "config.yaml").write_text("timing: false\nallow_torch_only: true\n")
    done = run(tmp_path, "--device", "cpu", "--config", tmp_path / "config.yaml")
    assert done.statuses == {"at_once": "skipped", "dry_run": "torch_only", "under_stress": "runtime_error"}
    assert done.rows["at_once"]["reason"] == "declined" and "no TMA" in done.rows["at_once"]["message"]


def test_a_case_that_passes_the_disk_limit_spoils_no_later_one(tmp_path):
    write_problem(tmp_path, {"fills": torch_candidate("fill(x) + 1") + FILLS_INDUCTORS_FOLDER})
    (tmp_path / "problems/tiny/problem.yaml").write_text("dtypes: [float32, float64]\ntiming: false\n")
    (tmp_path / "config.yaml").write_text("disk_limit_gb: 0.05\n")
    done = kernelgauge(tmp_path, "run", "--device", "cpu", "--config", "config.yaml", "--json")
    reasons = [json.loads(line)["reason"] for line in done.stdout.splitlines()]
    assert reasons == ["disk_limit", "no_own_kernels"]
