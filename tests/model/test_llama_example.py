"""examples/llama/, in its small form."""

import os
import shutil
import subprocess
import sys

import pytest
from scenarios import CHECKOUT, DEVICES, PATIENCE_S, run

pytestmark = pytest.mark.slow

EXAMPLE = CHECKOUT / "examples" / "llama"


@pytest.mark.parametrize("device", DEVICES)
def test_the_decoder_goes_from_capture_to_apply(tmp_path, device):
    options = [root := tmp_path / "work", "--small", "--no-compile", "--device", device]
    done = subprocess.run(
        [sys.executable, EXAMPLE / "optimize.py", *options],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(CHECKOUT)},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == 0, done.stdout + done.stderr  # it compares the logits
    calls = 7 if device == "cpu" else 9  # five norms, two MLPs, and on a GPU the attention of two layers
    assert f"{calls} calls ran a solution" in done.stdout
    assert len(list(root.glob("solutions/llama_rms_norm/*_tuned.py"))) == 1

    if device == "cpu":  # the GPU's solutions are checked in Triton's interpreter
        shutil.copytree(EXAMPLE / "solutions", root / "solutions", dirs_exist_ok=True)
        files = sorted(EXAMPLE.glob("solutions/*/triton_*.py"))
        checked = run(root, *(f"{file.parent.name}/{file.stem}" for file in files), "--device", "cpu")
        assert checked.statuses == dict.fromkeys(["triton_row", "triton_gate", "triton_rotary"], "pass")
