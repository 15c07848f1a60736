"""What was not judged is not called wrong, what is left out is named, and exports replace only exports."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from scenarios import REFERENCE, kernelgauge, stored_rows, torch_candidate, write_problem

from harness.cli import main
from harness.compat import kernelbench as compat
from harness.core.result import Result, Status
from harness.results.csv_file import csv_header, csv_line
from harness.results.load import read_results

UNJUDGED = {"harness_error": 3, "skipped": 3, "built": 3, "problem_error": 2}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(*arguments):
    return CliRunner().invoke(main, arguments)


def sample(number, status):
    row = Result(f"level1_{number}_X", "sample_0", "default", "cuda", "cuda:0", status, device_name="GPU A")
    if status == "pass":
        row = replace(row, time_us=10.0, speedup=3.0, speedup_low=2.9, speedup_high=3.1)
        return replace(row, lenient="correct", lenient_time_us=10.0, lenient_speedup=3.0)
    return replace(row, lenient="incorrect" if status == "incorrect" else None)


def save(path, *statuses):
    path.write_text(csv_header() + "".join(csv_line(sample(*each)) for each in enumerate(statuses, 1)))
    return path.name


@pytest.mark.slow
def test_an_odd_coding_line_costs_only_its_own_rows(tmp_path):
    right = torch_candidate("x + 1")
    refused = ["hex", "rot13", "zlib", "undefined", "punycode", "utf-16", "cp037"]
    files = {name: f"# coding: {name}\n{right}" for name in [*refused, "latin-1"]}
    files["surrogate"] = f"# coding: unicode_escape\n{right}\nname = '\\ud800'"
    write_problem(tmp_path, files)
    write_problem(tmp_path, {"right": right}, "# coding: hex\n" + REFERENCE, "other")
    assert invoke("list").exit_code == 0
    done = kernelgauge(tmp_path, "--device", "cpu", "--config", "quick", "-o", "out")
    rows = {row["solution"]: row for row in stored_rows(tmp_path / "out")}
    expected = dict.fromkeys([*refused, "surrogate"], "compile_error")
    expected |= {"latin-1": "torch_only", "right": "problem_error"}
    assert {name: row["status"] for name, row in rows.items()} == expected, done.stderr
    assert all("'hex', which its coding line names" in rows[name]["message"] for name in ("hex", "right"))


@pytest.mark.parametrize(("status", "code"), UNJUDGED.items())
def test_a_run_that_was_not_judged_has_no_score(tmp_path, status, code):
    run = save(tmp_path / "a.csv", status, status)
    done = invoke("score", run, "--export", "kb")
    assert (done.exit_code, f"Nothing was judged (2 {status})" in done.stdout, "%" in done.stdout) == (
        code,
        True,
        False,
    )
    scores = json.loads(invoke("score", run, "--json").stdout)["strict"]
    assert {scores["correct"], *scores["fast_p"].values(), *scores["pass_at_k"].values()} == {None}
    exported = (tmp_path / "kb/level1/eval_results.json").read_text()
    assert "false" not in exported and json.loads(exported)["1"][0]["correctness"] is None
    assert [each.status for each in read_results(tmp_path / "kb/level1")] == [status, status]
    invoke("report", run)
    assert f"Nothing was judged (2 {status})." in (tmp_path / "a.html").read_text()


def test_a_partly_judged_run_scores_a_range(tmp_path):
    run = save(tmp_path / "a.csv", "pass", "incorrect", "built", "harness_error")
    done = invoke("score", run, "--export", "kb")
    assert (
        done.exit_code == 0 and "25.0% to 75.0%" in done.stdout and "1 built, 1 harness_error" in done.stdout
    )
    scores = json.loads(invoke("score", run, "--json").stdout)["lenient"]
    assert (scores["correct"], scores["at_most"]["correct"], scores["at_most"]["pass_at_k"]) == (
        0.25,
        0.75,
        {"1": 0.75},
    )
    exported = json.loads((tmp_path / "kb/level1/eval_results.json").read_text())
    verdicts = [(each["compiled"], each["correctness"]) for (each,) in exported.values()]
    assert verdicts == [(True, True), (True, False), (True, None), (None, None)]
    run = save(tmp_path / "b.csv", "incorrect", "built")
    assert json.loads(invoke("score", run, "--json").stdout)["lenient"]["correct"] is None


@pytest.mark.parametrize(
    ("a", "b", "code"),
    [
        *((["pass"], [status], code) for status, code in UNJUDGED.items()),
        *(([status], [status], code) for status, code in UNJUDGED.items()),
        (["pass", "pass"], ["pass", "harness_error"], 3),
        (["pass", "harness_error"], ["pass", "pass"], 3),
        (["pass"], ["pass", "harness_error"], 3),
        (["pass", "pass"], ["pass", "skipped"], 3),
        (["pass", "pass"], ["incorrect", "harness_error"], 1),
        (["pass", "skipped"], ["pass", "skipped"], 0),
    ],
)
def test_the_regression_check_does_not_pass_what_was_not_judged(tmp_path, a, b, code):
    runs = save(tmp_path / "a.csv", *a), save(tmp_path / "b.csv", *b)
    done = invoke("compare", *runs, "--fail-on-regression", "5")
    assert (done.exit_code, "Nothing was judged" in done.stderr) == (code, code != 0)
    assert invoke("compare", *runs).exit_code == (1 if code == 1 else 0)


@pytest.mark.parametrize(("status", "compiled"), [(Status.BUILT, True), (Status.SKIPPED, None)])
def test_kernelbenchs_function_does_not_call_it_wrong(monkeypatch, status, compiled):
    row = replace(sample(1, status), message="there is no GPU")
    monkeypatch.setattr(compat, "_judge", lambda *_: SimpleNamespace(results=[row], samples={}, log=""))
    found = compat.eval_kernel_against_ref(REFERENCE, "")
    assert (found.compiled, found.correctness, found.metadata["not_judged"]) == (compiled, None, row.message)
    assert "runtime_error" not in found.metadata


def test_baseline_times_must_be_from_the_same_hardware(tmp_path):
    entry = {"compiled": True, "correctness": True, "runtime": 1.0, "metadata": {"hardware": "NVIDIA L40S"}}
    (tmp_path / "level1.json").write_text(json.dumps({"1": entry}))

    def score(hardware):
        (tmp_path / "t.json").write_text(
            json.dumps({"level1": {"1_X.py": {"mean": 2.0, "hardware": hardware}}})
        )
        return invoke("score", "level1.json", "--baseline-times", "t.json", "--json")

    assert json.loads(score("NVIDIA L40S").stdout)["lenient"]["geometric_mean"] == pytest.approx(2)
    other = score("NVIDIA L4")
    assert (other.exit_code, other.stdout) == (2, "")
    assert "timed on NVIDIA L4, and level1_1/sample_0 on NVIDIA L40S" in other.stderr


@pytest.mark.slow
def test_a_problem_yaml_that_is_not_used_is_named(tmp_path):
    for name, text in {"ref.py": REFERENCE, "a.py": "(", "problem.yaml": "dtypes: [float16]"}.items():
        (tmp_path / name).write_text(text)
    assert "problem.yaml is not used" in kernelgauge(tmp_path, "check", "ref.py", "a.py").stderr
    (tmp_path / "ref.py").rename(tmp_path / "reference.py")
    assert "is not used" not in kernelgauge(tmp_path, "check", "reference.py", "a.py").stderr


def test_files_that_are_not_taken_as_solutions_are_named(tmp_path):
    write_problem(
        tmp_path, {"a": 'import triton\nfrom lib import f\nload("used.cu", "csrc/k.cu")\nModelNew = ('}
    )
    named = ["loose.py", "tiny/kernel.cu", "tiny/b.ipynb", "tiny/b.jsonl", "tiny/triton/c.py", "tinny/d.md"]
    quiet = ["README.md", "_common/e.py", "tiny/used.cu", "tiny/csrc/k.cu", "tiny/lib/f.py", "tiny/_g.py"]
    quiet += ["tiny/notes.md", "tiny/.a.py.swp", "tiny/a.py~", "tiny/__pycache__/a.pyc"]
    for path in (tmp_path / "solutions" / name for name in named + quiet):
        path.parent.mkdir(exist_ok=True)
        path.write_text("ModelNew = None" if path.name == "c.py" else "")
    (tmp_path / "solutions/tiny/gone.py").symlink_to("nowhere")
    expected = {*named[:4], "tiny/triton", "tinny", "tiny/gone.py"}

    def left_out(text):
        return {
            line.split("solutions/")[1].split()[0] for line in text.splitlines() if " is left out: " in line
        }

    assert left_out(invoke("list").stderr) == expected
    assert left_out(invoke("run", "--device", "cuda:99").stderr) == expected  # named before anything starts
    (tmp_path / "solutions/tiny/a.py").unlink()
    done = invoke("run")
    assert done.exit_code == 2 and left_out(done.stderr) > expected


@pytest.mark.parametrize("after_an_export", [False, True])
@pytest.mark.parametrize("name", ["eval_results.json", "baseline.json", "pass_at_k_results.json"])
def test_an_export_leaves_other_files_alone(tmp_path, name, after_an_export):
    run, folder = save(tmp_path / "a.csv", "pass"), tmp_path / "kb/level1"
    folder.mkdir(parents=True)
    if after_an_export:
        assert [invoke("score", run, "--export", "kb").exit_code for _ in range(2)] == [0, 0]
    (folder / name).write_text(json.dumps({"1": [{"correctness": True, "metadata": {}}]}))
    before = {path: path.read_text() for path in folder.iterdir()}
    done = invoke("score", run, "--export", "kb")
    assert done.exit_code == 2 and f"{name}: it exists, and kernelgauge did not write it" in done.stderr
    assert {path: path.read_text() for path in folder.iterdir()} == before


def test_an_export_does_not_replace_its_own_input(tmp_path):
    invoke("score", save(tmp_path / "a.csv", "pass"), "--export", "kb")
    done = invoke("score", "kb/level1", "--export", "kb")
    assert done.exit_code == 2 and "this command reads it" in done.stderr
