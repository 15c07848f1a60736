"""What one reference sets in torch holds for its own candidates, and for no other problem's."""

import subprocess
import sys

import pytest
from scenarios import DEVICES, REFERENCE, torch_candidate

from harness import Client

MOVES = [
    "torch.set_default_dtype(torch.float16)",
    "torch.set_default_device('meta')",
    "torch.set_num_threads(torch.get_num_threads() + 1); torch.set_grad_enabled(True)",
    "torch.use_deterministic_algorithms(True); torch.backends.cuda.enable_flash_sdp(False)",
    "torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = False",
    "torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.mkldnn.fp32_precision = 'bf16'",
]
ROUND_TRIPS = f"""
import torch
from harness.runtime import switches

torch.set_grad_enabled(False)
defaults = switches.read()
assert defaults.keys() == set(switches.ALL)
for move in {MOVES!r}:
    exec(move)
    moved = switches.read()
    assert moved != defaults, move
    for state in (defaults, moved, defaults):
        switches.write(state)
        assert switches.read() == state, move
    assert not torch._C._len_torch_function_stack(), move
"""


def test_every_switch_can_be_put_back_and_set_again():
    done = subprocess.run([sys.executable, "-c", ROUND_TRIPS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("device", DEVICES)
def test_a_references_default_dtype_is_its_own(device):
    def reference(dtype, top=""):
        check = f"assert torch.get_default_dtype() == torch.{dtype}\n        return"
        return REFERENCE.replace("return", check, 1) + top

    single, double = reference("float32"), reference("float64", "torch.set_default_dtype(torch.float64)")
    # Timing runs a known reference again.
    with Client(device=device, trials=1, stress=False, min_rounds=3, max_rounds=3) as client:
        for each in (double, single, double, single):
            (row,) = client.evaluate(each, torch_candidate("x + 1"), allow_torch_only=True)
            assert row.status == "torch_only" and row.reference_time_us, row.message
