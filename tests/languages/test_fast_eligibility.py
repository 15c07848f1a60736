"""Which sources take the fast path and whose errors are whose, against the installed torch's headers.

No test here waits for a stock compile: `refusing` fails any that it is given.
"""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.errors import MachineError
from harness.core.settings import Settings
from harness.languages.cuda.builder import Builder
from harness.languages.cuda.entries import Entries
from harness.languages.cuda.extensions import Extensions
from harness.languages.cuda.fast.declarations import find_declarations
from harness.languages.cuda.fast.flags import check_link_flags, macros_from_flags
from harness.languages.cuda.fast.path import plan_fast_build
from harness.languages.cuda.fast.shared import SharedBuilder
from harness.languages.cuda.fast.source import NeedsStock, read_unit
from harness.languages.cuda.inputs import Software
from harness.languages.cuda.recipe import compile_command
from harness.languages.cuda.request import Source, make_request, read_request
from harness.languages.cuda.runner import Runner
from harness.languages.cuda.torch_private import describe_torch
from harness.system.cache import BuildCache
from harness.system.readable import Readable
from harness.system.toolchain import NO_CXX, Compiler, find_toolchain

TOOLCHAIN = find_toolchain()
TORCH = describe_torch()
pytestmark = pytest.mark.skipif(not TOOLCHAIN.cxx, reason=NO_CXX)

HEAD = "#include <torch/extension.h>\n"
MODULE = '\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("f", &f); }'


class RefusingServer:
    """Runs every command but a stock compile of a candidate, which fails at once."""

    def __init__(self, server):
        self._server = server

    def execute(self, command, folder, **options):
        if "-DTORCH_EXTENSION_NAME=ext" in command and "-fno-gnu-unique" not in command:
            script = """echo 'a.o: main.cpp' > "$0.d"; echo 'main.cpp:1:1: error: stock decided'; exit 1"""
            command = ["sh", "-c", script, command[-1]]
        return self._server.execute(command, folder, **options)


@pytest.fixture(scope="module")
def cache(session_cache):
    return BuildCache(session_cache, 10)


@pytest.fixture(scope="module")
def shared_builder(compilers, cache):
    runner = Runner(compilers, len(os.sched_getaffinity(0)))
    return SharedBuilder(TOOLCHAIN, TORCH, Entries(cache, runner), Readable(everything=True))


@pytest.fixture(scope="module")
def refusing(compilers, cache):
    return Builder(TOOLCHAIN, TORCH, RefusingServer(compilers), cache, Settings())


def request(code, name="main.cpp", folder=None, **fields):
    sources = [{"name": name, "text": code, "folder": folder}]
    cuda = {"with_cuda": True, "nvcc_flags": TORCH["nvcc_flags"]} if name.endswith(".cu") else {}
    return make_request("ext", sources, **cuda | fields)


def plan(shared_builder, code, **fields):
    wanted, software = read_request(request(code, **fields)), Software.of(TOOLCHAIN, TORCH)
    return plan_fast_build(wanted, TOOLCHAIN, TORCH, shared_builder, software, Readable(everything=True))


def test_the_scan_records_declarators_only():
    found = find_declarations(
        """namespace a { inline namespace v1 {
        template <class T, int N = (1 > 2)> T f(T parameter) { int local; } }
        struct S : Base<int> { int member; } instance; enum E { one = 1, two }; enum class F { hidden };
        typedef void (*Callback)(int argument); using Alias = S; using b::borrowed; int x = other, y[2];
        inline int S::method() const { return 1; } bool operator<(S, S); template <> struct Trait<S> {};
        using namespace b; namespace c = b::d; } extern "" { void g(void) __attribute__((pure)); }"""
    )
    inside = {"f", "S", "instance", "E", "one", "two", "F", "Callback", "Alias", "borrowed", "x", "y"}
    assert {record[:2] for record in found.names} == {("a", name) for name in inside} | {("", "g")}
    assert [record[:3] for record in found.redirections] == [("a", "", "b"), ("a", "c", "b::d")]


def test_comments_strings_and_members_are_not_names():
    unit = read_unit(
        Source("a.cpp", '// at::a\n/* at::b */ f("at::c", \'"\', x.d, at :: e);'), [], Readable()
    )
    assert unit.names == {("f",), ("x",), ("at", "e")}


@pytest.mark.slow
def test_the_include_graph_gives_what_the_compiler_reads(shared_builder, tmp_path):
    (tmp_path / "a.cpp").write_text("#include <torch/types.h>")
    command = compile_command(Source("a.cpp", ""), read_request(request("")), TOOLCHAIN, TORCH)[:-4]
    listed = subprocess.check_output([*command, "-M", "a.cpp"], cwd=tmp_path, text=True).split()
    known_names = shared_builder.get().known_names(for_nvcc=False)
    read = set(filter(known_names.is_torch, map(os.path.realpath, listed)))
    assert len(read) > 1000
    assert set(filter(known_names.is_torch, known_names.real.files_of(["torch/types.h"]))) == read


@pytest.mark.parametrize(
    ("code", "part"),
    [
        ("void f() { std::cout << 1; }", "iostream"),
        ("using namespace std; void f() { cerr << 1; }", "iostream"),
        ("std::unordered_map<int, int> m;", "unordered_map"),
        ("int n = std::max({1, 2, 3});", "algorithm"),
        ("std::ostringstream s;", "sstream"),
        ("auto x = sqrt(2.f);", "math.h"),  # without it, sqrt of a float is a double
    ],
)
@pytest.mark.slow
def test_a_name_brings_the_header_that_the_stock_build_has(shared_builder, refusing, code, part):
    admission = plan(shared_builder, HEAD + code).admissions["main.cpp"]
    ours = admission.known_names.ours
    assert ours.by_name[part] in ours.files_of(["torch/extension.h", *admission.parts])
    assert bool(refusing.build(request(HEAD + code), "").reply.library)


@pytest.mark.parametrize(
    ("code", "fields", "reason"),
    [
        (HEAD + "torch::nn::Linear layer;", {}, "names torch::nn::Linear"),
        (HEAD + "namespace t = torch; t::autograd::Variable v;", {}, "names torch::autograd"),
        (HEAD + "using namespace at; TensorIterator* it;", {}, "names TensorIterator"),
        (HEAD + "TORCH_LIBRARY(ops, m) {}", {}, "names TORCH_LIBRARY"),
        (HEAD + "struct python_error {};", {}, "names python_error"),  # the stock build refuses it
        (HEAD + "namespace jit { int z; } using namespace torch; int y = jit::z;", {}, "torch::jit may hide"),
        (
            HEAD + "namespace detail { int z; } using namespace torch; int y = detail::z;",
            {},
            "detail may hide",
        ),
        (HEAD + "kg::Handle h;", {}, "only the stand-in"),
        (HEAD + "#include <kg/abi.h>", {}, "only the stand-in"),
        (HEAD + "#include <ATen/TensorIterator.h>", {}, "includes <ATen/TensorIterator.h>"),
        (HEAD + "#define H <vector>\n#include H", {}, "only the preprocessor"),
        (HEAD + "namespace at { int x; }", {}, "adds to namespace at"),
        ("#define N 8\n" + HEAD, {}, "macro N, defined before"),
        (HEAD, {"cflags": ["-DN=8"]}, "macro N, set by a flag"),
        (HEAD, {"cflags": ["-D", "AT_PER_OPERATOR_HEADERS"]}, "AT_PER_OPERATOR_HEADERS"),
        (HEAD, {"cflags": ["-D_GLIBCXX_USE_CXX11_ABI=0"]}, "_GLIBCXX_USE_CXX11_ABI"),
        (HEAD, {"is_python_module": False}, "is_python_module"),
        ("int x;", {}, "none of torch's headers"),
    ],
)
@pytest.mark.slow
def test_what_may_change_meaning_goes_to_stock(shared_builder, code, fields, reason):
    with pytest.raises(NeedsStock, match=reason):
        plan(shared_builder, code, **fields)


@pytest.mark.slow
def test_macros_that_no_header_sees_are_admitted(shared_builder):
    code = "#define MY_TILE 8\n" + HEAD + "#define N 8\n#define CHECK(x) x\nint n = CHECK(N);\n" + HEAD
    assert plan(shared_builder, code, cflags=["-O3 -DMY_BLOCK=4"]).recipe.path == "fast"


@pytest.mark.parametrize(
    "flags", ["-std=c++14", "-include a.h", "-rdc=true", "-Werror", "-Xcompiler -O2,-fpack-struct", "@more"]
)
def test_an_unknown_flag_goes_to_stock(flags):
    with pytest.raises(NeedsStock):
        macros_from_flags(flags.split(), "-std=c++17")


def test_known_flags_give_their_macros():
    flags = "-O3 -lineinfo -gencode arch=compute_90,code=sm_90 -std=c++17 -DA=1 -U B -Xcompiler=-DC,-Wall"
    assert macros_from_flags(flags.split(), "-std=c++17") == ["A", "B", "C"]
    with pytest.raises(NeedsStock, match=r"mine\.o"):
        check_link_flags(["-lcublas", "mine.o"])


@pytest.mark.parametrize(
    "body",
    [
        "return missing;",
        "return torch::no_such_function(x);",
        "return at::cuda::getCurrentCUDAStream();",  # its header is not included
        "return x.no_such_method();",
        "int n; int n; return x;",
        "return x",
    ],
)
@pytest.mark.slow
def test_the_sources_own_error_needs_no_stock_build(refusing, body):
    build = refusing.build(request(HEAD + f"at::Tensor f(at::Tensor x) {{ {body} }}"), "")
    assert (build.path, build.reply.error.status) == ("fast", "compile_error")


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("body", "path"),
    [
        ("x.no_such_method();", "fast"),
        ("missing();", "fast"),
        ('AT_DISPATCH_FLOATING_TYPES(\n  x.type(), "f", ([&] {\n    int n = 0;\n  }));', "fast"),
        ("x.grad_fn();", "stock"),
    ],
)
@pytest.mark.slow
def test_nvccs_errors_are_told_apart_too(refusing, body, path):
    code = f"#include <torch/types.h>\n#include <ATen/Dispatch.h>\nvoid f(at::Tensor x) {{ {body} }}"
    assert refusing.build(request(code, "cuda.cu"), "").path == path


@pytest.mark.parametrize(
    "body", ["x.grad_fn();", "x.key_set();", "x.options().computeDispatchKey();", "c10::toString(x.type());"]
)
@pytest.mark.slow
def test_a_gap_falls_back_and_the_decision_is_cached(refusing, body):
    wanted = request(HEAD + f"void f(at::Tensor x) {{ {body} }}")
    first, second = refusing.build(wanted, ""), refusing.build(wanted, "")
    assert (first.path, second.path) == ("stock", "cached")
    assert "Stock build of ext: this error may be due to the stand-in" in first.log
    assert "stock decided" in second.reply.error.message


@pytest.mark.slow
def test_a_symbol_that_the_runtime_lacks_is_a_gap(refusing):
    code = HEAD + 'void g() asm("_ZN2kg6absentEv"); void f() { g(); }'
    assert "lacks the symbol _ZN2kg6absentEv" in refusing.build(request(code), "").log


@pytest.mark.slow
def test_load_follows_local_headers(refusing, tmp_path):
    wanted = request('#include "mine.h"' + MODULE, folder=str(tmp_path))
    extensions = Extensions(lambda _: {}, runnable=True)
    for n in (1, 2):
        (tmp_path / "mine.h").write_text(HEAD + f"int f() {{ std::cout.flush(); return {n}; }}")
        build = refusing.build(wanted, "")
        assert build.path == "fast"
        assert extensions._load("ext", build.reply.library, True).f() == n
    (tmp_path / "mine.h").write_text(HEAD + "torch::nn::Linear f();")
    assert "names torch::nn" in refusing.build(wanted, "").log


@pytest.mark.slow
def test_the_eligibility_check_reads_headers_from_cpath(shared_builder, tmp_path, monkeypatch):
    monkeypatch.setenv("CPATH", str(tmp_path))
    (tmp_path / "mine.h").write_text("torch::nn::Linear f();")
    with pytest.raises(NeedsStock, match="names torch::nn"):
        plan(shared_builder, HEAD + "#include <mine.h>")


@pytest.mark.slow
def test_a_header_that_shadows_one_of_the_stand_ins_is_a_gap(refusing, tmp_path):
    (tmp_path / "cstdint").write_text("#include_next <cstdint>")
    log = refusing.build(request(HEAD, include_paths=[str(tmp_path)]), "").log
    assert "Stock build of ext: cstdint takes the place of a header" in log


@pytest.mark.slow
def test_the_eligibility_check_opens_only_what_the_asker_may_read(refusing, tmp_path):
    (tmp_path / "secret").write_text("#include <torch/extension.h>\ntorch::nn::hunter2 f();")
    (mine := tmp_path / "mine").mkdir()
    (mine / "link.h").symlink_to(tmp_path / "secret")
    os.mkfifo(mine / "pipe.h")
    for name in (tmp_path / "secret", "link.h", "pipe.h"):
        wanted = request(f'{HEAD}#include "{name}"', folder=str(mine))
        log = refusing.build(wanted, "", Readable(own=(str(mine),))).log
        assert f'"{name}" cannot be read' in log
        assert "hunter2" not in log


@pytest.mark.slow
def test_a_damaged_known_names_is_made_again(shared_builder):
    scan = shared_builder.get().entries[2] / "cpp.json"
    scan.write_bytes(bytes(scan.stat().st_size))
    assert shared_builder.get().entries[2] == scan.parent
    assert scan.read_bytes().startswith(b"{")


@pytest.mark.slow
def test_the_runtime_is_never_older_than_what_links_it(refusing, cache):
    reply = refusing.build(request(HEAD + "int newest;"), "").reply
    library, runtime = (Path(path).parent.stat().st_mtime_ns for path in (reply.library, reply.runtime))
    assert runtime >= library


def test_stock_build_makes_no_runtime(compilers, tmp_path):
    cache = BuildCache(tmp_path, 1)
    builder = Builder(TOOLCHAIN, TORCH, RefusingServer(compilers), cache, Settings(stock_build=True))
    assert "stock_build" in builder.warm_up()
    assert builder.build(request(HEAD), "").path == "stock"
    assert cache.usage()[0] == 1


def test_without_a_runtime_everything_goes_to_stock(compilers, tmp_path):
    broken = replace(TOOLCHAIN, cxx=Compiler(shutil.which("false"), "broken"), nvcc=None)
    builder = Builder(broken, TORCH, RefusingServer(compilers), BuildCache(tmp_path, 1), Settings())
    build = builder.build(request(HEAD), "")
    assert build.path == "stock"
    assert "the fast path cannot be set up" in builder.warm_up()
    assert builder.warm_up() in build.log


@pytest.mark.slow
def test_an_include_that_is_switched_off_supplies_nothing(refusing):
    code = HEAD + "#if 0\n#include <iostream>\n#endif\nusing namespace std;\nvoid f() { cout.flush(); }"
    assert "includes <iostream> in code that is switched off" in refusing.build(request(code), "").log
    build = refusing.build(request(code.replace("#if 0", "#if 1")), "")
    assert (build.path, build.reply.error) == ("fast", None)


@pytest.mark.slow
def test_a_macro_that_is_switched_off_hides_no_name(shared_builder):
    with pytest.raises(NeedsStock, match="TORCH_LIBRARY"):
        plan(shared_builder, HEAD + "#if 0\n#define TORCH_LIBRARY(a, b)\n#endif\nTORCH_LIBRARY(a, b) {}")


@pytest.mark.slow
def test_a_comment_does_not_end_the_statement_of_an_error(refusing):
    code = HEAD + "void g(int); void f(at::Tensor x) { x.add(x) /* ;\n*/ , g(1, 2); }"
    assert "this error may be due to the stand-in" in refusing.build(request(code), "").log


@pytest.mark.nvcc
@pytest.mark.slow
def test_edits_of_torchs_nvcc_flags_are_checked(shared_builder):
    flags = TORCH["nvcc_flags"]
    with_halves = [flag for flag in flags if "NO_HALF" not in flag]
    assert plan(shared_builder, HEAD, name="a.cu", nvcc_flags=with_halves).recipe.path == "fast"
    with pytest.raises(NeedsStock, match="-rdc=true may change"):
        plan(shared_builder, HEAD, name="a.cu", nvcc_flags=[*flags, "-rdc=true"])
    with pytest.raises(NeedsStock, match="--expt-relaxed-constexpr, which was removed"):
        plan(shared_builder, HEAD, name="a.cu", nvcc_flags=[])


@pytest.mark.slow
def test_cpath_remakes_the_runtime_only_if_it_could_change_it(shared_builder, cache, tmp_path, monkeypatch):
    class NoCompilers:
        def execute(self, command, folder, **options):
            raise MachineError(f"asked to run {command[:2]}")

    def shared():
        return SharedBuilder(TOOLCHAIN, TORCH, Entries(cache, Runner(NoCompilers(), 1)), Readable()).get()

    entries = shared_builder.get().entries
    (tmp_path / "cutlass").mkdir()
    monkeypatch.setenv("CPATH", str(tmp_path), prepend=":")
    assert shared().entries == entries
    (tmp_path / "pybind11").mkdir()
    with pytest.raises(NeedsStock, match=f"asked to run .*CPATH={tmp_path}"):
        shared()
