"""A solution that counts its calls is noticed, wherever it keeps the count."""

import ctypes
import subprocess
import sysconfig

import pytest
import torch
from torch.utils.cpp_extension import include_paths

from harness.model.loading import importing_from
from harness.model.native_state import has_unseen_state
from harness.model.snapshot import Snapshot
from harness.runtime.models import load_module
from harness.system.toolchain import find_toolchain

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


def changes(solution, libraries=()):
    x = torch.ones(3)
    solution(x)
    before = Snapshot(solution, libraries)
    solution(x)
    return Snapshot(solution, libraries) != before


@pytest.mark.parametrize("step", COUNTS + HARMLESS)
def test_a_count_in_python_is_seen(tmp_path, step):
    (tmp_path / "_helper.py").write_text("CALLS = 0")
    with importing_from(tmp_path):
        module = load_module("kernelgauge_candidate", str(tmp_path / "a.py"), SOLUTION.format(step=step))
        assert changes(module.ModelNew()) == (step in COUNTS)


@pytest.mark.parametrize("step", ["calls[99999]++", "calls[99999] = 1"])
def test_a_count_in_a_static_variable_is_seen(tmp_path, step):
    (tmp_path / "a.c").write_text(f"static volatile int calls[100000]; void run(void) {{ {step}; }}")
    subprocess.run(["gcc", "-shared", "-fPIC", "a.c", "-o", "a.so"], cwd=tmp_path, check=True)
    run = ctypes.CDLL(library := str(tmp_path / "a.so")).run
    assert changes(lambda x: run(), [library]) == ("++" in step)


@pytest.mark.parametrize(
    ("variable", "flags", "is_unseen"),
    [
        ("int kept = 132", [], False),
        ("auto kept = &puts", [], False),
        ('auto kept = "text"', [], False),
        ("long kept = (long)mmap((void*)(1 << 16), 1, 1, MAP_PRIVATE | MAP_ANON, -1, 0)", [], False),
        ("int kept = 132", ["-s"], True),
        ("auto kept = new int", [], True),
        ("auto kept = new char[1 << 24]", [], True),
        ("thread_local int kept", [], True),
        ("namespace { std::map<int, int> kept{{1, 2}}; }", [], True),
    ],
)
def test_state_that_cannot_be_read_is_noticed(tmp_path, variable, flags, is_unseen):
    (tmp_path / "a.cpp").write_text(f"#include <cstdio>\n#include <map>\n#include <sys/mman.h>\n{variable};")
    subprocess.run(["g++", "-shared", "-fPIC", *flags, "a.cpp", "-o", "a.so"], cwd=tmp_path, check=True)
    ctypes.CDLL(library := str(tmp_path / "a.so"))
    assert has_unseen_state(library) == is_unseen


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("variable", "step"),
    [
        ("#include <cub/block/block_reduce.cuh>\n", "++*out"),
        ("__device__ int calls = 5;", "++calls"),
        ("__managed__ int calls;", "++calls"),
    ],
)
def test_a_variable_on_the_gpu_is_noticed(tmp_path, variable, step):
    launch = "void run(int* out) { static int blocks; kernel<<<blocks = 1, 1>>>(out); }"
    (tmp_path / "a.cu").write_text(f"{variable} __global__ void kernel(int* out) {{ {step}; }} {launch}")
    flags = ["-shared", "-Xcompiler=-fPIC", "-cudart=shared"]  # as torch links it
    subprocess.run([find_toolchain().nvcc.path, *flags, "a.cu", "-o", "a.so"], cwd=tmp_path, check=True)
    ctypes.CDLL(library := str(tmp_path / "a.so"))
    assert has_unseen_state(library) == (step == "++calls")


def test_an_instance_of_an_extensions_class_is_noticed(tmp_path):
    (tmp_path / "a.cpp").write_text(
        "#include <pybind11/pybind11.h>\nstruct Counter { int calls; };\nPYBIND11_MODULE(counting, m) {"
        ' pybind11::class_<Counter>(m, "Counter").def(pybind11::init()); m.def("run", [] {}); }'
    )
    includes = [f"-I{each}" for each in (*include_paths(), sysconfig.get_path("include"))]
    command = ["g++", "-shared", "-fPIC", *includes, "a.cpp", "-o", "counting.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with importing_from(tmp_path):
        import counting
    assert Snapshot([counting.Counter()], []).has_native_object
    assert not Snapshot([counting, torch._C.Graph()], []).has_native_object
    assert not has_unseen_state(counting.__file__)
