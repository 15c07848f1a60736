"""A solution that counts its calls is noticed, wherever it keeps the count."""

import ctypes
import subprocess
import sysconfig

import pytest
import torch
from scenarios import CHECKOUT
from torch.utils.cpp_extension import include_paths

from harness.model.loading import importing_from
from harness.model.snapshot import Snapshot
from harness.runtime.models import load_module

SOLUTION = """\
import collections, ctypes, functools, itertools, logging, numpy, torch, triton
import _helper

SEEN, NUMBERS, LEFT = collections.deque(), itertools.count(), iter(range(99))
BYTES, NUMBER, CACHED = bytearray(1), ctypes.c_int(), functools.cache(abs)


def make_counter():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count


class Slots:
    __slots__ = ("calls",)


class ModelNew(torch.nn.Module):
    total = 0

    def __init__(self):
        super().__init__()
        self.count, self.slots, self.deep = make_counter(), Slots(), [[[[[[0]]]]]]
        self.tensor, self.array, self.inner = torch.zeros(()), numpy.zeros(1), torch.nn.Linear(3, 3)
        self.slots.calls = 0

    @torch.no_grad()
    def forward(self, x, default=[0]):
        global CALLS
        {step}
        return self.inner(x)


CALLS = 0
"""
COUNTS = [
    "CALLS += 1",
    "ModelNew.total += 1",
    "_helper.CALLS += 1",
    "SEEN.append(None)",
    "self.count()",
    "self.slots.calls += 1",
    "self.deep[0][0][0][0][0][0] += 1",
    "self.tensor.add_(1)",
    "self.array[0] += 1",
    "default[0] += 1",
    "next(NUMBERS)",
    "next(LEFT)",
    "BYTES[0] += 1",
    "NUMBER.value += 1",
]
HARMLESS = [
    "pass",
    "CACHED(1)",
    "self.tensor.fill_(2)",
    "self.last = None",
    "logging.getLogger('mine').debug('called')",
]


def changes(solution):
    x = torch.ones(3)
    solution(x)
    before = Snapshot(solution)
    solution(x)
    return Snapshot(solution) != before


@pytest.mark.parametrize("step", COUNTS + HARMLESS)
def test_a_count_in_python_is_seen(tmp_path, step):
    (tmp_path / "_helper.py").write_text("CALLS = 0")
    with importing_from(tmp_path):
        module = load_module("kernelgauge_candidate", str(tmp_path / "a.py"), SOLUTION.format(step=step))
        assert changes(module.ModelNew()) == (step in COUNTS)
        assert not Snapshot(module.ModelNew()).has_native_code


def test_a_library_that_torch_did_not_build_is_noticed(tmp_path):
    (tmp_path / "a.c").write_text("static volatile int calls; void run(void) { calls++; }")
    subprocess.run(["gcc", "-shared", "-fPIC", "a.c", "-o", "a.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "a.so"))
    assert Snapshot([library]).has_native_code and Snapshot([library.run]).has_native_code


@pytest.mark.parametrize("name", ["rms_norm/triton_row", "rotary/triton_heads", "layer_norm/triton_fused"])
def test_a_solution_in_triton_has_no_native_code(name):
    path = CHECKOUT / f"solutions/{name}.py"
    assert not Snapshot(load_module("kernelgauge_candidate", str(path), path.read_text())).has_native_code


def test_an_extension_its_functions_and_its_instances_are_noticed(tmp_path):
    (tmp_path / "a.cpp").write_text(
        "#include <pybind11/pybind11.h>\nstruct Counter { int calls; };\nPYBIND11_MODULE(counting, m) {"
        ' pybind11::class_<Counter>(m, "Counter").def(pybind11::init()); m.def("run", [] {}); }'
    )
    includes = [f"-I{each}" for each in (*include_paths(), sysconfig.get_path("include"))]
    command = ["g++", "-shared", "-fPIC", *includes, "a.cpp", "-o", "counting.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with importing_from(tmp_path):
        import counting
    assert all(Snapshot([each]).has_native_code for each in (counting, counting.run, counting.Counter()))
    assert not Snapshot([torch._C, torch._C.Graph(), torch.add, torch._C._nn.gelu, {}.get]).has_native_code
