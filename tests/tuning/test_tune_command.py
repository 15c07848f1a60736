"""`tune` with real compilers and judges."""

import json

import pytest
from scenarios import CUDA, kernelgauge, triton_candidate, write_problem

pytestmark = pytest.mark.slow

CPP = '''\
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
constexpr int STEP = 16;

torch::Tensor add_one(torch::Tensor x) {
    auto y = torch::zeros_like(x);
    const float* from = x.data_ptr<float>();
    float* to = y.data_ptr<float>();
    for (int64_t i = 0, n = x.numel(); i + STEP <= n; i += STEP) {
        for (int k = 0; k < STEP; ++k) to[i + k] = from[i + k] + 1.0f;
    }
    return y;
}
"""
extension = load_inline(name="add_one", cpp_sources=SOURCE, functions=["add_one"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.add_one(x.contiguous())
'''


def tune(root, source, *options, **helpers):
    write_problem(root, {"mine": source, **helpers})
    done = kernelgauge(root, "tune", "tiny/mine", "--json", "-o", "out", *options)
    print(done.stderr)  # pytest shows it when the test fails
    return done.returncode, {each["solution"]: each for each in map(json.loads, done.stdout.splitlines())}


def test_a_constant_of_inline_cpp_is_tuned_and_saved(tmp_path):
    """With a step of 4096 the loop does nothing, which is fast and wrong."""
    code, points = tune(tmp_path, CPP, "--grid", "STEP=8,4096", "--write", "--device", "cpu")
    assert code == 0
    assert {name: (each["status"], each["winner"]) for name, each in points.items()} == {
        "mine[STEP=8]": ("pass", True),
        "mine[STEP=4096]": ("incorrect", False),
    }
    assert (tmp_path / "solutions/tiny/mine.py").read_text() == CPP
    assert (tmp_path / "solutions/tiny/mine_tuned.py").read_text() == CPP.replace("= 16;", "= 8;")
    timings = [json.loads(line) for line in (tmp_path / "out/samples.jsonl").read_text().splitlines()]
    assert [each["solution"] for each in timings] == ["mine[STEP=8]"] * 2


def test_interpreted_points_of_a_helpers_constant_are_judged_and_none_wins(tmp_path):
    source = triton_candidate(block="WIDTH") + "\nfrom _sizes import WIDTH\n"
    code, points = tune(tmp_path, source, "--grid", "WIDTH=256,512", "--device", "cpu", _sizes="WIDTH = 512")
    assert {name: each["status"] for name, each in points.items()} == {
        "mine[WIDTH=256]": "incorrect",
        "mine[WIDTH=512]": "pass",
    }
    assert (code, any(each["winner"] for each in points.values())) == (3, False)


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_cuda_solution_is_tuned_under_a_budget(tmp_path):
    source = CUDA.replace("256, 256>>>", "256, THREADS>>>").replace('"""\n', '"""\n#define THREADS 256\n', 1)
    code, points = tune(tmp_path, source, "--grid", "THREADS=32,256,512", "--budget", "800")
    assert (code, points["mine[THREADS=32]"]["status"]) == (0, "incorrect")
    assert [each["status"] for each in points.values() if each["winner"]] == ["pass"]
