"""`report --traces`: a run in the result format of SOL-ExecBench and FlashInfer Trace."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from harness import Result
from harness.cli import main
from harness.formats.workspace import Workspace
from harness.results.run_folder import RunFolder

DEFINITION = {
    "name": "copy",
    "axes": {"n": {"type": "var"}},
    "inputs": {"x": {"shape": ["n"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
    "reference": "def run(x):\n    return x.clone()\n",
}
WORKLOADS = [{"uuid": uuid, "axes": {"n": 8}, "inputs": {"x": {"type": "random"}}} for uuid in "ab"]
SOLUTION = {
    "name": "its_own_name",
    "definition": "copy",
    "spec": {"entry_point": "main.py::run"},
    "sources": [{"path": "main.py", "content": ""}],
}
RIGHT = {"lenient": "correct", "lenient_time_us": 20.0, "lenient_speedup": 4.0}


@pytest.fixture
def row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "set/copy").mkdir(parents=True)
    (folder / "definition.json").write_text(json.dumps(DEFINITION))
    (folder / "workload.jsonl").write_text("\n".join(map(json.dumps, WORKLOADS)))
    (file := tmp_path / "solution.json").write_text(json.dumps(SOLUTION))
    where = {"file": str(file), "problem_hash": Workspace(None, {}, {}).problem_at(folder).content_hash}
    return Result("copy", "solution", "8.2", "triton", "cuda:0", "pass", device_name="GPU A", **where)


def export(tmp_path, rows, *options, command=None):
    folder = RunFolder.create(tmp_path / "run", {"name": "run"} | (command or {"tree": {"path": "set"}}), {})
    for each in rows:
        folder.append(each)
    folder.close("finished")
    done = CliRunner().invoke(main, ["report", "run", "--traces", *options])
    return done, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("command", [None, {"reference": "set/copy/definition.json"}])
def test_a_trace_names_its_workload_and_solution_as_the_set_does(tmp_path, row, command):
    timed = replace(row, **RIGHT, max_abs_error=0.5, versions="torch=2.11 cuda=13.0")
    _, (trace,) = export(tmp_path, [timed], command=command)
    evaluation = trace.pop("evaluation")
    assert trace == {"definition": "copy", "workload": WORKLOADS[1], "solution": "its_own_name"}
    assert evaluation["performance"] == {
        "latency_ms": 0.02,
        "reference_latency_ms": 0.08,
        "speedup_factor": 4,
    }
    assert evaluation["correctness"]["max_absolute_error"] == 0.5
    assert evaluation["environment"]["hardware"] == "GPU A"
    assert evaluation["environment"]["libs"]["cuda"] == "13.0"
    assert evaluation["timestamp"] == json.loads((tmp_path / "run/run.json").read_text())["ended"]


def test_the_status_is_that_of_the_sets_rule_with_only_the_parts_that_it_allows(tmp_path, row):
    wrong = {"lenient": "incorrect"}
    cases = [
        ({"status": "incorrect", "reason": "values", **RIGHT}, "PASSED"),
        ({"status": "torch_only", "time_us": 5.0}, "PASSED"),
        ({"status": "pass", "time_us": 5.0, **wrong}, "INCORRECT_NUMERICAL"),
        ({"status": "incorrect", "phase": "timing", "lenient": "correct"}, "INCORRECT_NUMERICAL"),
        ({"status": "incorrect", "reason": "shape", **wrong}, "INCORRECT_SHAPE"),
        ({"status": "incorrect", "reason": "dtype", **wrong}, "INCORRECT_DTYPE"),
        ({"status": "compile_error", "lenient": "not_compiled"}, "COMPILE_ERROR"),
        ({"status": "crash", **wrong}, "RUNTIME_ERROR"),
        ({"status": "timeout", **wrong}, "TIMEOUT"),
    ]
    _, traces = export(tmp_path, [replace(row, solution=str(n), **each) for n, (each, _) in enumerate(cases)])
    evaluations = [trace["evaluation"] for trace in traces]
    assert [each["status"] for each in evaluations] == [status for _, status in cases]
    for each in evaluations:
        assert ("performance" in each) == (each["status"] == "PASSED")
        assert ("correctness" in each) == (each["status"] in ("PASSED", "INCORRECT_NUMERICAL"))
    assert evaluations[0]["log"] == "kernelgauge: incorrect (values)"


def test_rows_that_a_trace_would_misstate_are_left_out_and_counted(tmp_path, row):
    rows = [
        replace(row, solution="interpreted", lenient="correct"),
        replace(row, solution="built", status="built"),
        replace(row, solution="stale", problem_hash="other", **RIGHT),
        replace(row, solution="baseline:compile", role="baseline", **RIGHT),
    ]
    done, traces = export(tmp_path, rows)
    assert (done.exit_code, traces) == (2, [])
    for why in ("right, but not timed", "no verdict", "no workload"):
        assert f"left out 1 row: {why}" in done.stderr


def test_problems_that_have_moved_are_named_with_the_option(tmp_path, row):
    (tmp_path / "set").rename(tmp_path / "moved")
    (tmp_path / "solution.json").unlink()
    done, _ = export(tmp_path, [replace(row, **RIGHT)])
    assert done.exit_code == 2 and "--problems" in done.stderr
    done = CliRunner().invoke(main, ["report", "run/results.csv", "--traces", "--problems", "moved"])
    assert json.loads(done.stdout)["solution"] == "solution"
