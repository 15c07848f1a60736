"""A format that is one file and one entry in FORMATS, from its files to their rows."""

import json
import runpy

import pytest
from scenarios import CHECKOUT, REFERENCE, triton_candidate

import harness
from harness.core.errors import UsageError
from harness.formats import FORMATS
from harness.formats.base import Code, Format, Sample
from harness.formats.helpers import read_solution
from harness.formats.workspace import Workspace

FORMULA = "formula: x + 1\ninputs: {x: [rows, cols]}\nshapes: [{rows: 4, cols: 300}]\ntrials: 1\n"
CALL = "\n\ndef kernel(x):\n    return Launcher()(x)\n"
FILES = {
    "problems/add.formula": FORMULA,
    "problems/tiny/reference.py": REFERENCE,
    "solutions/add/right.py": triton_candidate().replace("ModelNew", "Launcher") + CALL,
    "solutions/add/wrong.py": "def kernel(x):\n    return x + 2\n",
    "solutions/add/unnamed.py": "# kernel\ndef other(x):\n    return x + 1\n",
}


class Listings(Format):
    """Candidates in JSON, each of which names its problem."""

    def is_candidate(self, path):
        return path.suffix == ".listing"

    def read_code(self, path, offset, draft, name):
        return Code(json.loads(path.read_text())["code"]) if self.is_candidate(path) else None

    def samples(self, path):
        if not self.is_candidate(path):
            return None
        return [Sample(json.loads(path.read_text())["problem"], 0, path, str(path))]


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    before = list(FORMATS)
    FORMATS[:0] = [
        runpy.run_path(str(CHECKOUT / "examples/extending/format_formula.py"))["FORMAT"],
        Listings(),
    ]
    yield tmp_path
    FORMATS[:] = before


@pytest.mark.slow
def test_the_example_format_judges_candidates(root):
    results = harness.evaluate("add", device="cpu", output=root / "out")
    assert {each.solution: (each.case, each.status.value, each.reason) for each in results} == {
        "right": ("4x300", "pass", "interpreted"),
        "wrong": ("4x300", "incorrect", "values"),
        "unnamed": ("4x300", "compile_error", "no_model_new"),
    }


@pytest.mark.parametrize("target", ["add", "problems/add.formula", "solutions/add"])
def test_its_problems_are_found_beside_the_others(root, target):
    workspace = Workspace(root, {"trials": 7, "seed": 5}, {})
    assert workspace.problem_names() == ["add", "tiny"]
    assert workspace.left_out([]) == []
    candidates = workspace.select([target])
    assert [(each.name, each.function) for each in candidates] == [
        (name, "kernel") for name in ("right", "unnamed", "wrong")
    ]
    assert (candidates[0].problem.settings.trials, candidates[0].problem.settings.seed) == (1, 5)


def test_a_baseline_is_still_a_model(root):
    baseline = Workspace(root, {}, {"baselines": ["jit"]}).select(["add"])[-1]
    assert (baseline.name, baseline.function) == ("baseline:jit", None)


def test_a_changed_definition_is_another_problem(root):
    before = Workspace(root, {}, {}).problem("add").content_hash
    (root / "problems/add.formula").write_text(FORMULA.replace("x + 1", "x + 2"))
    assert Workspace(root, {}, {}).problem("add").content_hash != before


def test_two_problems_cannot_share_a_name(root):
    (root / "problems/tiny.formula").write_text(FORMULA)
    with pytest.raises(UsageError, match="both the problem 'tiny'"):
        Workspace(root, {}, {}).problem_names()


def test_a_bad_definition_is_refused_with_its_file(root):
    (root / "problems/add.formula").write_text("formula: x")
    with pytest.raises(UsageError, match=r"add\.formula.*inputs"):
        Workspace(root, {}, {}).problem("add")


def test_a_format_of_candidates_serves_folders_and_batches(root):
    path = root / "solutions/add/mine.listing"
    path.write_text(json.dumps({"problem": "add", "code": "kernel = abs"}))
    workspace = Workspace(root, {}, {})
    found = [*workspace.select(["add/mine"]), *workspace.batches([path])]
    sources = [read_solution(each.path, each.offset, each.draft, each.function).source for each in found]
    assert sources == ["kernel = abs\nModelNew = kernel\n"] * 2
