"""Which constants can be varied, and the text that a point gets."""

import contextlib
from pathlib import Path

import pytest
from scenarios import CHECKOUT

from harness.core.errors import UsageError
from harness.core.text import read_source, syntax_tree
from harness.formats.constants import Constants
from harness.tuning.grid import Grid
from harness.tuning.helpers import Helpers
from harness.tuning.saving import require_room_beside, save_beside


def grid(source, *options):
    return Grid(options, source, Path("mine.py"))


@pytest.mark.parametrize(
    ("source", "option", "expected"),
    [
        ("N = 4  # 4 is best\nM = N * 4", "N=8", "N = 8  # 4 is best\nM = N * 4"),
        ("é = 'é'; N: int = 1 << 4", "N=8", "é = 'é'; N: int = 8"),
        ("M, N = 4, 4", "N=8", "M, N = 4, 8"),
        ("N = tl.constexpr(4)", "N=8", "N = tl.constexpr(8)"),
        ("N = (1,\n  2)\nx = y", "N=(3,4)", "N = ((3, 4)\n)\nx = y"),
        ("N = True", "N=false", "N = False"),
        ("N = '-O2'", "N=-O3", "N = '-O3'"),
        ("N = 'a'", "N=');import os#", 'N = "\');import os#"'),
        ("N = 3", "N=none", "N = None"),
        ("S = '''\n#define N 4\n'''", "N=8", "S = '''\n#define N 8\n'''"),
        ("S = '#define N (4)\\n' 'int x;'", "N=8", "S = '#define N (8)\\n' 'int x;'"),
        ("S = f'static const float N = .5f; {x}'", "N=2", "S = f'static const float N = 2.0f; {x}'"),
        ("S = 'constexpr bool N = true;'", "N=0", "S = 'constexpr bool N = false;'"),
        ("N = 4\nS = 'constexpr int N = 4;'", "N=8", "N = 8\nS = 'constexpr int N = 8;'"),
        ("N = 4\nS = '// constexpr int N = 2;'", "N=8", "N = 8\nS = '// constexpr int N = 2;'"),
        ("S = 'constexpr int M = 2, N = 4, K = N;'", "N=8", "S = 'constexpr int M = 2, N = 8, K = N;'"),
        ("S = 'constexpr int N = 1 << 2;'", "N=8", "S = 'constexpr int N = 8;'"),
        ("S = '#define N (2 * 2)'", "N=8", "S = '#define N (8)'"),
        ("S = '#ifndef N\\n#define N 2', '-DN=4'", "N=8", "S = '#ifndef N\\n#define N 2', '-DN=8'"),
        ("N = 4\nS = 'f(const int N = 2, int M);'", "N=8", "N = 8\nS = 'f(const int N = 2, int M);'"),
        ("N = 4\ndef f():\n    N = 2", "N=8", "N = 8\ndef f():\n    N = 2"),
    ],
)
def test_a_point_changes_the_value_and_nothing_else(source, option, expected):
    assert grid(source, option).source((0,)) == expected


def test_every_constant_of_the_bundled_solutions_can_be_changed():
    changed = 0
    for path in CHECKOUT.glob("solutions/*/*.py"):
        constants = Constants(source := read_source(path))
        values = {name: 77 for name, places in constants.places.items() if places[0].kind is int}
        syntax_tree(text := constants.source_with(values))
        assert text.count("\n") == source.count("\n")
        assert {name: Constants(text).places[name][0].value for name in values} == values
        changed += len(values)
    assert changed > 40


def test_a_grid_has_every_combination_once():
    both = grid("A = 64\nB = 'x'", "A=32:128:x2", " B = y, x, y")
    assert (both.axes, both.size) == ({"A": [32, 64, 128], "B": ["y", "x"]}, 6)
    assert both.label(both.own_point) == "A=64,B=x"
    assert grid("A = 64", "A=2,1").own_point is None


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("N = 4", [], "Nothing is varied"),
        ("N = 4", ["N"], "gives no values"),
        ("N = 4", ["N=1", "N=2"], "names N twice"),
        ("N = 4", ["M=1"], "mine.py: 'M' cannot be varied"),
        ("N = 4", ["N=1,big"], "--grid N cannot be 'big'"),
        ("N = 4", ["N=1,,2"], "--grid N cannot be"),
        ("N = 4", ["N=,"], "--grid N cannot be"),
        ("N = 4", ["N=] #"], "--grid N cannot be"),
        ("N = 4", ["N=9:1:1"], "--grid N cannot be"),
        ("N = 4", ["N=1:99999:1"], "more than 1000"),
        ("N = 4.0", ["N=1e999"], "--grid N cannot be"),
        ("N = f()", ["N=1"], "no constant with a value written out"),
        ("N = 4\nif x:\n    N = 8", ["N=1"], "assigns it more than once"),
        ("N = 4\ndef f():\n    global N", ["N=1"], "assigns it more than once"),
        ("N = 4\nS = '#define N 8'", ["N=1"], "different values"),
        ("N = 4\nS = 'const int N = 2 * 2;'", ["N=1"], "different values"),
        ("S = '#ifndef N\\n#define N 2', f'-DN={M}'", ["N=1"], "no constant"),
        ("S = 'constexpr int N = 4;'", ["N=0.5"], "--grid N cannot be 0.5"),
        ("N = = 4", ["N=1"], "cannot be read as Python"),
    ],
)
def test_a_bad_grid_is_refused(source, options, message):
    with pytest.raises(UsageError, match=message):
        grid(source, *options)


@pytest.mark.parametrize(
    ("rest", "is_used"),
    [("def f(N): return N", False), ("def f(n=N): pass", True), ("S = '{N}'.format(**globals())", True)],
)
def test_a_constant_that_nothing_reads_is_refused(rest, is_used):
    with contextlib.nullcontext() if is_used else pytest.raises(UsageError, match="nothing reads N"):
        grid(f"N = 4\n{rest}", "N=8").require_effect()


def saved_point(folder, files):
    """The files that saving the point N=8 of mine.py adds."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    helpers = Helpers(path := folder / "mine.py", files["mine.py"])
    save_beside(path, helpers, Grid(["N=8"], files["mine.py"], path, helpers.texts).texts((0,)))
    found = {str(each.relative_to(folder)): each.read_text() for each in folder.rglob("*.*")}
    assert found.items() >= files.items()
    return {name: text for name, text in found.items() if name not in files}


@pytest.mark.parametrize(
    ("files", "added"),
    [
        (
            {"mine.py": "import os, _a, _c", "_a.py": "from _b import _b, N", "_b.py": "N = 4", "_c.py": ""},
            {
                "mine_tuned.py": "import os,_a_tuned as _a, _c",
                "_a_tuned.py": "from _b_tuned import _b, N",
                "_b_tuned.py": "N = 8",
            },
        ),
        (
            {"mine.py": "import _p.k", "_p/k.py": "N = 4", "_p/table.bin": "1", "_p_tuned/x.txt": ""},
            {
                "mine_tuned2.py": "import _p_tuned2.k, _p_tuned2 as _p",
                "_p_tuned2/k.py": "N = 8",
                "_p_tuned2/table.bin": "1",
            },
        ),
        (
            {
                "mine.py": "f('k.cu', f'-I{X}/inc')",
                "k.cu": "#include <t.h>",
                "inc/t.h": "#define N 4",
                "other/t.h": "#define N 2",
            },
            {"mine_tuned.py": "f('k.cu', f'-I{X}/inc_tuned')", "inc_tuned/t.h": "#define N 8"},
        ),
        ({"mine.py": "import _a\nN = 4", "_a.py": "N = 2"}, {"mine_tuned.py": "import _a\nN = 8"}),
        (
            {"mine.py": "N = 4\nf('t.h', f'-DN={N}')", "t.h": "#ifndef N\n#define N 2\n#endif"},
            {"mine_tuned.py": "N = 8\nf('t.h', f'-DN={N}')"},
        ),
    ],
)
def test_a_point_gets_copies_of_the_helpers_that_lead_to_its_constants(tmp_path, files, added):
    assert saved_point(tmp_path, files) == added


@pytest.mark.parametrize("use", ["f('t.h')", "from _a import *"])
def test_a_helper_that_gives_another_value_is_refused(tmp_path, use):
    with pytest.raises(UsageError, match=r"mine\.py and .* give it different values"):
        saved_point(tmp_path, {"mine.py": f"N = 4\n{use}", "t.h": "#define N 2", "_a.py": "N = 2"})


def test_saving_replaces_no_file_and_follows_no_link(tmp_path):
    (tmp_path / "mine_tuned.py").write_text("the user's")
    (tmp_path / "mine_tuned2.py").symlink_to(tmp_path / "elsewhere")
    source = "# coding: latin-1\nNAME = 'é'\n"
    saved = save_beside(path := tmp_path / "mine.py", Helpers(path, source), {path: source})
    assert (saved.name, read_source(saved)) == ("mine_tuned3.py", source)
    assert (tmp_path / "mine_tuned.py").read_text() == "the user's"
    assert not (tmp_path / "elsewhere").exists()


def test_nothing_is_saved_into_the_package():
    with pytest.raises(UsageError, match="installed package"):
        require_room_beside(CHECKOUT / "harness/bundled/solutions/p/mine.py")
