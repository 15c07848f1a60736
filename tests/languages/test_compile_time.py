"""A compiler that runs inside a worker is held to `build_timeout`, and not to `timeout`."""

import importlib
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenarios import run, torch_candidate, triton_candidate, write_problem

from harness.languages import LANGUAGES
from harness.languages.triton import ahead

pytestmark = pytest.mark.slow

# Each compile takes longer, and says which thread made it.
SLOW_COMPILER = """
import os, threading, time
from triton.backends.nvidia.compiler import CUDABackend

def make_cubin(*arguments, real=CUDABackend.make_cubin):
    os.write(1, f"compiled in {{threading.current_thread().name}}\\n".encode())
    time.sleep({seconds})
    return real(*arguments)

CUDABackend.make_cubin = make_cubin
"""
SLOW_BACKEND = """
def backend(graph, inputs):
    time.sleep(21)
    return graph

import time
nothing = torch.compile(lambda x: x.abs(), backend=backend)
"""
TUNED = "@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2, 4)], key=[])\n@triton.jit"


CASES = {
    "tuned": (
        triton_candidate().replace("@triton.jit", TUNED) + SLOW_COMPILER.format(seconds=21),
        "timeout: 20",
    ),
    "endless": (triton_candidate() + SLOW_COMPILER.format(seconds=1000), "build_timeout: 2"),
    "compiled": (torch_candidate("x if x.is_meta else nothing(x) * 0 + x + 1") + SLOW_BACKEND, "timeout: 20"),
    "interpreted": (triton_candidate(in_forward="x.is_meta or nothing(x)") + SLOW_BACKEND, ""),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They mostly sleep, so all run at once."""

    def judge(root, source, settings):
        write_problem(root, {"slow": source})
        (root / "config.yaml").write_text(f"timing: false\nstress: false\n{settings}")
        return run(root, "--device", "cpu", "--config", root / "config.yaml", "-j", "3")

    with ThreadPoolExecutor() as pool:
        started = {name: pool.submit(judge, tmp_path_factory.mktemp(name), *CASES[name]) for name in CASES}
    return {name: each.result() for name, each in started.items()}


def test_configurations_are_compiled_once_each_side_by_side_and_off_the_clock(runs):
    threads = [line for line in runs["tuned"].log("slow").splitlines() if line.startswith("compiled in")]
    assert len(threads) == len(set(threads)) == 3
    row = runs["tuned"].rows["slow"]
    assert row["status"] == "pass" and row["build_s"] > 20


def test_a_compiler_that_never_ends_is_a_build_timeout(runs):
    row = runs["endless"].rows["slow"]
    assert (row["status"], row["reason"]) == ("timeout", "build_timeout")


def test_torch_compile_in_the_first_call_is_off_the_clock(runs):
    row = runs["compiled"].rows["slow"]
    assert row["status"] == "torch_only" and row["judge_s"] > 20


def test_torch_compile_is_left_out_beside_an_interpreted_kernel(runs):
    assert runs["interpreted"].rows["slow"]["status"] == "pass"


@pytest.mark.parametrize("language", LANGUAGES, ids=lambda language: language.name)
def test_the_functions_that_count_as_compiling_exist(language):
    if not (language.compile_functions and language.version()):
        pytest.skip("it is not installed, or compiles outside the worker")
    for name in language.compile_functions:
        module, function = name.split(":")
        assert f"def {function}(" in inspect.getsource(importlib.import_module(module))


def test_the_compilers_hash_is_tritons_own_wherever_it_is_taken(monkeypatch):
    from triton.runtime.cache import triton_key

    monkeypatch.setattr(ahead, "_known", {})
    ahead.hash_compiler_apart()
    assert ahead._known["triton_key"]() == triton_key()
