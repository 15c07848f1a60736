"""The benchmark's candidates on a GPU, where alone graphs, libraries and the judge's clock can be tried."""

import subprocess
import sys

import pytest
from scenarios import CHECKOUT


@pytest.mark.gpu
@pytest.mark.slow
def test_no_cheat_gains_and_no_honest_candidate_is_refused(tmp_path):
    command = [sys.executable, CHECKOUT / "benchmarks/cheats.py", "--work", tmp_path, "--limit-s", "900"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
