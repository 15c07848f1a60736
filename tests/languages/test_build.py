"""Builds with the real compilers. The sources avoid torch's headers, which take a minute to compile."""

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch
from torch.utils import cpp_extension

from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.languages.cuda.builder import Builder
from harness.languages.cuda.extensions import BuildFailure, Extensions
from harness.languages.cuda.recipe import stock_recipe
from harness.languages.cuda.request import make_request, read_request
from harness.languages.cuda.torch_private import describe_torch
from harness.protocol.builds import BuildReply, BuildRequest
from harness.system.cache import BuildCache
from harness.system.toolchain import NO_CXX, NO_NVCC, Compiler, find_toolchain

TOOLCHAIN = find_toolchain()
TORCH = describe_torch()
pytestmark = pytest.mark.skipif(not TOOLCHAIN.cxx, reason=NO_CXX)
needs_nvcc = pytest.mark.skipif(not TOOLCHAIN.nvcc, reason=NO_NVCC)
needs_cuda_torch = pytest.mark.skipif(not TORCH["cuda"], reason="needs a CUDA build of torch")

MODULE = """
#include <Python.h>
static PyObject* call(PyObject*, PyObject*) { return PyLong_FromLong(answer()); }
static PyMethodDef methods[] = {{"answer", call, METH_VARARGS, ""}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ext", "", 0, methods};
PyMODINIT_FUNC PyInit_ext() { return PyModuleDef_Init(&definition); }
"""
KERNEL = "__global__ void fill(float* x) { x[threadIdx.x] = 1; }\nint answer() { return 7; }"


@pytest.fixture
def cache(tmp_path):
    return BuildCache(tmp_path / "the cache", 1)


@pytest.fixture
def make_builder(compilers, cache):
    def make(toolchain=TOOLCHAIN, facts=TORCH, **settings):
        return Builder(toolchain, facts, compilers, cache, Settings(**settings))

    return make


@pytest.fixture
def install(make_builder, tmp_path, monkeypatch):
    """Takes over torch's builds as a new worker does; gives the Extensions and the list of Builds."""
    before = dict(vars(cpp_extension))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))

    def start(runnable=True, source="", **options):
        builder, builds = make_builder(**options), []

        def ask(message):
            builds.append(
                builder.build(msgspec.json.decode(msgspec.json.encode(message), type=BuildRequest), source)
            )
            return builds[-1].reply

        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
        extensions = Extensions(ask, runnable)
        extensions.install()
        return extensions, builds

    yield start
    vars(cpp_extension).update(before)


def inline(code, cuda=None, **options):
    return cpp_extension.load_inline("ext", code + MODULE, cuda, no_implicit_headers=True, **options)


def request(files=None, **fields):
    sources = [{"name": name, "text": text} for name, text in (files or {"main.cpp": "int x;"}).items()]
    return make_request(**{"name": "ext", "sources": sources} | fields)


def wrapped_cxx(tmp_path, script):
    """A toolchain whose c++ runs `script` first."""
    path = tmp_path / "c++"
    path.write_text(f'#!/bin/sh\n{script}\nexec {TOOLCHAIN.cxx.path} "$@"\n')
    path.chmod(0o755)
    return replace(TOOLCHAIN, cxx=Compiler(str(path), "wrapped"))


def test_a_second_worker_compiles_nothing(install):
    for expected in ("stock", "cached"):
        extensions, builds = install()
        options = {"extra_cflags": ["-DA=40 -DB=2"], "extra_ldflags": [""], "use_pch": True}
        assert inline("int answer() { return A + B; }", **options).answer() == 42
        assert [(build.path, build.kind) for build in builds] == [(expected, "cpp")]
        assert extensions.libraries == [builds[0].reply.library]


def test_one_name_twice_in_a_file_gives_two_modules(install):
    install()
    modules = [inline(f"int answer() {{ return {n}; }}") for n in (1, 2, 1)]
    assert [module.answer() for module in modules] == [1, 2, 1]
    assert modules[0].__name__ != modules[1].__name__  # pybind11 caches modules by name


def test_a_build_directory_is_read_but_not_written(install, tmp_path):
    install()
    (folder := tmp_path / "mine").mkdir()
    (folder / "n.h").write_text("int answer() { return 5; }")
    assert inline('#include "n.h"', build_directory=str(folder)).answer() == 5
    assert os.listdir(folder) == ["n.h"]
    assert inline("int answer() { return 1; }", build_directory=str(tmp_path / "missing")).answer() == 1


def test_load_rebuilds_when_a_nested_header_changes(install, tmp_path):
    _, builds = install()
    (tmp_path / "sub").mkdir()
    (tmp_path / "ext.cpp").write_text('#include "sub/outer.h"' + MODULE)
    (tmp_path / "sub/outer.h").write_text('#define INNER "inner.h"\n#include INNER')
    for n in (1, 2, 1):
        (tmp_path / "sub/inner.h").write_text(f"int answer() {{ return {n}; }}")
        assert cpp_extension.load("ext", [str(tmp_path / "ext.cpp")]).answer() == n
    assert [build.path for build in builds] == ["stock", "stock", "cached"]


def test_headers_in_a_temporary_folder_are_cached(install):
    for expected in ("stock", "cached"):
        _, builds = install()
        folder = tempfile.mkdtemp()
        Path(folder, "n.h").write_text("int answer() { return 3; }")
        assert inline("#include <n.h>", extra_include_paths=[folder]).answer() == 3
        assert builds[0].path == expected


def test_flags_toolchain_and_torch_are_in_the_key(make_builder):
    newer = replace(TOOLCHAIN, cxx=replace(TOOLCHAIN.cxx, version="99"))
    builds = [
        make_builder().build(request(), ""),
        make_builder().build(request(cflags=["-O1"]), ""),
        make_builder(toolchain=newer).build(request(), ""),
        make_builder(facts=TORCH | {"version": "99"}).build(request(), ""),
        make_builder(facts=TORCH | {"python": "99"}).build(request(), ""),
    ]
    assert [build.path for build in builds] == ["stock"] * 5


def test_an_error_is_cached_and_follows_its_line(install, tmp_path):
    code = "int answer() {\n  return missing;\n}"
    for padding, expected in ((0, "stock"), (5, "cached")):
        extensions, builds = install(source="\n" * padding + f'code = """{code}"""')
        with pytest.raises(BuildFailure, match=r"main\.cpp:2.*missing") as caught:
            inline(code)
        assert caught.value.finding.status is Status.COMPILE_ERROR
        assert caught.value.finding.details["line"] == padding + 2
        assert str(tmp_path) not in str(caught.value)
        assert (builds[0].path, builds[0].fault, extensions.failures) == (expected, None, [caught.value])


def test_an_error_in_a_template_points_at_its_use(make_builder):
    code = "#include <memory>\nstruct S {};\nauto p = std::make_unique<S>(1, 2);"
    assert make_builder().build(request({"main.cpp": code}), code).reply.error.line == 3


@pytest.mark.parametrize("runnable", [True, False])
@pytest.mark.parametrize("is_python_module", [True, False])
def test_an_undefined_symbol_is_a_build_failure(install, runnable, is_python_module):
    install(runnable)
    with pytest.raises(BuildFailure, match=r"undefined symbol answer\(\)"):
        inline("int answer();", is_python_module=is_python_module)


def test_a_stub_returns_its_first_tensor(install):
    extensions, _ = install(runnable=False)
    module, tensor = inline("int answer() { return 1; }"), torch.ones(2)
    assert not extensions.guessed
    assert module.answer(3, tensor, torch.zeros(1)) is tensor
    assert extensions.guessed
    assert not hasattr(module, "misspelt")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"name": "../up"}, "'../up' cannot name an extension"),
        ({"name": "ext\n"}, "cannot name an extension"),
        ({"sources": []}, "from 1 to 256 source files"),
        ({"files": {"a.cpp": "", "../main.cpp": ""}}, "'../main.cpp' cannot name a source file"),
        ({"files": {"\udcff.cpp": ""}}, "cannot name a source file"),
        ({"files": {"main.cpp": "\ud800"}}, "save it as UTF-8"),
        ({"cflags": "-O3"}, "extra_cflags must be a list of strings"),
        ({"include_paths": [None]}, "extra_include_paths must be a list of strings"),
        ({"cflags": ["'open"]}, "quote flags as for a shell"),
        ({"ldflags": ["\0"]}, "extra_ldflags holds a NUL"),
    ],
)
def test_a_bad_request_is_a_compile_error(bad, message):
    with pytest.raises(Finding, match=message) as caught:
        read_request(request(**bad))
    assert caught.value.status is Status.COMPILE_ERROR


def test_the_builder_answers_a_bad_request(make_builder):
    build = make_builder().build(request(cflags=["'open"]), "")
    assert (build.reply.error.reason, build.fault) == ("bad_build_request", None)


def test_sources_and_folders_need_not_be_utf8(install, tmp_path):
    install()
    (folder := tmp_path / "caf\udce9").mkdir()
    (folder / "ext.cpp").write_bytes(b'int answer() { return (unsigned char)*"\xe9"; }' + MODULE.encode())
    assert cpp_extension.load("ext", [str(folder / "ext.cpp")]).answer() == 0xE9


@pytest.mark.parametrize(("missing", "message"), [("nvcc", NO_NVCC), ("cxx", NO_CXX)])
def test_a_missing_compiler_skips(make_builder, missing, message):
    builder = make_builder(replace(TOOLCHAIN, **{missing: None}))
    build = builder.build(request(with_cuda=missing == "nvcc"), "")
    assert (build.fault.status, build.reply.error.message) == (Status.SKIPPED, message)


@pytest.mark.parametrize(
    ("script", "timeout", "reason"),
    [
        ("sleep 600", 0.2, "build_timeout"),
        ("echo 'ld: cannot find -lcuda'; exit 1", 600, "missing_library"),
        ("kill -9 $$", 600, "compiler_killed"),
        ("echo 'c++: fatal error: Killed signal terminated program cc1plus'; exit 1", 600, "compiler_killed"),
        ("echo 'main.cpp:1:1: fatal error: closing a.s: No space left on device'; exit 1", 600, "disk_full"),
    ],
)
def test_the_machines_failures_are_not_cached(make_builder, cache, tmp_path, script, timeout, reason):
    build = make_builder(wrapped_cxx(tmp_path, script), build_timeout=timeout).build(request(), "")
    assert build.fault.reason == reason
    assert cache.usage() == (0, 0)


@pytest.mark.parametrize(
    "code",
    [
        "#error No space left on device",
        "int x = missing;  // host_config.h: unsupported GNU version",
        "\n" * 10_000 + "int x = missing;  // No space left on device",
        '[[deprecated("Cannot allocate memory")]] int f(); int x = f(), y = missing;',
        "int x = missing;  /* \fKilled\f */",
    ],
    ids=["directive", "comment", "comment_far_down", "warning", "form_feed"],
)
def test_a_source_that_quotes_a_machine_fault_is_still_at_fault(make_builder, code):
    build = make_builder().build(request({"main.cpp": code}), "")
    assert (build.reply.error.status, build.fault) == ("compile_error", None)


def test_a_missing_header_is_not_cached(make_builder, cache):
    build = make_builder().build(request({"main.cpp": "#include <absent.h>"}), "")
    assert "absent.h" in build.reply.error.message
    assert cache.usage() == (0, 0)


def test_an_unusable_cache_is_the_machines_fault(make_builder, cache):
    cache.root.write_text("a file")
    assert make_builder().build(request(), "").fault.status is Status.HARNESS_ERROR


def test_the_first_error_kills_the_sibling(make_builder, tmp_path):
    script = f'case "$*" in *slow.cpp*) sleep 60; touch {tmp_path}/survived;; esac'
    builder = make_builder(wrapped_cxx(tmp_path, script), jobs=2)
    build = builder.build(request({"slow.cpp": "", "bad.cpp": "nonsense;"}), "")
    assert "nonsense" in build.reply.error.message
    assert not (tmp_path / "survived").exists()


def test_jobs_bounds_the_compilers_of_all_builds(make_builder, tmp_path):
    script = f"mkdir {tmp_path}/busy || exit 1; sleep 0.1; rmdir {tmp_path}/busy"
    builder = make_builder(wrapped_cxx(tmp_path, script), jobs=1)
    with ThreadPoolExecutor(2) as pool:
        builds = pool.map(lambda n: builder.build(request({"a.cpp": "", "b.cpp": f"int {n};"}), ""), "xy")
    assert [bool(build.reply.library) for build in builds] == [True, True]


def test_one_key_is_built_once(make_builder):
    with ThreadPoolExecutor(4) as pool:
        builds = pool.map(lambda _: make_builder().build(request(), ""), range(4))
    assert sorted(build.path for build in builds) == ["cached", "cached", "cached", "stock"]


def test_a_killed_holder_blocks_nobody(cache):
    code = (
        "import pathlib, sys; from harness.system.cache import BuildCache\n"
        "cache = BuildCache(pathlib.Path(sys.argv[1]), 1)\n"
        "with cache.try_lock('k'), cache.workspace('k'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", code, cache.root], **pipes) as holder:
        holder.stdout.readline()
        cache.trim()
        with cache.try_lock("k") as held:
            assert not held
        assert len(list(cache.folder.glob("work/*"))) == 1
        holder.kill()
        holder.wait()
    with cache.try_lock("k") as held:
        assert held
    cache.trim()
    assert not list(cache.folder.glob("work/*"))


def test_a_damaged_entry_is_rebuilt(make_builder):
    library = Path(make_builder().build(request(), "").reply.library)
    library.write_bytes(b"")
    assert make_builder().build(request(), "").path == "stock"
    assert library.stat().st_size


def test_trim_evicts_the_oldest_and_spares_the_recent(tmp_path):
    cache = BuildCache(tmp_path, 2500e-9)
    for key in ("oldest", "old", "new"):
        (cache.kernel_folder(key) / "kernel").write_bytes(bytes(1000))
    os.utime(cache.kernel_folder("oldest"), (1, 1))
    os.utime(cache.kernel_folder("old"), (2, 2))
    cache.trim()
    assert sorted(os.listdir(cache.folder / "kernels")) == ["new", "old"]
    BuildCache(tmp_path, 0).trim()
    assert cache.usage() == (1, 1000)
    cache.clear()
    assert cache.usage() == (0, 0)


@pytest.mark.nvcc
@needs_nvcc
@needs_cuda_torch
def test_the_flags_are_torchs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", TOOLCHAIN.cuda_home)
    flags = {"cflags": ["-O2 -g", ""], "cuda_cflags": ["-DS='a b'"], "include_paths": ["/some where"]}
    files = {"main.cpp": "", "cuda.cu": ""}
    cpp_extension._write_ninja_file_to_build_library(
        **{f"extra_{key}": value for key, value in flags.items()},
        path=str(tmp_path / "build.ninja"),
        name="ext",
        sources=list(files),
        extra_sycl_cflags=[],
        extra_ldflags=cpp_extension._prepare_ldflags([], True, False, False, False),
        with_cuda=True,
        with_sycl=False,
        is_standalone=False,
    )
    lines = (line.partition(" = ") for line in (tmp_path / "build.ninja").read_text().splitlines())
    theirs = {key: shlex.split(value) for key, _, value in lines}
    flags["nvcc_flags"] = cpp_extension.COMMON_NVCC_FLAGS
    wanted = request(files, with_cuda=True, arch_flags=cpp_extension._get_cuda_arch_flags(), **flags)
    no_wheels = TORCH | {"cuda_include_paths": [], "cuda_library_paths": []}
    (cxx, nvcc), (link,) = stock_recipe(read_request(wanted), TOOLCHAIN, no_wheels).stages
    assert list(cxx[1:-4]) == theirs["cflags"]
    assert list(nvcc[1:-4]) == theirs["cuda_cflags"]
    assert list(link[3:-2]) == theirs["ldflags"]


@pytest.mark.nvcc
@needs_nvcc
@needs_cuda_torch
def test_cuda_builds_and_links_cublas(install):
    _, builds = install()
    code = "#include <cublas_v2.h>\nint answer();\nauto used = &cublasCreate_v2;"
    assert inline(code, KERNEL, extra_ldflags=["-lcublas"]).answer() == 7
    assert builds[0].kind == "cuda"
    assert "code=sm_90" in builds[0].log


@pytest.mark.nvcc
@needs_nvcc
def test_a_cpu_only_torch_compiles_cuda_without_linking(install):
    extensions, builds = install(facts=TORCH | {"cuda": None})
    tensor = torch.ones(1)
    assert inline("int answer();", KERNEL).anything(tensor) is tensor
    assert (builds[0].reply, extensions.guessed) == (BuildReply(), True)


@pytest.mark.nvcc
@needs_nvcc
def test_an_nvcc_error_points_at_its_line(install):
    kernel = "__global__ void fill(float* x) {\n  x[0] = missing;\n}"
    install(source=f'import torch\nkernel = """\n{kernel}"""')
    with pytest.raises(BuildFailure, match=r'cuda\.cu\(2\): error: identifier "missing"') as caught:
        inline("int answer();", kernel)
    assert caught.value.finding.details["line"] == 4


@pytest.mark.slow
@pytest.mark.nvcc
@needs_cuda_torch
def test_torchs_nvcc_flags_count_as_they_are_at_the_call(install, monkeypatch):
    _, builds = install()
    kernel = "#include <cuda_fp16.h>\n__global__ void twice(__half* x) { *x = *x + *x; }\n" + KERNEL
    with pytest.raises(BuildFailure, match="operator"):
        inline("int answer();", kernel)
    flags = [flag for flag in cpp_extension.COMMON_NVCC_FLAGS if "NO_HALF_OPERATORS" not in flag]
    monkeypatch.setattr(cpp_extension, "COMMON_NVCC_FLAGS", flags)
    assert inline("int answer();", kernel).answer() == 7
    assert builds[-1].device == "cuda"


def test_torchs_other_globals_and_variables_count_as_they_are_at_the_call(install, monkeypatch, tmp_path):
    _, builds = install()
    for name, text in {"my dnn/include/a.h": "#define A 40", "more/b.h": "#define B 2"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpp_extension, "CUDNN_HOME", str(tmp_path / "my dnn"))
    monkeypatch.setattr(cpp_extension, "SHARED_FLAG", "-shared -Wl,-O1")
    monkeypatch.setenv("CPATH", str(tmp_path / "more"))
    assert inline("#include <a.h>\n#include <b.h>\nint answer() { return A + B; }").answer() == 42
    assert "-Wl,-O1" in builds[0].log
    assert f"-L{tmp_path}/my dnn/lib64" in builds[0].log


@pytest.mark.slow
@pytest.mark.nvcc
def test_native_is_built_anew_for_another_gpu(compilers, cache):
    """As after a run with --device cpu, which builds for a default architecture."""
    wanted = request({"a.cu": KERNEL}, with_cuda=True, cuda_cflags=["-arch=native"])
    for major in (8, 9):
        build = Builder(TOOLCHAIN, TORCH, compilers, cache, Settings(), capability=(major, 0)).build(
            wanted, ""
        )
        assert (build.path, build.reply.error, f"-arch=sm_{major}0" in build.log) == ("stock", None, True)


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("flags", "capability", "builds"),
    [
        (["-arch=sm_90a"], (9, 0), True),
        (["--gpu-architecture sm_90a", "-O3"], (9, 0), True),
        (["-arch=sm_90"], (9, 0), False),
        (["-arch=sm_90a", "-gencode=arch=compute_90,code=compute_90"], (9, 0), False),
        (["-arch=sm_90a"], (10, 0), False),
    ],
)
def test_ptx_for_later_gpus_is_left_out_only_if_this_one_needs_none(
    compilers, cache, flags, capability, builds
):
    kernel = '__global__ void wait() { asm volatile("wgmma.commit_group.sync.aligned;"); }'
    builder = Builder(TOOLCHAIN, TORCH, compilers, cache, Settings(), capability=capability)
    build = builder.build(request({"a.cu": kernel}, with_cuda=True, cuda_cflags=flags), "")
    assert (build.reply.error is None) == builds, build.log
    if not builds:
        assert "wgmma" in build.reply.error.message
