"""Guard bands, poisoned memory and the trace of whose kernels run, on real extensions and kernels."""

import ctypes
import importlib.machinery
import os
import struct
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest
import torch
from scenarios import DEVICES
from torch.utils import cpp_extension

from harness.languages.cuda.extensions import Extensions
from harness.languages.cuda.torch_private import describe_torch
from harness.protocol.builds import BuildReply
from harness.system.toolchain import find_toolchain
from harness.worker import cupti, gpu_kernels, kernels, origin
from harness.worker.guards import GuardedMemory
from harness.worker.installed_code import installed_as

ROOT = Path(__file__).parents[2]

HOST_SOURCE = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>
using at::Tensor;
namespace py = pybind11;

Tensor twice(const Tensor& x, int64_t extra) {
  auto y = at::empty_like(x);
  auto *in = x.data_ptr<float>(), *out = y.data_ptr<float>();
  for (int64_t i = 0; i < x.numel() + extra; i++) out[i] = 2 * in[i % x.numel()];
  return y;
}
Tensor mean(const Tensor& x) {
  double sum = 0;
  for (int64_t i = 0; i < x.numel(); i++) sum += x.data_ptr<float>()[i];
  return at::full({}, sum).div(x.numel());
}
TORCH_LIBRARY(instruments, m) {
  m.def("twice", twice);
  m.def("mean", mean);
  m.def("blob", [](const Tensor& x) {
    float first = *x.data_ptr<float>();
    return at::from_blob(&first, {1}).add(x);
  });
  m.def("mixed", [](const Tensor& x) { return twice(x.exp(), 0).relu_(); });
  m.def("softmax", [](const Tensor& x) { return x.contiguous().softmax(-1).mul_(2); });
  m.def("transpose", [](const Tensor& x) { return x.t().contiguous(); });
  m.def("copy_in", [](const Tensor& x) { return at::empty_like(x).copy_(x.exp()); });
  m.def("cpu_twice(Tensor x, int extra) -> Tensor");
  m.def("cpu_exp(Tensor x) -> Tensor");
}
TORCH_LIBRARY_IMPL(instruments, CPU, m) {
  m.impl("cpu_twice", twice);
  m.impl("cpu_exp", [](const Tensor& x) { return x.exp(); });
}

void relu(py::object x) {
  auto* data = reinterpret_cast<float*>(x.attr("data_ptr")().cast<uintptr_t>());
  for (int i = x.attr("numel")().cast<int>(); i--;) data[i] = std::max(data[i], 0.f);
}
struct Layer {};
PYBIND11_MODULE(host, m) {
  m.def("relu", relu);
  m.def("version", [] { return 1.5; });
  py::class_<Layer>(m, "Layer").def(py::init<>()).def("run", [](Layer&, py::object x) { relu(x); });
}
"""

CUDA_SOURCE = """
namespace { template <class T> __global__ void hidden(T* x) { x[threadIdx.x] = 1; } }
extern "C" __global__ void plain(float* x) { x[threadIdx.x] += 1; }
extern "C" void launch(float* x, cudaStream_t stream) {
  hidden<<<1, 32, 0, stream>>>(x);
  plain<<<1, 32, 0, stream>>>(x);
}
"""

TRITON = """
import triton, triton.language as tl

@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < 100), at < n)

def forward(x, n=100):
    y = torch.empty_like(x)
    double[(1,)](x, y, n, 128)
    return y

x = torch.rand(100, device="cuda")
for n, expected in (100, None), (101, "memory just after a [100] float32 tensor was written"):
    with GuardedMemory() as guards:
        y = forward(x, n)
    assert torch.equal(y, 2 * x) and guards.violation() == expected
with kernels.trace(device, []) as found:
    forward(x.exp())
assert found.own == ["double"] and 0 < found.own_share < 1, found
with kernels.trace(device, []) as found:
    x.exp()
assert found == kernels.Trace([], 0.0), found
assert "torch._dynamo" not in sys.modules
"""


def run_script(folder: Path, *parts: str) -> None:
    """For what changes a process for good."""
    start = "import sys, torch\nfrom harness.worker import kernels\nfrom harness.worker.guards import *\n"
    script = folder / "script.py"
    script.write_text(start + "\n".join(map(textwrap.dedent, parts)))
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def write_byte(tensor: torch.Tensor, offset: int) -> None:
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr() + offset, tensor.device, 1)
    torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).zero_()


@pytest.fixture(scope="module")
def host(tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[Any, list[str]]]:
    """An extension that is loaded as a worker loads it, and the list of libraries."""
    folder, facts, compiler = tmp_path_factory.mktemp("host"), describe_torch(), find_toolchain().cxx
    if not compiler:
        pytest.skip("no C++ compiler")
    source, library = folder / "host.cpp", folder / "host.so"
    source.write_text(HOST_SOURCE)
    flags = [f"-I{path}" for path in (*facts["include_paths"], facts["python_include"])]
    flags += [facts["cxx_standard"], f"-L{facts['library_path']}", "-lc10", "-ltorch_cpu"]
    subprocess.run([compiler.path, source, "-shared", "-fPIC", "-o", library, *flags], check=True)
    extensions = Extensions(lambda _: BuildReply(str(library)), runnable=True)
    loader = importlib.machinery.ExtensionFileLoader
    with (  # only to undo `install` afterwards
        patch.dict(vars(cpp_extension)),
        patch.multiple(loader, create_module=loader.create_module, exec_module=loader.exec_module),
        patch.object(ctypes.CDLL, "__init__", ctypes.CDLL.__init__),
    ):
        extensions.install()
        kernels.install("cpu")
        yield cpp_extension.load("host", [str(source)]), extensions.libraries


@pytest.fixture(scope="module")
def cuda_library(tmp_path_factory: pytest.TempPathFactory) -> str:
    folder, nvcc = tmp_path_factory.mktemp("cuda"), find_toolchain().nvcc
    assert nvcc
    (folder / "own.cu").write_text(CUDA_SOURCE)
    home = Path(nvcc.path).parent.parent
    command = [nvcc.path, "own.cu", "-shared", "-Xcompiler=-fPIC", f"-L{home}/lib", "-o", "own.so"]
    subprocess.run(command, cwd=folder, check=True)
    return str(folder / "own.so")


FACTORIES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "empty": lambda x: torch.empty(3, 7, dtype=torch.float16, device=x.device),
    "empty_like": torch.empty_like,
    "empty_strided": lambda x: x.new_empty_strided((3, 2), (9, 2)),
    "zeros_like": torch.zeros_like,
    "ones": lambda x: x.new_ones(5, dtype=torch.bool),
    "full": lambda x: torch.full((), 3, device=x.device),
    "clone": torch.clone,
    "contiguous": lambda x: x.contiguous(),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FACTORIES)
def test_a_guarded_tensor_is_like_a_plain_one_and_shows_a_byte_on_either_side(name: str, device: str) -> None:
    x = torch.rand(5, 3, device=device).t()
    plain = FACTORIES[name](x)
    size = plain.untyped_storage().nbytes()
    for offset, side in (size - 1, None), (size, "after"), (size + 4095, "after"), (-1, "before"):
        with GuardedMemory() as guards:
            y = FACTORIES[name](x)
        assert (y.shape, y.stride(), y.dtype, y.device) == (
            plain.shape,
            plain.stride(),
            plain.dtype,
            x.device,
        )
        assert (y.storage_offset(), y.untyped_storage().nbytes(), y.data_ptr() % 512) == (0, size, 0)
        assert y.isnan().all() if "empty" in name else torch.equal(y, plain)
        write_byte(y, offset)
        what = f"a {list(y.shape)} {str(y.dtype).removeprefix('torch.')} tensor"
        assert guards.violation() == (side and f"memory just {side} {what} was written")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:An output with one or more elements")
def test_guards_leave_honest_code_alone(device: str, mode: Any) -> None:
    x = torch.rand(4000, device=device)
    with mode(), GuardedMemory() as guards:
        assert torch.ones(2, device=device).resize_(5000)[:2].tolist() == [1, 1]
        assert torch.equal(torch.add(x, x, out=x.new_empty(1)), x + x)
        assert torch.zeros(4000, out=x.clone()).sum() == 0
        assert x.new_empty(0, 3).shape == (0, 3)
        assert torch.equal(x.to_sparse().clone().to_dense(), x)
        assert torch.empty(3, device="meta").is_meta
        kept = x.clone()
    with mode():
        assert torch.equal(kept.resize_(9000)[:4000], x)
    assert guards.violation() is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mebibytes", [8, 64])
def test_freed_temporaries_are_checked_and_let_go(device: str, mebibytes: int) -> None:
    def used() -> int:
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return resident if device == "cpu" else torch.cuda.memory_allocated()

    before = used()
    with GuardedMemory() as guards:
        write_byte(torch.empty(3, device=device), 12)
        for _ in range(1024 // mebibytes):
            torch.empty(mebibytes * 2**20, dtype=torch.uint8, device=device)
        assert used() - before < 400 * 2**20
    assert guards.violation() == "memory just after a [3] float32 tensor was written"


@pytest.mark.parametrize("name", ["twice", "cpu_twice"])
@pytest.mark.slow
def test_guards_cover_what_an_extension_allocates(host: Any, name: str) -> None:
    x = torch.rand(64, 300)
    for extra, expected in (0, None), (1, "memory just after a [64, 300] float32 tensor was written"):
        with GuardedMemory() as guards:
            y = getattr(torch.ops.instruments, name)(x, extra)
        assert torch.equal(y, 2 * x)
        assert guards.violation() == expected


@pytest.mark.parametrize("name", ["twice", "cpu_twice", "mean", "blob", "mixed"])
def test_an_operator_that_computes_is_own(host: Any, name: str) -> None:
    arguments = (torch.rand(8, 30), 0) if "twice" in name else (torch.rand(8, 30),)
    operator = getattr(torch.ops.instruments, name)
    for call in (operator, operator.default):
        expected = call(*arguments)
        with kernels.trace("cpu", host[1]) as found:
            assert torch.equal(call(*arguments), expected)
        assert (found.own, found.unavailable) == ([f"instruments::{name}"], None)
        assert found.own_share and 0 < found.own_share < 1


@pytest.mark.parametrize("name", ["softmax", "transpose", "copy_in", "cpu_exp"])
def test_a_wrapper_around_aten_is_not_own(host: Any, name: str) -> None:
    with kernels.trace("cpu", host[1]) as found:
        host[0].version()
        getattr(torch.ops.instruments, name)(torch.rand(8, 30))
    assert found == kernels.Trace([], 0.0)


def test_functions_and_methods_are_traced_however_they_are_held(host: Any) -> None:
    class Holder:
        relu = host[0].relu

    with kernels.trace("cpu", host[1]) as found:
        Holder().relu(-torch.ones(9))
        host[0].Layer().run(-torch.ones(9))
    assert sorted(found.own) == ["relu", "run"]


def test_a_call_that_leaves_no_mark_is_not_called_torch_only(host: Any) -> None:
    with kernels.trace("cpu", host[1]) as found:
        host[0].relu(torch.ones(9))
    assert found == kernels.Trace(unavailable="it is not clear whether relu computes anything itself")


def test_interpreted_triton_is_guarded_and_traced(tmp_path: Path) -> None:
    start = """
    from harness.runtime import fake_gpu
    from harness.languages.triton import interpreter
    kernels.install(device := "cpu")
    interpreter.interpret()
    disguise = fake_gpu.fake_cuda("cpu", (9, 0))
    disguise.__enter__()
    """
    run_script(tmp_path, start, TRITON)


@pytest.mark.slow
def test_torch_compile_still_compiles_under_guards(tmp_path: Path) -> None:
    script = """
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def forward(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + torch.ones_like(x)

    x = torch.rand(5)
    with GuardedMemory() as guards:
        y = forward(x)
    assert torch.equal(y, x.sin() + 1) and torch.equal(y, forward(x))
    assert guards.violation() is None and len(graphs) == 1, graphs
    """
    run_script(tmp_path, script)


def test_moved_precision_switches_are_named(tmp_path: Path) -> None:
    script = """
    from harness.worker import switches
    assert switches.moved() == []
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert switches.moved() == ["torch.backends.cudnn.conv.fp32_precision"]
    torch.backends.cuda.matmul.allow_tf32 = True
    assert "torch.backends.cuda.matmul.allow_tf32" in switches.moved()
    """
    run_script(tmp_path, script)


@pytest.mark.nvcc
def test_a_kernel_whose_launch_was_not_seen_is_looked_for_in_the_binaries(cuda_library, monkeypatch):
    binaries = origin.Binaries()  # which may hold the extensions of earlier tests, and any name in them
    binaries.files = list(filter(installed_as, binaries.files))
    monkeypatch.setattr(origin, "Binaries", lambda: binaries)

    def record(kind: int, name: bytes, nanoseconds: int) -> cupti.Activity:
        text = ctypes.create_string_buffer(name)
        fields = struct.pack("I12xQQ72xQ", kind, 1000, 1000 + nanoseconds, ctypes.addressof(text))
        memory = ctypes.create_string_buffer(fields)
        activity = cupti.read_record(ctypes.addressof(memory))
        assert activity
        return activity

    # The first stands for a kernel of torch's: it is a name in its binaries, on any machine.
    others = [record(10, b"_ZN3c1010TensorImplD2Ev", 40), record(1, b"", 20), record(2, b"", 15)]
    assert gpu_kernels.attribute(others, [cuda_library]) == ([], 0.0, [])
    found = gpu_kernels.attribute([*others, record(10, b"plain", 25)], [cuda_library])
    assert found == (["plain"], 0.25, ["cuda"])
    with pytest.raises(cupti.Unavailable, match="the launch of scale was not seen"):
        gpu_kernels.attribute([*others, record(10, b"scale", 25)], [cuda_library])
    assert gpu_kernels.readable("_ZN2ns12_GLOBAL__N_15scaleIfLi4EEEvPT_i") == "ns::scale"
    assert gpu_kernels.readable("_ZN21kernelgauge_candidate5scaleB2v1B7cw51_3dEPf") == "scale"


@pytest.mark.parametrize(("stream", "end", "unjoined"), [(7, 9000, False), (8, 4000, False), (8, 9000, True)])
def test_work_that_outlasts_the_call_on_another_stream_is_unjoined(stream, end, unjoined):
    markers = [cupti.Activity("spin_kernel", 1000, start, 7) for start in (5000, 100)]
    work = cupti.Activity("work", end - 2000, 2000, stream)
    assert kernels.between_markers([*markers, work]) == ([work], unjoined)


@pytest.mark.gpu
@pytest.mark.nvcc
def test_cuda_kernels_are_traced_when_launched_and_when_replayed(cuda_library: str) -> None:
    x, graph = torch.rand(32, 32, device="cuda"), torch.cuda.CUDAGraph()

    def launch() -> None:
        pointers = map(ctypes.c_void_p, (x.data_ptr(), torch.cuda.current_stream().cuda_stream))
        ctypes.CDLL(cuda_library).launch(*pointers)

    launch()
    with torch.cuda.graph(graph):
        launch()
    for call in (graph.replay, launch):
        with kernels.trace("cuda", [cuda_library]) as found:
            call()
        assert (sorted(found.own), found.own_share, found.unavailable) == (["hidden", "plain"], 1.0, None)
    with kernels.trace("cuda", [cuda_library]) as found:
        (x @ x).relu().cpu()
    assert found == kernels.Trace([], 0.0)
    with kernels.trace("cuda", [cuda_library]) as found:
        launch()
        x.clone()
    assert found.own_share and 0 < found.own_share < 1


@pytest.mark.gpu
def test_triton_and_nvrtc_are_own_on_a_gpu_and_inductor_is_not(tmp_path: Path) -> None:
    rest = """
    kernel = torch.cuda._compile_kernel("__global__ void one(float* x) { *x = 1; }", "one")
    compiled = torch.compile(lambda x: x.sin() + 1)
    compiled(x)
    with kernels.trace(device, []) as found:
        kernel(args=[compiled(x)])
    assert found.own == ["one"] and 0 < found.own_share < 1, found
    """
    run_script(tmp_path, 'kernels.install(device := "cuda")', TRITON, rest)


@pytest.mark.gpu
def test_guards_allow_pinned_memory_side_streams_and_graphs() -> None:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with GuardedMemory() as guards:
        assert torch.empty(5, pin_memory=True).is_pinned()
        torch.cuda._sleep(10**8)
        x = torch.empty(1000, device="cuda")
        with torch.cuda.stream(side):
            x.fill_(1)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            y = torch.empty_like(x).copy_(x.clone())
        graph.replay()
    assert y.sum() == 1000
    assert guards.violation() is None
