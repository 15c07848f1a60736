"""The bundled problems and their solutions."""

import itertools
import json
import random
import runpy
import shutil
from importlib.util import find_spec

import pytest
import torch
import yaml
from scenarios import CHECKOUT, DEVICES, kernelgauge

pytestmark = pytest.mark.slow

PROBLEMS = sorted(path.parent.name for path in CHECKOUT.glob("problems/*/reference.py"))
# Too long for one block, unaligned, and not a whole number of parts.
LONG_ROWS = [{"rows": 3, "cols": 40001}, {"rows": 2, "cols": 70004}]


def rows_of(done):
    assert done.stdout, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def workspace(root, pattern, shapes):
    """The bundled problems that `shapes` gives cases for, with the solutions that match."""
    for name in PROBLEMS:
        values = yaml.safe_load((CHECKOUT / "problems" / name / "problem.yaml").read_text())
        if chosen := shapes(name, values["shapes"]):
            folder = shutil.copytree(CHECKOUT / "problems" / name, root / "problems" / name)
            (folder / "problem.yaml").write_text(yaml.safe_dump(values | {"shapes": chosen}, sort_keys=False))
            for solution in (CHECKOUT / "solutions" / name).glob(pattern):
                shutil.copy(solution, folder)


def smallest(name, shapes):
    return [{"rows": 5, "cols": 203}] if name == "softmax" else shapes[:1]


def test_every_problem_can_judge(tmp_path):
    workspace(tmp_path, "none", smallest)
    found = rows_of(kernelgauge(tmp_path, "audit", "--device", "cpu", "--json"))
    assert {row["problem"]: row["message"] for row in found} == dict.fromkeys(PROBLEMS)


def test_with_no_gpu_triton_is_interpreted_gluon_is_built_and_helion_is_skipped(tmp_path):
    def shapes(name, given):
        return smallest(name, given) + LONG_ROWS[:1] * (name in ("softmax", "row_sum"))

    workspace(tmp_path, "[ght]*.py", shapes)  # Gluon, Helion and Triton
    rows = rows_of(done := kernelgauge(tmp_path, "--device", "cpu", "--json"))
    judged = {(row["problem"], row["solution"]) for row in rows}
    assert len(judged) == len(list(CHECKOUT.glob("solutions/*/[ght]*.py")))
    others = {
        (row["problem"], row["solution"]): (row["status"], row["reason"])
        for row in rows
        if row["status"] != "pass"
    }
    helion = ("skipped", "interpreter_limit" if find_spec("helion") else "missing_language")
    assert others == {
        ("matmul_gelu", "triton_persistent"): ("built", "interpreter_limit"),  # it has inline assembly
        ("moe_router", "gluon_lanes"): ("built", "interpreter_limit"),
        ("rms_norm", "helion_row"): helion,
    }
    assert done.returncode == 0


def test_weights_count_towards_what_the_interpreter_is_spared(tmp_path):
    workspace(tmp_path, "triton_*.py", lambda name, shapes: shapes[1:2] if name == "embedding_bag" else [])
    (row,) = rows_of(kernelgauge(tmp_path, "--device", "cpu", "--json"))
    assert (row["status"], row["reason"]) == ("built", "no_gpu")


MASKED = "x = torch.randn(2, {}); x[1] = torch.finfo(torch.{}).min"
EXTREME_VALUES = {
    "softmax/triton_fused": f"{MASKED.format(40001, 'float32')}; return [x]",
    "cross_entropy/triton_online": f"{MASKED.format(1003, 'bfloat16')}; return [x, torch.tensor([0, 5])]",
    # Each half overflows float16, and they cancel.
    "row_sum/triton_row": "x = torch.full((2, 16384), 10.0); x[:, 8192:] = -10; return [x.half()]",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EXTREME_VALUES)
def test_masked_rows_and_large_partial_sums_are_right(tmp_path, name, device):
    reference = (CHECKOUT / "problems" / name).with_name("reference.py").read_text()
    (tmp_path / "extreme.py").write_text(f"{reference}\ndef get_inputs():\n    {EXTREME_VALUES[name]}\n")
    (tmp_path / "untimed.yaml").write_text("timing: false\ntrials: 1\n")
    options = ["--config", "untimed.yaml", "--device", device, "--json"]
    (row,) = rows_of(
        kernelgauge(tmp_path, "check", "extreme.py", CHECKOUT / f"solutions/{name}.py", *options)
    )
    assert row["status"] == "pass", row["message"]


@pytest.fixture
def router():
    """The reference's names, for four groups of two experts, of which two groups and three experts win."""
    names = runpy.run_path(CHECKOUT / "problems/moe_router/reference.py")["check_output"].__globals__
    names.update(experts=8, groups=4, kept_groups=2, k=3)
    return names


def objection(router, bias, chosen, weights=None):
    """For one token whose logits are all zero, so that the bias alone ranks the experts."""
    weights = weights or [router["TOTAL_WEIGHT"] / len(chosen)] * len(chosen)
    inputs, output = (
        (torch.zeros(1, 8), torch.tensor(bias)),
        (torch.tensor([weights]), torch.tensor([chosen])),
    )
    try:
        return router["check_output"](inputs, output, None)
    except AssertionError as error:
        return str(error)


def best_sets(values, count):
    """Every set of `count` keys that some way to break the ties puts first."""
    best = sorted(values.values())[-count:]
    return [keys for keys in itertools.combinations(values, count) if sorted(map(values.get, keys)) == best]


def test_the_routers_check_accepts_exactly_the_choices_that_ties_allow(router):
    draws = random.Random(0)
    for _ in range(20):
        bias = draws.choices([0.0, 0.25, 0.5], k=8)
        right = {
            chosen
            for kept in best_sets({group: bias[2 * group] + bias[2 * group + 1] for group in range(4)}, 2)
            for chosen in best_sets({expert: bias[expert] for expert in range(8) if expert // 2 in kept}, 3)
        }
        every = itertools.combinations(range(8), 3)
        assert {each for each in every if not objection(router, bias, draws.sample(each, 3))} == right, bias


@pytest.mark.parametrize(
    ("chosen", "weights", "fault"),
    [
        ([0, 1, 8], None, "out of range"),
        ([0, 1, -1], None, "out of range"),
        ([0, 1, 0], None, "chosen twice"),
        ([0, 1, 2], [0.834, 0.833, 0.833], "a weight"),
        ([0, 1, 2], [2.5 / 3, 2.5 / 3, torch.nan], "a weight"),
    ],
)
def test_the_routers_check_names_the_fault(router, chosen, weights, fault):
    assert fault in objection(router, [0.0] * 8, chosen, weights)


OTHER_SHAPES = {
    "softmax": [*LONG_ROWS, {"rows": 150, "cols": 33000}, {"rows": 1, "cols": 3000000}],
    "row_sum": LONG_ROWS,
    "rms_norm": [{"rows": 2, "cols": 5003}],
    "cumsum": LONG_ROWS,
    "transpose": [{"rows": 72, "cols": 264}],
    "matmul_gelu": [{"m": 300, "n": 264, "k": 72}, {"m": 70, "n": 33, "k": 200}],
    "top_k_routing": [{"tokens": 33, "experts": 8, "k": 2}, {"tokens": 33, "experts": 255, "k": 8}],
    "depthwise_conv": [
        {"batch": 3, "channels": 2, "length": 3},
        {"batch": 1, "channels": 9, "length": 1023},
    ],
    "layer_norm": [{"rows": 300, "cols": 9000}],
    "fp8_matmul": [
        {"m": 1, "n": 3, "k": 128},
        {"m": 1100, "n": 264, "k": 256},
        {"m": 3001, "n": 3100, "k": 256},
    ],
    "moe_router": [
        {"tokens": 33, "experts": 24, "groups": 1, "kept_groups": 1, "k": 8},
        {"tokens": 70, "experts": 64, "groups": 32, "kept_groups": 9, "k": 3},
    ],
    "decode_attention": [
        {"batch": 2, "heads": 3, "kv_heads": 3, "capacity": 9001, "dim": 16},
        {"batch": 2, "heads": 20, "kv_heads": 1, "capacity": 5, "dim": 256},
    ],
}


@pytest.mark.gpu
@pytest.mark.nvcc
def test_the_paths_that_no_bundled_case_takes_are_right_too(tmp_path):
    workspace(tmp_path, "[cgt][lur]*.py", lambda name, _: OTHER_SHAPES.get(name))
    (tmp_path / "untimed.yaml").write_text("timing: false\n")
    rows = rows_of(kernelgauge(tmp_path, "--device", "cuda", "--config", "untimed.yaml", "--json"))
    assert {row["problem"] for row in rows} == OTHER_SHAPES.keys()
    assert [(row["solution"], row["case"], row["message"]) for row in rows if row["status"] != "pass"] == []


TIED_EXPERTS = """
experts, k = 200, 8

def get_inputs():
    logits = torch.randn(64, experts).round()
    logits[0], logits[1, 3:], logits[2, ::2], logits[2, 1::2] = 1.0, -torch.inf, 0.0, -0.0
    return [logits]

def check_output(inputs, output, expected):
    assert (output[1].sort().values.diff() > 0).all()
    assert inputs[0].gather(1, output[1]).equal(inputs[0].gather(1, expected[1]))
    torch.testing.assert_close(output[0], expected[0], equal_nan=True)
"""


@pytest.mark.gpu
@pytest.mark.nvcc
def test_the_sorting_networks_take_ties_and_masked_experts(tmp_path):
    reference = (CHECKOUT / "problems/top_k_routing/reference.py").read_text()
    (tmp_path / "tied.py").write_text(reference + TIED_EXPERTS)
    solution = CHECKOUT / "solutions/top_k_routing/cuda_networks.py"
    (row,) = rows_of(kernelgauge(tmp_path, "check", "tied.py", solution, "--device", "cuda", "--json"))
    assert row["status"] == "pass", row["message"]


@pytest.mark.gpu
@pytest.mark.nvcc
def test_the_hopper_attention_pads_other_head_sizes(tmp_path):
    shapes = {"causal_attention": [{"batch": 1, "heads": 2, "length": 300, "dim": 72}]}
    workspace(tmp_path, "cuda_warpgroups.py", lambda name, _: shapes.get(name))
    (row,) = rows_of(kernelgauge(tmp_path, "--device", "cuda", "--json"))
    if row["status"] == "skipped" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the solution needs Hopper")
    assert row["status"] == "pass", row["message"]
