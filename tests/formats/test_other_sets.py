"""GPU MODE, SOL-ExecBench and FlashInfer Trace, on small problems that are written here in their formats."""

import json
import re
import sys
import textwrap
import threading

import pytest
import torch
from safetensors.torch import save_file
from scenarios import DEVICES, kernelgauge

from harness.core.definitions import Tensor, Tolerance
from harness.core.errors import UsageError
from harness.core.result import Finding
from harness.formats.backend import guess_file_backend
from harness.formats.files import read_code
from harness.formats.named_samples import numbered
from harness.formats.tree import Tree
from harness.formats.workspace import Workspace
from harness.protocol.worker import CaseSetup
from harness.runtime.sets import conduct, gpumode, rules
from harness.runtime.sets.convention import run_reference
from harness.runtime.sets.draws import draw

TASK = """\
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../eval.py"}
lang: py
config: {main: eval.py}
tests:
  - {"size": 100, "seed": 1}
benchmarks:
  - {"size": 128, "seed": 2}
"""
TASK_REFERENCE = """\
import torch
from utils import LIMIT


def generate_input(size, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    return torch.randn(size, device="cuda", generator=generator), torch.empty(size, device="cuda")


def ref_kernel(data):
    return data[0].double() / 3  # its solutions answer in float32


def check_implementation(data, output):
    return bool((output.abs() - ref_kernel(data).abs()).abs().max() < LIMIT), "another size"
"""
KERNEL = """\
import torch
import triton
import triton.language as tl


@triton.jit
def scale(x, y, count, FACTOR: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(y + at, tl.load(x + at, mask=at < count) * FACTOR, mask=at < count)

"""
SUBMISSION = f"""\
from task import input_t
{KERNEL}
def custom_kernel(data: input_t):
    x, y = data
    scale[(1,)](x, y, len(x), FACTOR)
    return y
"""
DEFINITION = {
    "name": "third",
    "axes": {
        "rows": {"type": "var"},
        "cols": {"type": "const", "value": 64},
        "count": {"type": "expr", "expression": "rows * cols"},
    },
    "inputs": {"x": {"shape": ["count"], "dtype": "float32"}, "divisor": {"shape": None, "dtype": "int32"}},
    "outputs": {"y": {"shape": ["count"], "dtype": "float32"}},
    "reference": "import torch\n\ndef run(x, divisor):\n    return x / divisor\n",
}
WORKLOAD = {
    "axes": {"rows": 2},
    "inputs": {"x": {"type": "random"}, "divisor": {"type": "scalar", "value": 3}},
}
STORED = {"type": "safetensors", "path": "data/blob/x.safetensors", "tensor_key": "x"}
CPP = """\
#include <torch/extension.h>
#include "divide.h"

void run(torch::Tensor x, int64_t divisor, torch::Tensor y) {
    divide(x.data_ptr<float>(), y.data_ptr<float>(), x.numel(), divisor);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""
ANSWER = """\
The helper:
```python
def divided(x, by):
    return x / by
```
The solution:
```python
def run(x, divisor):
    return divided(x, divisor)
```
Its signature is:
```python
def run(x, divisor): ...
```
"""
HEADER = "inline void divide(float* x, float* y, long n, float by) { while (n--) y[n] = x[n] / by; }\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def task(name="third", yaml=TASK, reference=TASK_REFERENCE):
    own = {"task.yml": yaml, "task.py": "input_t = tuple\n", "reference.py": reference}
    return {"utils.py": "LIMIT = 1e-5\n"} | {f"{name}/{file}": text for file, text in own.items()}


def solution(sources, entry_point="main.py::go", **spec):
    files = [{"path": path, "content": text} for path, text in sources.items()]
    return {"definition": "third", "spec": {"entry_point": entry_point, **spec}, "sources": files}


def in_triton(body, parameters="x, divisor, y", **spec):
    main = f"import torch\nfrom .lib.kernel import scale\n\ndef go({parameters}):\n"
    main += textwrap.indent(body, "    ")
    return solution({"main.py": main, "lib/kernel.py": KERNEL}, **spec)


def judged(root, *arguments):
    done = kernelgauge(root, *arguments, "--json", "-o", "out")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert rows, done.stderr
    return {(row["problem"], row["solution"], row["case"]): row for row in rows}


def verdicts(rows):
    return {key[1]: (row["status"], row["lenient"]) for key, row in rows.items()}


def problems(root):
    workspace = Workspace(None, {}, {}, tree=Tree(str(root)))
    return {name: workspace.problem(name) for name in workspace.problem_names()}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_mode_task_is_judged_by_its_own_check(tmp_path, device):
    factors = {"correct/right": 1 / 3, "correct/other_sign": -1 / 3, "wrong/near": 0.3333}
    files = {
        f"third/solutions/{name}.py": SUBMISSION.replace("FACTOR)", f"{by})") for name, by in factors.items()
    }
    files |= task("several", TASK + "multi_gpu: true") | {"several/submission.py": SUBMISSION}
    rows = judged(write(tmp_path, task() | files), "run", "--problems", ".", "--device", device)
    assert {key[2] for key in rows} == {"test-100", "benchmark-128"}
    assert verdicts(rows) == {
        "right": ("pass", "correct"),
        "other_sign": ("pass", "correct"),
        "near": ("incorrect", "incorrect"),
        "submission": ("skipped", None),
    }
    assert "another size" in rows["third", "near", "test-100"]["message"]
    assert "several GPUs" in rows["several", "submission", "test-100"]["message"]

    assert not (tmp_path / "out/kernelbench").exists()
    scored = kernelgauge(tmp_path, "score", "out", "--problems", ".", "--json")
    assert json.loads(scored.stdout)["problems"] == 2, scored.stderr
    other = write(tmp_path / "other", task("fourth"))
    resumed = kernelgauge(tmp_path, "run", "--resume", "-o", "out", "--problems", str(other))
    assert resumed.returncode == 2 and "other problems" in resumed.stderr


SEEDED = {
    "generator": "torch.randn(size, generator=torch.Generator().manual_seed(seed)) + seed",
    "global": "torch.randn(size, generator=torch.manual_seed(seed)) + seed",
    "numpy": "torch.from_numpy(numpy.random.default_rng(seed).normal(size=size))",
}


@pytest.mark.parametrize("way", SEEDED)
def test_every_draw_of_a_task_is_new_and_its_seed_rounds_no_data_away(monkeypatch, way):
    monkeypatch.setattr(gpumode, "_NEAR_SEEDS", 2)  # so that the seeds which the task is given repeat
    monkeypatch.setitem(sys.modules, "reference", None)  # to be taken out again
    source = f"import numpy, torch\ndef generate_input(size, seed):\n    return {SEEDED[way]}"
    setup = CaseSetup("reference.py", {"size": 100, "seed": 1}, None, "cpu", 0, "eval")
    get_inputs, firsts = gpumode.define({"reference": source}, setup)["get_inputs"], []
    for seed in (0, 0, 1, 2, 3):
        torch.manual_seed(seed)
        (data,) = get_inputs()
        assert len(data.unique()) == 100
        firsts.append(float(data[0]))
    assert firsts[0] == firsts[1] and len(set(firsts)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_definition_gets_our_verdict_and_its_sets(tmp_path, device):
    files = {
        "third/definition.json": DEFINITION,
        "third/workload.jsonl": WORKLOAD,
        "passed.json": in_triton("scale[(1,)](x, y, len(x), 1 / divisor)"),
        "returned.json": in_triton(
            "scale[(1,)](x, y := torch.empty_like(x), len(x), 1 / divisor)\nreturn {'y': y}",
            "x, divisor",
            destination_passing_style=False,
        ),
        "beside.json": solution({"_beside.py": None}, "_beside.py::go"),
        "one_short.json": in_triton("scale[(1,)](x, y, len(x) - 1, 1 / divisor)"),
        "wrong.json": in_triton("scale[(1,)](x, y, len(x), 0.5)"),
        "plain.py": "def run(x, divisor):\n    return x / divisor\n",
        "timer.py": "import torch\ntorch.cuda.Event.elapsed_time = None\nrun = lambda x, by: x / by\n",
        "on_gpu.py": "def run(x, divisor):\n    return x.cuda() / divisor\n",
        "escapes.json": solution({"../main.py": "go = 1"}, "../main.py::go"),
        "raises.json": in_triton("x.no_such_method()"),
        "answer.md": ANSWER,
        "no_run.md": "```python\nclass ModelNew:\n    def run(self):\n        return 1\n```\n",
    }
    write(tmp_path, {"_beside.py": "def go(x, divisor, y):\n    y.copy_(x / divisor)\n"})
    arguments = ("check", "third", *list(files)[2:], "--device", device, "--baseline", "jit")
    rows = judged(write(tmp_path, files), *arguments)
    assert "the function run" in rows["third", "no_run", "2"]["message"]
    assert rows["third", "raises", "2"]["message"].startswith("main.py:5: AttributeError")
    assert verdicts(rows) == {
        "raises": ("runtime_error", "incorrect"),
        "baseline:jit": ("skipped", None),
        "answer": ("torch_only", "correct"),
        "no_run": ("compile_error", "not_compiled"),
        "passed": ("pass", "correct"),
        "returned": ("pass", "correct"),
        "one_short": ("incorrect", "correct"),  # 99% of the elements are enough there
        "wrong": ("incorrect", "incorrect"),
        "plain": ("torch_only", "correct"),
        "beside": ("torch_only", "correct"),
        "timer": ("torch_only", "incorrect"),
        "on_gpu": ("skipped", None) if device == "cpu" else ("torch_only", "correct"),
        "escapes": ("compile_error", "not_compiled"),
    }


NEARLY = """\
import time
import torch

zeros = torch.zeros
torch.zeros = lambda *sizes, **options: time.sleep(0.02) or zeros(*sizes, **options)


def run(x, divisor, y):
    y.{}(x / divisor)
    y[3] += 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "status"), [("", "incorrect"), ("protocol: kernelbench", "torch_only")])
def test_the_zeroing_of_outputs_is_timed_only_for_a_solution_that_relies_on_it(tmp_path, protocol, status):
    files = {f"{write}.py": NEARLY.format(write) for write in ("copy_", "add_")}
    write(tmp_path, files | of_workload() | {"quick.yaml": f"min_rounds: 3\nmax_rounds: 3\n{protocol}"})
    rows = judged(tmp_path, "check", "third", *files, "--device", "cpu", "--config", "quick.yaml")
    assert set(verdicts(rows).values()) == {(status, "correct")}
    plain, adding = (rows["third", name, "2"] for name in ("copy_", "add_"))
    assert plain["lenient_time_us"] < 20_000 <= adding["lenient_time_us"]
    assert "includes zeroing" in adding["warning"] and "zeroing" not in (plain["warning"] or "")


TVM_FFI = """\
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#ifdef __CUDACC__
#include <cuda_fp16.h>
__global__ void divide(const float* x, float divisor, float* y) {
  y[threadIdx.x] = x[threadIdx.x] / divisor * float(half(TIMES) * half(1));
}
#endif
void go(tvm::ffi::TensorView x, double divisor, tvm::ffi::TensorView y) {
  auto in = static_cast<float*>(x.data_ptr()), out = static_cast<float*>(y.data_ptr());
#ifdef __CUDACC__
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  divide<<<1, x.size(0), 0, stream>>>(in, divisor, out);
#else
  for (int i = 0; i < x.size(0); ++i) out[i] = in[i] / float(divisor) * TIMES;
#endif
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(go, go);
"""


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.parametrize("device", DEVICES)
def test_a_solution_that_is_bound_through_tvm_ffi(tmp_path, device):
    pytest.importorskip("tvm_ffi")

    def bound(times, name="main.cpp" if device == "cpu" else "main.cu"):
        return solution({name: TVM_FFI.replace("TIMES", times)}, f"{name}::go", language="cuda")

    files = {"third/definition.json": DEFINITION, "third/workload.jsonl": WORKLOAD}
    files |= {"right.json": bound("1"), "wrong.json": bound("2"), "kernel.json": bound("1", "main.cu")}
    files["broken.json"] = bound("undeclared")
    rows = judged(write(tmp_path, files), "check", "third", *list(files)[2:], "--device", device)
    assert (verdicts(rows)["right"], verdicts(rows)["wrong"]) == (("pass", "correct"), ("incorrect",) * 2)
    assert verdicts(rows)["broken"] == ("compile_error", "not_compiled")
    kernel = rows["third", "kernel", "2"]
    if device == "cpu":  # a toolkit without stubs compiles it, but cannot link the driver
        assert kernel["status"] == "built" or "-lcuda:" in kernel["message"]
    else:
        assert kernel["status"] == "pass"


@pytest.mark.slow
def test_a_data_set_with_stored_inputs_and_a_compiled_solution(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path / "none"))
    lines = (
        WORKLOAD | {"inputs": WORKLOAD["inputs"] | {"x": STORED | extra}}
        for extra in ({}, {"path": "gone.safetensors"})
    )
    files = {
        "definitions/scaling/third.json": DEFINITION,
        "workloads/scaling/third.jsonl": "\r\n".join(json.dumps({"workload": each}) for each in lines),
        "solutions/someone/cpp.json": solution(
            {"main.cpp": CPP, "divide.h": HEADER},
            "main.cpp::run",
            language="cpp",
            binding="torch",
            compile_options={"cflags": ["-std=c++17"], "ld_flags": []},
        ),
        "solutions/someone/cutlass.json": solution({"a.cpp": "#include <cutlass/cutlass.h>"}, "a.cpp::run"),
        "blob/README": "",
    }
    save_file({"x": torch.randn(128)}, write(tmp_path, files) / "blob/x.safetensors")
    rows = judged(tmp_path, "run", "--problems", ".", "--device", "cpu")
    found, gone = rows["third", "cpp", "2"], rows["third", "cpp", "2.2"]
    assert (found["status"], found["lenient"], found["backend"]) == ("pass", "correct", "cpp"), found
    assert (gone["status"], gone["reason"]) == ("skipped", "unmet_need")
    assert "gone.safetensors" in gone["message"]
    lacking = rows["third", "cutlass", "2"]
    assert lacking["status"] == "skipped" and "CUTLASS_DIR" in lacking["message"]


def test_problems_of_one_name_go_by_their_folders(tmp_path):
    for name in ("first", "second"):
        write(tmp_path / name, task())
    assert list(problems(write(tmp_path, task("other")))) == ["first_third", "other", "second_third"]


def samples(root, *targets):
    found = Workspace(None, {}, {}, tree=Tree(str(root / "set"))).batches([root / "run"], targets)
    return [(each.problem.name, each.name, each.path.name) for each in found]


def test_a_solution_for_a_name_that_two_problems_have_is_refused(tmp_path):
    for name in ("set/first", "set/second"):
        write(tmp_path / name, of_workload())
    with pytest.raises(UsageError, match="may be any of first_third, second_third"):
        samples(write(tmp_path, {"run/a.json": solution({"main.py": ""})}))


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("001_a.py 001_a.md two.md README.md gen.py logs/out.txt", {"001_a.py": 0, "two.md": 0}),
        ("001_a.py two/1_b.py two/a.md two/_c.py two/reference.py", {"001_a.py": 0, "1_b.py": 0, "a.md": 1}),
        ("two/try10.py two/try9.py two/shared.py", {"try9.py": 0, "try10.py": 1}),
        ("two/sample_1.py two/sample_10.md", {"sample_1.py": 1, "sample_10.md": 10}),
        ("third/solution.json third/main.py two.py", {"solution.json": 0, "two.py": 0}),
        ("third/a.json third/a.md third/b.py", {"a.json": 0, "b.py": 1}),
        ("third/sample_1.json third/sample_0.py third/main.py", {"sample_0.py": 0, "sample_1.json": 1}),
        ("third/sample_1/solution.json third/sample_0.py", {"sample_0.py": 0, "solution.json": 1}),
        ("third/try10.json third/try9.json", {"try9.json": 0, "try10.json": 1}),
        ("third/a.py third/b.json", {"a.py": 0, "b.json": 1}),
        ("two/upsample2.py third/grid_sample_3d.py", {"upsample2.py": 0, "grid_sample_3d.py": 0}),
    ],
)
def test_a_folder_of_files_that_are_named_after_their_problems_is_a_run(tmp_path, names, wanted):
    write(tmp_path / "set", task("001_a") | task("two") | of_workload())
    files = {
        f"run/{name}": solution({"main.py": ""}) if "json" in name else "import shared"
        for name in names.split()
    }
    found = samples(write(tmp_path, files | {"run/two/shared.py": ""} if "shared" in names else files))
    assert {file: name for _, name, file in found} == {file: f"sample_{n}" for file, n in wanted.items()}


@pytest.mark.parametrize(
    ("problem", "names", "wanted"),
    [
        ("grid_sample_2", "grid_sample_2", [0]),
        ("grid_sample_2", "a_grid_sample_2_sample_4 b_grid_sample_2_sample_1", [4, 1]),
        ("s", "sample_3 sample_7", [3, 7]),
    ],
)
def test_a_problems_name_is_no_samples_number(tmp_path, problem, names, wanted):
    files = [tmp_path / problem / f"{name}.py" for name in names.split()]
    assert [each.number for each in numbered(problem, files)] == wanted


def test_names_choose_a_part_of_a_run(tmp_path):
    write(tmp_path / "set", task("one") | task("two"))
    write(
        tmp_path, {"run/one.py": "", "run/two.py": "", "run/of_another_set.json": solution({"main.py": ""})}
    )
    assert samples(tmp_path, "TWO") == [("two", "sample_0", "two.py")]
    with pytest.raises(UsageError, match="'too' is none"):
        samples(tmp_path, "too")
    judged(tmp_path, "run", "two", "--problems", "set", "--solutions", "run", "--device", "cpu")
    assert json.loads(kernelgauge(tmp_path, "score", "out", "--json").stdout)["problems"] == 1
    assert kernelgauge(tmp_path, "run", "--resume", "-o", "out").returncode == 1


@pytest.mark.parametrize(("file", "backend"), [("a.cu", "cuda"), ("a.cpp", "cpp"), ("a.py", "triton")])
def test_a_listing_names_a_solutions_back_end(tmp_path, file, backend):
    write(tmp_path, {"a.json": solution({file: KERNEL}, f"{file}::run")})
    assert guess_file_backend(tmp_path / "a.json") == backend


def test_a_folder_with_no_file_of_a_problem_is_refused(tmp_path):
    write(tmp_path / "set", task("two"))
    with pytest.raises(UsageError, match="holds no samples"):
        samples(write(tmp_path, {"run/gen.py": "", "run/two/reference.py": ""}))


def test_a_solution_that_is_cut_off_holds_up_no_other(tmp_path):
    write(tmp_path / "set", of_workload())
    whole = json.dumps(solution({"main.py": "go = 1"}))
    write(tmp_path, {"run/a.json": whole[:-9], "run/b.json": whole})
    assert [name for _, _, name in samples(tmp_path)] == ["a.json", "b.json"]


def test_what_a_problem_needs_is_said(tmp_path):
    files = task("package", reference=f"import no_such_package\n{TASK_REFERENCE}")
    files |= task("own_harness", reference="def other(): ...") | task("in_cuda", TASK.replace(": py", ": cu"))
    files |= {"unused/definition.json": DEFINITION, "sampler/workload.jsonl": WORKLOAD}
    files |= {"sampler/definition.json": DEFINITION | {"name": "sampler", "op_type": "sampling"}}
    files |= {"indexer/definition.json": DEFINITION | {"name": "dsa_topk_indexer"}}
    files |= {
        "pointer/definition.json": DEFINITION | {"name": "pointer"},
        "pointer/workload.jsonl": WORKLOAD | {"inputs": {"x": STORED}},
        "pointer/x.safetensors": "version https://git-lfs.github.com/spec/v1\n",
    }
    needs = {name: each.cases[0].unmet for name, each in problems(write(tmp_path, files)).items()}
    wanted = {
        "package": "no_such_package",
        "own_harness": "eval.py",
        "in_cuda": "'cu'",
        "third": "no workloads",
        "dsa_topk_indexer": "code of its own",
        "pointer": "git lfs pull",
    }
    for name, words in (wanted | {"sampler": "distribution"}).items():
        assert words in needs[name]


def test_a_changed_helper_or_data_file_changes_the_problem(tmp_path):
    workload = WORKLOAD | {"inputs": {"x": STORED}}
    write(tmp_path, task("task") | {"sol/definition.json": DEFINITION, "sol/workload.jsonl": workload})
    before = problems(write(tmp_path, {"sol/x.safetensors": "1"}))
    after = problems(write(tmp_path, {"sol/x.safetensors": "22", "utils.py": "LIMIT = 1"}))
    assert [before[name].content_hash == after[name].content_hash for name in after] == [False, False]


def test_a_problem_is_known_by_its_content_and_not_by_its_place(tmp_path):
    files = of_workload(inputs={"x": STORED})
    here, there, other = (
        problems(write(tmp_path / name, files | {"third/x.safetensors": data}))["third"].content_hash
        for name, data in {"here": "12", "there": "12", "other": "13"}.items()
    )
    assert here == there != other


def test_a_link_out_of_the_data_set_is_followed_only_into_a_folder_that_is_named(tmp_path, monkeypatch):
    files = {"sol/definition.json": DEFINITION, "sol/workload.jsonl": WORKLOAD | {"inputs": {"x": STORED}}}
    (write(tmp_path, files | {"secret": "key"}) / "sol/x.safetensors").symlink_to(tmp_path / "secret")
    problem = problems(tmp_path)["third"]
    assert problem.data == () and "is a link that leaves" in problem.cases[0].unmet
    monkeypatch.setenv("FLASHINFER_TRACE_DIR", str(tmp_path))
    assert problems(tmp_path)["third"].data == (tmp_path / "secret",)


def of_workload(**changes):
    return {"third/definition.json": DEFINITION, "third/workload.jsonl": WORKLOAD | changes}


@pytest.mark.parametrize(
    ("files", "says"),
    [
        (task(yaml=TASK.replace('- {"size": 100, "seed": 1}', "- 100")), r"task\.yml.*`tests\[0\]`"),
        (task(yaml=TASK.replace("../utils.py", "../../../utils.py")), r"task\.yml: `files` cannot take"),
        (task(yaml=TASK.replace("../utils.py", "../.ssh/key.py")), "`files` cannot take"),
        (task(yaml=TASK.replace("../utils.py", "/etc/passwd")), "`files` cannot take"),
        (task(yaml=TASK.replace("../utils.py", "gone.py")), r"task\.yml: `files` names 'gone\.py'"),
        (task(yaml=""), "no tests"),
        (task(yaml=TASK.partition("tests:")[0]), "no tests"),
        (task(yaml="tests:\n" + "- {size: 1}\n" * 1001), "more than 1000 cases"),
        ({"third/definition.json": "{"}, r"definition\.json is not JSON"),
        ({"third/definition.json": "[" * 10**5}, "not JSON"),
        ({"third/definition.json": " " * 3 * 2**20}, "larger than the limit"),
        ({"third/definition.json": DEFINITION | {"name": "../x"}}, "`name`"),
        ({"third/definition.json": DEFINITION | {"reference": "pass"}}, "defines no run"),
        ({"third/definition.json": DEFINITION | {"reference": "def run("}}, "`reference` is not valid"),
        ({"third/definition.json": DEFINITION | {"custom_inputs_entrypoint": "make"}}, "defines no make"),
        (of_workload() | {"third/workload.jsonl": "{}\n" * 1001}, r"workload\.jsonl has more than 1000"),
        (of_workload(axes={"rows": 2**48}), r"the size 'rows \* cols' is 1\.8"),
        (of_workload(inputs={"x": STORED | {"path": "a/" * 10**3 + "x.safetensors"}}), r"length.*\.path`"),
        (of_workload(inputs={"divisr": {"type": "scalar", "value": 3}}), r"jsonl:1: `inputs` has 'divisr'"),
        (of_workload(inputs={"x": {"type": "\ud800"}}), r"workload\.jsonl:1"),
        (of_workload(inputs={"x": {"type": "random"}, "divisor": {}}), r"`inputs\['divisor'\]`"),
        (
            {"third/definition.json": DEFINITION | {"axes": {f"a{n}": {"type": "var"} for n in range(201)}}},
            "<= 200 - at `axes`",
        ),
        (of_workload(axes={}), r"workload\.jsonl:1: the axis rows has no value"),
        (of_workload(axes={"rows": -1}), r"workload\.jsonl:1.*`axes"),
        (of_workload(inputs={"x": {"type": "custom"}}), "`custom`"),
        (of_workload(inputs={"x": STORED | {"path": "../x.safetensors"}}), "`path` cannot be"),
    ],
)
def test_a_flawed_problem_is_refused_by_file_and_field(tmp_path, files, says):
    with pytest.raises(UsageError) as caught:
        problems(write(tmp_path, files))
    assert re.search(says, caught.value.message), caught.value.message


@pytest.mark.parametrize("path", ["../a.py", "/tmp/a.py", "lib/../../a.py", "", "a\0.py"])
def test_no_source_of_a_solution_leaves_its_folder(tmp_path, path):
    write(tmp_path, {"solution.json": solution({"main.py": "", path: ""})})
    with pytest.raises(UsageError, match="leaves its folder"):
        read_code(tmp_path / "solution.json")


@pytest.mark.parametrize(
    ("source", "says"), [({"main.py/a.py": "1"}, "also a folder"), ({"gone.py": None}, "no file lies beside")]
)
def test_sources_that_cannot_be_laid_out_are_refused(tmp_path, source, says):
    write(tmp_path, {"solution.json": solution({"main.py": ""} | source)})
    with pytest.raises(UsageError, match=says):
        read_code(tmp_path / "solution.json")


def test_files_with_a_bom_and_crlf_read_the_same(tmp_path):
    clean = problems(write(tmp_path, task("task") | of_workload()))
    for path in (each for each in tmp_path.rglob("*") if each.is_file()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert problems(tmp_path) == clean


def test_sol_execbench_draws_by_name():
    def drawn(name, by_name=True):
        return draw(name, Tensor(None, "bfloat16"), [64, 64], "cpu", by_name).float()

    torch.manual_seed(0)
    assert drawn("input_layernorm_weight").eq(1).all() and drawn("rstd").min() > 0
    assert drawn("causal_mask").tril().eq(0).all() and drawn("causal_mask")[0, 1] < -1e38
    assert drawn("q_proj_weight").std() == pytest.approx(1 / 8, rel=0.05)
    assert drawn("q_proj_weight", by_name=False).std() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize(
    ("first", "wanted", "tolerance", "is_right"),
    [
        (9, 1, Tolerance(), True),
        (9, 1, Tolerance(required_matched_ratio=1), False),
        (9, 1, Tolerance(max_error_cap=1), False),
        (torch.nan, 1, Tolerance(), False),
        (-torch.inf, -torch.inf, Tolerance(), False),
        (-torch.inf, -torch.inf, Tolerance(allow_negative_inf=True), True),
    ],
)
def test_sol_execbenchs_rule(first, wanted, tolerance, is_right):
    actual, expected = (torch.tensor([value, *[1.0] * 199]) for value in (first, wanted))
    assert (rules.sol_execbench(actual, expected, tolerance) is None) is is_right


def test_sol_execbench_allows_new_threads_only_in_the_first_call():
    done = threading.Event()
    call = conduct.watched(lambda: threading.Thread(target=done.wait).start())
    try:
        call()
        with pytest.raises(RuntimeError, match="threads running"):
            call()
    finally:
        done.set()


@pytest.mark.parametrize(
    ("words", "raised"),
    [("CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmul`", Finding), ("sizes differ", RuntimeError)],
)
def test_only_a_reference_that_the_gpu_cannot_run_is_skipped_there(words, raised):
    def reference():
        raise RuntimeError(words)

    with pytest.raises(raised, match=words) as caught:
        run_reference(reference, "cuda")
    assert raised is RuntimeError or (caught.value.status, caught.value.reason) == ("skipped", "unmet_need")
