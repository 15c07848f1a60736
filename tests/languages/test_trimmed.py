"""A trimmed build gives what the stock build gives.

A small library takes torch's place in most tests, so that both builds take a moment.
"""

import ctypes
import subprocess
from pathlib import Path

import pytest
from scenarios import REFERENCE, run, write_problem

from benchmarks._sass import read_kernels
from harness.core.settings import Settings
from harness.languages.cuda.builder import Builder
from harness.languages.cuda.request import make_request
from harness.languages.cuda.torch_private import describe_torch
from harness.languages.cuda.trimmed.compile import TRIMMED, UNTRIMMED
from harness.languages.cuda.trimmed.errors import are_own
from harness.languages.cuda.trimmed.statements import Unreadable
from harness.languages.cuda.trimmed.task import Task, Terms
from harness.languages.cuda.trimmed.text import trim
from harness.system.cache import BuildCache
from harness.system.processes import python_command
from harness.system.toolchain import NO_CXX, find_toolchain

TOOLCHAIN = find_toolchain()
TORCH = describe_torch()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TOOLCHAIN.cxx, reason=NO_CXX)]

HEAD = "#include <torch/extension.h>\n"
# Each 1 is what a careless trimming would give in place of the 2, with no error.
LIBRARY = """
#pragma once
#include <other.h>
namespace at {
inline int never_used() { const int N = 3; return N; }
inline int pick(...) { return 1; }
inline int pick(int) { return 2; }

struct Base { virtual int kind() { return 1; } };
struct Derived : Base { int kind() { return 2; } };
inline int kind_of(Base&& base) { return base.kind(); }

struct Type {};
template <class T> struct Trait { static constexpr int value = 1; };
template <class Type> struct Trait<Type*> { static constexpr int value = 2; };
struct Tag {};
template <> struct Trait<Tag> { static constexpr int value = 2; };

struct Sized { int size_hint() const { return 2; } };
struct Fields { char first; __typeof__(char) second; int never_called() { return 0; } };

inline int registered = 1;
struct Registrar { Registrar(int value) { registered = value; } };
static Registrar registrar(2);

namespace inner {
struct Value { operator int() const { return 0; } };
inline int found(Value) { return 2; }
inline int operator+(Value, int) { return 2; }
inline int nearest() { return 2; }
struct Late { static int get(); };
}
inline int nearest() { return 1; }
inline int inner::Late::get() { return nearest(); }
using Value = inner::Value;

namespace opened { inline int through(int) { return 2; } }
namespace renamed { inline int by_alias() { return 2; } }
int lacking();

struct Word {};
struct FromWord { FromWord(const Word&) {} };
inline int operator-(const FromWord&, const FromWord&) { return 2; }
struct FromNumber { FromNumber(double, int = {}) {} };
inline int operator*(Tag, const FromNumber&) { return 2; }
struct Heir : FromNumber { using FromNumber::FromNumber; };
inline int operator/(Tag, const Heir&) { return 2; }
struct Closed { explicit Closed(int); Closed(int, int); int never_used_by_an_operator; };
int operator%(Tag, const Closed&);
int operator%(FromNumber, Closed&);

struct Later;
struct Visitor { virtual void visit(const Later& later) {} };
inline int visit_size() { return sizeof(Visitor); }
struct Later { int never_used_by_a_reference; };
struct Number;
inline int read(const Number& number);
inline int read(...) { return 1; }
struct Number { Number(int) {} };
inline int read(const Number&) { return 2; }
}
namespace torch::jit { struct Unit; struct Graph; }
namespace at {
struct Holder { torch::jit::Unit* unit; torch::jit::Graph* graph() { return 0; } };
inline Holder holder() { return {}; }
}
namespace torch::jit {
struct Unit { int never_used_by_a_pointer; };
struct Graph { static const int size = 2; };
namespace far { inline int hidden(int) { return 2; } }
namespace near { using namespace far; inline int use() { return hidden(0); } }
}
inline int hidden(...) { return 1; }
namespace torch { using namespace at; namespace other_name = at::renamed; }
inline int found(...) { return 1; }
inline int through(...) { return 1; }
"""
OTHER = """
template <class T> auto hint(const T& x, int) -> decltype(x.size_hint()) { return x.size_hint(); }
template <class T> int hint(const T&, long) { return 1; }
"""


@pytest.fixture
def include(tmp_path: Path) -> Path:
    (tmp_path / "include" / "torch").mkdir(parents=True)
    (tmp_path / "include" / "torch" / "extension.h").write_text(LIBRARY)
    (tmp_path / "system").mkdir()
    (tmp_path / "system" / "other.h").write_text(OTHER)
    return (tmp_path / "include").resolve()


def cxx(*arguments: str | Path) -> None:
    assert TOOLCHAIN.cxx
    subprocess.run([TOOLCHAIN.cxx.path, "-std=c++17", *arguments], check=True)


def trimmed_text(source: str, include: Path, macros: tuple[str, ...] = ()) -> str:
    path = include.parent / "main.cpp"
    path.write_text(source)
    cxx("-isystem", include, "-isystem", include.parent / "system", "-E", path, "-o", f"{path}.ii")
    text = Path(f"{path}.ii").read_text()
    result = trim(text, Terms(f"{include}/", [f"{include}/torch/extension.h"], list(macros))).text
    assert result.count("\n") == text.count("\n")
    return result


@pytest.mark.parametrize(
    "body",
    [
        "return torch::pick(0);",
        "return at::kind_of(at::Derived());",
        "return at::Trait<int*>::value;",
        "return at::Trait<at::Tag>::value;",
        "return hint(at::Sized(), 0);",
        "return sizeof(at::Fields);",
        "return at::registered;",
        "return found(at::Value());",
        "return at::Value() + 1;",
        "return at::inner::Late::get();",
        "using namespace at::opened; return through(0);",
        "return torch::other_name::by_alias();",
        "return at::Tag() * 0.5;",
        "return at::Tag() / 0.5;",
        "return at::Word() - at::Word() + 0 * at::visit_size();",
        "return at::read(0);",
        "return at::holder().graph()->size;",
        "return torch::jit::near::use();",
        "using namespace torch::jit::near; return hidden(0);",
    ],
)
def test_what_is_used_without_being_named_stays(body: str, include: Path, tmp_path: Path) -> None:
    text = trimmed_text(f"{HEAD}int main() {{ {body} }}", include)
    assert "never_used" not in text
    assert "never_called" not in text
    (tmp_path / "trimmed.ii").write_text(text)
    cxx(tmp_path / "trimmed.ii", "-o", tmp_path / "program")
    assert subprocess.run([tmp_path / "program"]).returncode == 2


def test_a_value_that_converts_to_any_class_keeps_the_operators(include: Path) -> None:
    code = "struct Any { template <class T> operator T(); }; int x = at::Tag() % Any();"
    assert "never_used_by_an_operator" in trimmed_text(HEAD + code, include)


@pytest.mark.parametrize(
    ("source", "macros", "stays"),
    [
        (f"#define N 8\n{HEAD}", (), True),
        (HEAD, ("N",), True),
        (HEAD, ("_GLIBCXX_DEBUG",), True),
        (f"using namespace std;\n{HEAD}", (), True),
        (f"#include <termios.h>\n{HEAD}", (), True),
        (f"int at;\n{HEAD}", (), True),
        (f"namespace torch {{ int x; }}\n{HEAD}", (), True),
        (f"enum Own {{ A }}; int operator+(Own, int);\n{HEAD}", (), True),
        (f"namespace own {{\n{HEAD}}}", (), True),
        (f"#pragma pack(1)\n{HEAD}", (), True),
        (f"int own(int N) {{ return N; }}\n{HEAD}", (), False),
        (f"{HEAD}#define N 8\n", (), False),
        (f"#define BLOCK 8\n#include <cstddef>\n{HEAD}", ("NDEBUG",), False),
    ],
)
def test_text_that_the_user_may_have_broken_stays(
    source: str, macros: tuple[str, ...], stays: bool, include: Path
) -> None:
    assert ("never_used()" in trimmed_text(f"{source}\nint x;", include, macros)) == stays


@pytest.mark.parametrize(
    "code",
    [
        "template <> struct at::Trait<int> {};",
        "template <> struct std::hash<at::Tag> {};",
        "namespace std { template <class T> struct hash<at::Trait<T>> {}; }",
        "template <> void std::swap<at::Tag>(at::Tag&, at::Tag&) {}",
        "template <> int at::convert(int) { return 0; }",
    ],
)
def test_a_specialization_of_a_librarys_template_is_not_trimmed(code: str, include: Path) -> None:
    with pytest.raises(Unreadable):
        trimmed_text(HEAD + code, include)


def test_a_specialization_of_the_users_own_template_is_trimmed(include: Path) -> None:
    code = "template <class T> T make(T); template <> at::Tag make<at::Tag>(at::Tag) { return at::Tag(); }"
    assert "never_used" not in trimmed_text(HEAD + code, include)


@pytest.fixture
def build(compilers, include, tmp_path):
    """is_python_module=False keeps each request off the fast path."""
    facts = TORCH | {"include_paths": [str(include), str(include.parent / "system")]}
    cache = BuildCache(tmp_path / "the cache", 1)

    def build(code, name="main.cpp", stock_build=False, jobs=2, **fields):
        if name.endswith(".cu"):
            fields = {"with_cuda": True, "nvcc_flags": TORCH["nvcc_flags"]} | fields
        request = make_request("ext", [{"name": name, "text": code}], is_python_module=False, **fields)
        builder = Builder(TOOLCHAIN, facts, compilers, cache, Settings(stock_build=stock_build, jobs=jobs))
        return builder.build(request, code)

    return build


def answer(made) -> int:
    assert made.reply.library, made.log
    return ctypes.CDLL(made.reply.library).answer()


ANSWER = HEAD + 'extern "C" int answer() { return torch::pick(0); }\n'
KERNEL = "__global__ void fill(int* x) { *x = at::Trait<int*>::value; }\n"


def test_a_trimmed_build_is_cached_apart_and_follows_its_headers(build, include):
    first, second, stock = build(ANSWER), build(ANSWER), build(ANSWER, stock_build=True)
    assert [(made.path, TRIMMED in made.log, answer(made)) for made in (first, second, stock)] == [
        ("stock", True, 2),
        ("cached", True, 2),
        ("stock", False, 2),
    ]
    (include / "torch" / "extension.h").write_text(LIBRARY.replace("(int) { return 2", "(int) { return 30"))
    assert answer(build(ANSWER)) == 30


@pytest.mark.parametrize(
    ("code", "name", "fields", "stands"),
    [
        (HEAD + "int   x = at::pick;", "main.cpp", {}, False),
        ("#define N 8\n" + ANSWER, "main.cpp", {}, False),
        (ANSWER, "main.cpp", {"cflags": ["-DN=8"]}, False),
        (HEAD + "#include <missing.h>", "main.cpp", {}, False),
        pytest.param(HEAD + "int x = at::pick;", "cuda.cu", {}, True, marks=pytest.mark.nvcc),
    ],
)
def test_an_error_is_the_stock_builds(build, code, name, fields, stands):
    stock, made = build(code, name, stock_build=True, **fields), build(code, name, **fields)
    assert stock.reply.error
    assert (made.path, made.reply) == ("stock", stock.reply)
    assert (f"{name} {UNTRIMMED}" not in made.log) == stands


@pytest.mark.parametrize(
    ("output", "stands"),
    [
        ('a.cu(3): error: identifier "row" is undefined\n    int x = row + gone;', True),
        ('a.cu(3): error: identifier "gone" is undefined', False),
        ('a.cu(3): error: no instance of function "f" matches\n    argument types are: (at::gone *)', False),
        ('a.cu(3): error: no operator "<<" matches\n    operand types are: std::ostream << c10::Half', False),
        ('a.cu(3): error: expected a ";"\n\n/torch/ivalue.h(9): error: expected a ";"', False),
        ("ptxas error   : Entry function 'fill' uses too much shared data", True),
        ("ptxas fatal   : Unresolved extern function '_ZN3c104halfEv'", False),
        ("Segmentation fault", False),
    ],
)
def test_only_an_error_that_trimming_cannot_cause_stands(output, stands):
    assert are_own(output, "a.cu", {"gone"}) == stands


@pytest.mark.nvcc
@pytest.mark.skipif(not TORCH["cuda"], reason="needs a CUDA build of torch")
def test_a_missing_definition_is_no_error_of_the_sources(build):
    made = build(HEAD + 'extern "C" int answer() { return sizeof(*at::holder().unit); }', "cuda.cu")
    assert (answer(made), UNTRIMMED in made.log) == (4, True)


def test_a_flag_that_may_cause_errors_in_the_headers_prevents_trimming(build):
    made = build(ANSWER, cflags=["-fno-rtti"])
    assert (answer(made), TRIMMED in made.log) == (2, False)


def test_a_function_that_is_defined_twice_is_not_built_again(compilers, include, tmp_path):
    facts = TORCH | {"include_paths": [str(include), str(include.parent / "system")]}
    sources = [{"name": name, "text": HEAD + "void twice(at::Tag) {}"} for name in ("a.cpp", "b.cpp")]
    builder = Builder(TOOLCHAIN, facts, compilers, BuildCache(tmp_path, 1), Settings())
    made = builder.build(make_request("ext", sources, is_python_module=False), "")
    assert "multiple definition of `twice(at::Tag)" in made.reply.error.message
    assert TRIMMED in made.log and "whole headers" not in made.log


def test_an_undefined_symbol_of_torchs_is_left_to_the_whole_headers(build):
    made = build(HEAD + "int f() { return at::lacking(); }")
    assert "again with the whole headers: torch's libraries lack the symbol _ZN2at7lackingEv" in made.log
    assert made.reply == build(HEAD + "int f() { return at::lacking(); }", stock_build=True).reply


@pytest.mark.parametrize("expects_doubt", [False, True])
@pytest.mark.parametrize(("code", "builds"), [("int x;", True), ("int x = y;", False)])
def test_the_compilers_own_command_decides_after_a_failure(code, builds, expects_doubt, tmp_path):
    (tmp_path / "a.cpp").write_text(code)
    task = Task(["false"], by_nvcc=False, in_parallel=True, expects_doubt=expects_doubt)
    command = [TOOLCHAIN.cxx.path, "-MD", "-MF", "a.o.d", "-c", "a.cpp", "-o", "a.o"]
    wrapper = [*python_command("harness.languages.cuda.trimmed.compile:main"), task.argument()]
    done = subprocess.run([*wrapper, *command], cwd=tmp_path, capture_output=True)
    assert (tmp_path / "a.o").exists() == builds
    assert "a.cpp" in (tmp_path / "a.o.d").read_text()
    stock = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (stock.returncode, stock.stderr)


@pytest.mark.nvcc
@pytest.mark.skipif(not TORCH["cuda"], reason="needs a CUDA build of torch")
@pytest.mark.parametrize("architectures", [["90"], ["80", "90"]])
def test_nvcc_gives_the_same_kernels_and_lists_the_device_headers(build, tmp_path, architectures):
    (header := tmp_path / "device.h").write_text("")
    code = f'{ANSWER}{KERNEL}#if __CUDA_ARCH__ == 900\n#include "{header}"\n#endif\n'
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    made, stock = (build(code, "cuda.cu", each, arch_flags=flags) for each in (False, True))
    assert TRIMMED in made.log
    assert str(header) in made.reads
    kernels = read_kernels([made.reply.library])
    assert len(kernels) == len(architectures)
    assert kernels == read_kernels([stock.reply.library])


REAL_HEADERS = '''
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/types.h>

torch::Tensor add_one(torch::Tensor x) {
    torch::Tensor y = x.clone();
    for (int64_t at : c10::irange(y.numel())) y.data_ptr<float>()[at] += 1;
    return y;
}
TORCH_LIBRARY(adding, m) { m.def("add_one", add_one); }
"""
load_inline("adding", SOURCE, is_python_module=False, no_implicit_headers=True)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return torch.ops.adding.add_one(x)
'''


def test_torchs_own_headers_are_trimmed_by_a_confined_compiler(tmp_path):
    """A new torch may hold C++ that the trimming cannot read, which nothing but slow builds would show."""
    write_problem(tmp_path, {"padded": REAL_HEADERS}, REFERENCE)
    judged = run(tmp_path, "--device", "cpu")
    assert judged.statuses["padded"] == "pass", judged.log("padded")
    assert f"main.cpp {TRIMMED}" in judged.log("padded")
    assert "whole headers" not in judged.log("padded")
