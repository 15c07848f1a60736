"""One extension, built on the fast path and by torch's own load_inline, must behave the same.

Its sources and the calls are in differential/. Add to them: every other extension costs a stock build.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
import torch
from differential import calls
from torch.utils import cpp_extension

from benchmarks._sass import differing, read_kernels
from harness.core.result import Status
from harness.core.settings import Settings
from harness.languages.cuda.builder import Builder
from harness.languages.cuda.extensions import BuildFailure, Extensions
from harness.languages.cuda.recipe import stock_recipe
from harness.languages.cuda.request import make_request, read_request
from harness.languages.cuda.torch_private import describe_torch
from harness.protocol.builds import BuildRequest
from harness.system.cache import BuildCache
from harness.system.processes import ForkServer
from harness.system.toolchain import find_toolchain

TOOLCHAIN = find_toolchain()
TORCH = describe_torch()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.nvcc,
    pytest.mark.skipif(not TORCH["cuda"], reason="needs a CUDA build of torch"),
]

# One statement each, with words of the compiler's error.
REFUSED = {
    "unknown_member": ("x.is_on_gpu();", "has no member named"),
    "unknown_name": ("TORCH_CHECK_CUDA_TENSOR(x);", "was not declared"),
    "unknown_operator": ("torch::fused_everything(x);", "is not a member of"),
    "tensor_as_pointer": ("float* values = x;", "cannot convert"),
    "tensor_as_number": ("float value = x[0];", "cannot convert"),
    "tensor_added_to_number": ("float sum = 0; sum += x[0];", "no match for"),
    "dispatch_on_type": ('AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [] {});', "cannot convert"),
    "stream_without_header": ("at::cuda::getCurrentCUDAStream();", "is not a member of|not been declared"),
}


@dataclass
class Side:
    library: str
    answers: dict[str, dict[str, list[str]]]


@pytest.fixture(scope="module")
def builds(tmp_path_factory, session_cache):
    """Takes over load_inline as a worker does, and gives the list of its Builds."""
    folder = tmp_path_factory.mktemp("fast")
    compilers = ForkServer(folder, os.environ)
    builder = Builder(TOOLCHAIN, TORCH, compilers, BuildCache(session_cache, 10), Settings())
    before, made = dict(vars(cpp_extension)), []

    def ask(message):
        made.append(builder.build(msgspec.json.decode(msgspec.json.encode(message), type=BuildRequest), ""))
        return made[-1].reply

    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder / "extensions"))
        patch.setattr(tempfile, "tempdir", str(folder))
        try:
            assert builder.warm_up() is None  # or every test would wait for a stock build
            Extensions(ask, runnable=True).install()
            yield made
        finally:
            vars(cpp_extension).update(before)
            compilers.close()


@pytest.fixture(scope="module")
def fast(builds):
    module = calls.build()
    assert builds[-1].path == "fast", builds[-1].log
    return Side(builds[-1].reply.library, calls.answers(module))


@pytest.fixture(scope="module")
def stock(fast, tmp_path_factory):
    """After `fast`, so that its failure costs no stock build."""
    folder = tmp_path_factory.mktemp("stock")
    # pip's folders supply the cuBLAS headers that a partial toolkit lacks.
    paths = {"CUDA_HOME": TOOLCHAIN.cuda_home, "CPLUS_INCLUDE_PATH": ":".join(TORCH["cuda_include_paths"])}
    paths["PATH"] = f"{os.environ['PATH']}:{Path(sys.executable).parent}"  # for ninja
    command = [sys.executable, calls.__file__, str(folder)]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    answers = json.loads((folder / "answers.json").read_text().replace(f"{folder}/", ""))
    return Side(str(folder / f"{calls.NAME}.so"), answers)


@pytest.mark.parametrize(
    "group", [*calls.CPU, *(pytest.param(name, marks=pytest.mark.gpu) for name in calls.GPU)]
)
def test_the_same_results_errors_and_warnings(fast, stock, group):
    assert fast.answers[group] == stock.answers[group]


def test_the_calls_reach_the_extension(stock):
    """Two builds would also agree on a mistyped call."""
    outcomes = [answer[0] for group in stock.answers.values() for answer in group.values()]
    assert not [text for text in outcomes if re.match("raises (Name|Attribute|Syntax)Error", text)]
    never_return = {
        name
        for name, group in stock.answers.items()
        if not any(answer[0].startswith("returns") for answer in group.values())
    }
    assert never_return <= {"echo_scalar", "checked", "bad_launch"}  # torch loads no Scalar from Python


def test_the_same_machine_code(fast, stock):
    ours, theirs = read_kernels([fast.library]), read_kernels([stock.library])
    assert len({name for name, _ in theirs if "_kernel" in name}) == 8
    assert differing(ours, theirs) == []


@pytest.fixture(scope="module")
def stock_errors(tmp_path_factory):
    """The real headers' first error for each statement, from one pass that generates no code."""
    folder = tmp_path_factory.mktemp("refused")
    lines = [f"void {name}(torch::Tensor x) {{ {code} }}" for name, (code, _) in REFUSED.items()]
    text = "\n".join(["#include <torch/extension.h>", *lines])
    (folder / "main.cpp").write_text(text)
    request = read_request(make_request("refused", [{"name": "main.cpp", "text": text}]))
    command = [*stock_recipe(request, TOOLCHAIN, TORCH).stages[0][0], "-fsyntax-only"]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    found = re.findall(r"^main\.cpp:(\d+):\d+: error: (.*)", output, re.MULTILINE)
    return {list(REFUSED)[int(line) - 2]: message for line, message in reversed(found)}


def refusal(*sources, **options):
    with pytest.raises(BuildFailure) as raised:
        cpp_extension.load_inline("refused", *sources, **options)
    assert raised.value.finding.status is Status.COMPILE_ERROR
    return raised.value.finding


@pytest.mark.parametrize("name", REFUSED)
def test_both_refuse_a_wrong_statement(builds, stock_errors, name):
    code, words = REFUSED[name]
    finding = refusal(f"void {name}(torch::Tensor x) {{ {code} }}", functions=name)
    assert re.search(words, stock_errors[name])
    assert re.search(words, finding.message)
    assert builds[-1].path == "fast", builds[-1].log


MODULE = "\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}\n"


@pytest.mark.parametrize(
    ("sources", "functions", "words"),
    [
        (["int f() { return 1; }"], None, "PyInit_refused"),
        (["int f() { return 1; }" + MODULE], "f", "redefinition of .*PyInit_refused"),
        (
            ["int f() { return 1; }", "#include <torch/extension.h>" + MODULE],
            "f",
            "multiple definition of .PyInit",
        ),
        (["int f(torch::Tensor);"], "f", r"undefined symbol f\(at::Tensor\)"),
        (["int f() { return 1; }"], "g", "g. was not declared"),
    ],
    ids=["no_module", "two_in_a_file", "one_in_each_file", "no_definition", "no_declaration"],
)
def test_a_wrong_module_fails_without_a_stock_build(builds, sources, functions, words):
    assert re.search(words, refusal(*sources, functions=functions).message)
    assert builds[-1].path == "fast", builds[-1].log
