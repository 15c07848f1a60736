"""Comments and docstrings decide nothing."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenarios import CHECKOUT, REFERENCE

from harness.core.errors import UsageError
from harness.core.settings import Settings
from harness.formats.answers import Answer, is_raw
from harness.formats.backend import guess_backend
from harness.formats.helpers import read_solution
from harness.formats.scripts import script_candidate
from harness.formats.workspace import Workspace

MODEL = "import torch\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x\n"
INLINE = "from torch.utils.cpp_extension import load, load_inline\n"
WORDS = """\
KernelBench: autotune, benchmark and torch.compile
import triton
import _helper
from torch.utils.cpp_extension import load_inline
load_inline("m", cuda_sources="__global__ a.cu")
#include "k.cuh"
class Model(nn.Module):
def get_inputs():
def run():
class ModelNew(nn.Module):
"""
PROSE = pytest.mark.parametrize(
    "prose",
    [
        f"'''{WORDS}'''\n",
        "".join(f"#{line}\n" for line in WORDS.splitlines()),
        f"def documented():\n    '''{WORDS}'''\n",
    ],
    ids=["docstring", "comments", "function's docstring"],
)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


@PROSE
def test_prose_gives_no_language_and_no_helper(tmp_path, prose):
    path = write(tmp_path, {"mine.py": prose + MODEL})
    alone = read_solution(path)
    assert (alone.imports, guess_backend(alone.source)) == ({"torch"}, "torch")
    write(tmp_path, {"_helper.py": "import triton", "k.cuh": ""})
    assert read_solution(path) == alone


@pytest.mark.parametrize(
    ("code", "imports"),
    [
        ("def f():\n    import triton.language as tl", {"triton.language"}),
        ("import _kernels", {"_kernels", "triton"}),
        ("import importlib\nimportlib.import_module('triton')", {"importlib", "triton"}),
        ("exec('import triton\\n')", {"triton"}),
        ("from cuda import core", {"cuda.core"}),
        ("use_triton = 'triton'", set()),
    ],
)
def test_imports_are_those_of_its_code_and_its_helpers(tmp_path, code, imports):
    path = write(tmp_path, {"mine.py": code, "_kernels.py": "import triton"})
    assert read_solution(path).imports == imports


@pytest.mark.parametrize(
    ("code", "backend"),
    [
        (INLINE, "torch"),
        ("from . import triton\nimport triton_notes", "torch"),
        ("from cuda import core\nimport cupy", "cupy+nvrtc"),
        ("KERNEL = 'import triton'", "triton"),
        (INLINE + "load_inline('m', '// no __global__ here')  # no cuda_sources", "cpp"),
        (INLINE + "load_inline('m', s, cuda_sources=None)", "cpp"),
        (INLINE + "load_inline('m', s, t)", "cuda"),
        (INLINE + "load_inline(**options)", "cuda"),
        (INLINE + "load('m', ['a.cpp'])  # not 'a.cu'", "cpp"),
        (INLINE + "load('m', ['a.cpp', 'a.cu'])", "cuda"),
        (INLINE + "SOURCE = '''cut off\n__global__ void", "cuda"),
        ("import triton\n\n@triton.jit\ndef f(:\n    pass\n", "triton"),
        ("import triton\nclass A:\n    def f(self):\n", "triton"),
    ],
)
def test_back_end_by_imports_and_calls(code, backend):
    assert guess_backend(code) == backend


@PROSE
def test_prose_makes_no_candidate_reference_or_script(tmp_path, prose):
    files = {
        "problems/a/reference.py": REFERENCE,
        "problems/a/util.py": prose,
        "problems/b/reference.py": prose,
    }
    write(tmp_path, files | {"problems/a/mine.py": MODEL, "problems/a/broken.py": "x = (\n" + MODEL})
    workspace = Workspace(tmp_path, {}, {})
    assert [each.name for each in workspace.select(["a"])] == ["broken", "mine"]
    assert "defines no Model" in workspace.problem("b").fault
    with pytest.raises(UsageError, match="no top-level run"):
        script_candidate(tmp_path / "problems/a/util.py", [], Settings())


@pytest.mark.parametrize("code", ["from _lib import *", "from _lib import Model, get_inputs", "exec(text)"])
def test_a_reference_may_take_its_names_from_elsewhere(tmp_path, code):
    assert Workspace(tmp_path, {}, {}).problem_at(write(tmp_path, {"reference.py": code})).fault is None


@PROSE
def test_prose_does_not_hide_a_wrong_domain(tmp_path, prose):
    path = write(tmp_path, {"reference.py": prose + REFERENCE, "problem.yaml": "domain: {y: [0, 1]}"})
    with pytest.raises(UsageError, match="domain names no input 'y'"):
        Workspace(tmp_path, {}, {}).problem_at(path)


@PROSE
def test_prose_does_not_hide_a_stray_file(tmp_path, prose):
    files = {
        "problems/a/reference.py": REFERENCE,
        "solutions/a/k.cuh": "",
        "solutions/a/mine.py": prose + MODEL,
    }
    write(tmp_path, files)
    assert [each.split()[0] for each in Workspace(tmp_path, {}, {}).left_out([])] == ["solutions/a/k.cuh"]


@PROSE
def test_prose_is_no_draft(prose):
    assert Answer(f"```python\n{MODEL}```\n```python\n{prose}```\n").extract().strip() == MODEL.strip()


def test_a_fence_in_a_comment_makes_no_answer_of_broken_code():
    assert not is_raw(f"# reply in ```python\n{MODEL}def f(:")
    assert is_raw("I cannot do that, sorry.") and not is_raw("import torch\ndef f(:")


def test_reading_a_file_prints_none_of_its_warnings():
    program = "from harness.formats.backend import guess_backend; print(guess_backend(input()))"
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", program],
        input='import triton; pattern = "\\d"',
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("triton\n", "")


def test_threads_can_read_code_at_once():
    class Garbage:
        """Collecting it lets another thread run in the middle of a parse."""

        def __del__(self):
            time.sleep(0.001)

    def read(depth):
        if depth:
            return read(depth - 1)
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        return guess_backend("import triton\n" + MODEL * 50)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, [0, 1, 2, 3] * 15)) == {"triton"}
