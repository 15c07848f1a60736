"""KernelBench's trees, runs, scores, result files and API, on made-up problems in its layout."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
import torch
from rich.console import Console
from scenarios import CHECKOUT, PATIENCE_S, REFERENCE, kernelgauge, stored_rows, triton_candidate
from scenarios import torch_candidate as model

from harness.config import read_config
from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.result import Result, Status
from harness.core.settings import Settings
from harness.formats.tree import Tree
from harness.report.compare import compare_results
from harness.report.score_table import render_scores
from harness.report.scores import LENIENT, STRICT, group_results
from harness.results.frame import to_frame, with_sample_ids
from harness.results.load import read_frame, read_results
from harness.runtime.models import Setup

PROBLEMS = {
    "level1/1_Add.py": REFERENCE,
    "level1/2_Wide_Softmax.py": REFERENCE.replace("x + 1", "x.softmax(1)").replace("8, 300", "2, 50_000"),
    "level1/10_Unsolved.py": REFERENCE,
    "level2/1_Add.py": REFERENCE,
}
SAMPLES = {
    "level_1_problem_1_sample_0_kernel.py": triton_candidate(),
    "level_1_problem_1_solution_1_kernel.py": "oops =",
    "level_1_problem_1_sample_1_prompt.txt": "Write a kernel.",
    "level_1_problem_2_sample_0_kernel.py": model("torch.zeros_like(x)"),
    "level_1_problem_2_sample_1_kernel.py": model("x.softmax(1)"),
    "level_2_problem_1_sample_0_kernel.py": model("x + 2"),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernelbench")
    write(folder / "checkout/KernelBench", PROBLEMS)
    write(folder / "run", SAMPLES)
    done = kernelgauge(folder, "--problems", "checkout", "--solutions", "run", "--device", "cpu", "-o", "out")
    assert done.returncode == 1, done.stderr
    return folder, done


@pytest.mark.parametrize("inside", ["", "KernelBench", "KernelBench/level1"])
def test_a_tree_is_found_from_any_of_its_folders(tmp_path, inside):
    write(tmp_path / "KernelBench", PROBLEMS)
    assert list(Tree(str(tmp_path / inside), "1", "2-10").chosen) == [(1, 2), (1, 10)]


@pytest.mark.parametrize(("levels", "ids", "complaint"), [("3", "", "No problem"), ("", "9-2", "cannot be")])
def test_a_choice_of_no_problems_is_refused(tmp_path, levels, ids, complaint):
    with pytest.raises(UsageError, match=complaint):
        _ = Tree(str(write(tmp_path, PROBLEMS)), levels, ids).chosen


@pytest.mark.parametrize(
    ("tree", "words"), [("level1/1_Add.py", "is a file"), (".", "solves problem 77 of level 1")]
)
def test_a_tree_that_does_not_fit_the_run_is_named(tmp_path, tree, words):
    write(tmp_path, PROBLEMS | {"run/level_1_problem_77_sample_0_kernel.py": ""})
    done = kernelgauge(tmp_path, "--problems", tree, "--solutions", "run")
    assert done.returncode == 2 and words in done.stderr and "--problem-ids" in done.stderr


@pytest.mark.slow
def test_each_sample_gets_both_verdicts(judged):
    rows = {
        (row["problem"], row["solution"]): (row["status"], row["lenient"])
        for row in stored_rows(judged[0] / "out")
    }
    assert rows == {
        ("level1_1_Add", "sample_0"): ("pass", "correct"),
        ("level1_1_Add", "sample_1"): ("compile_error", "not_compiled"),
        ("level1_2_Wide_Softmax", "sample_0"): ("incorrect", "correct"),
        ("level1_2_Wide_Softmax", "sample_1"): ("torch_only", "correct"),
        ("level2_1_Add", "sample_0"): ("incorrect", "incorrect"),
    }
    assert "level1_2_Wide_Softmax/sample_0 lenient correct, strict incorrect/values" in judged[1].stdout


@pytest.mark.slow
def test_a_problem_with_no_sample_counts_as_failed(judged):
    first, second = map(json.loads, kernelgauge(judged[0], "score", "out", "--json").stdout.splitlines())
    assert (first["problems"], second["level"]) == (3, 2)
    assert (first[LENIENT]["correct"], first[STRICT]["correct"]) == pytest.approx((2 / 3, 1 / 3))
    assert first[LENIENT]["pass_at_k"] == pytest.approx({"1": 0.5, "2": 2 / 3})


@pytest.mark.slow
def test_the_export_is_in_milliseconds_and_compares_as_the_same_rows(judged):
    out = judged[0] / "out"
    ours = {each.key: each for each in read_results(out)}
    zeros = ours["level1_2_Wide_Softmax", "sample_0", "default"]
    exported = json.loads((out / "kernelbench/level1/eval_results.json").read_text())
    baseline = json.loads((out / "kernelbench/level1/baseline.json").read_text())["level1"]
    assert exported["2"][0]["runtime"] == pytest.approx(zeros.lenient_time_us / 1e3)
    assert baseline["2_Wide_Softmax.py"]["mean"] / exported["2"][0]["runtime"] == pytest.approx(
        zeros.lenient_speedup
    )
    assert list(baseline) == ["1_Add.py", "2_Wide_Softmax.py", "10_Unsolved.py"]
    changes = compare_results(read_frame(out / "kernelbench/level1"), read_frame(out)).changes
    assert list(changes.problem[changes.change.isin(["added", "removed"])]) == ["level2_1_Add"]
    assert not changes.fails.any()
    assert set(read_frame(out / "kernelbench/level1").device) == {zeros.device}
    assert kernelgauge(judged[0], "report", "out/kernelbench/level1/eval_results.json").returncode == 0


@pytest.mark.slow
def test_resuming_judges_only_new_samples_and_changed_problems(judged, tmp_path):
    write(tmp_path / "tree", PROBLEMS)
    write(tmp_path / "run", {f"level_1_problem_{n}_sample_0_kernel.py": "oops =" for n in (1, 2)})
    kernelgauge(
        tmp_path, "--problems", "tree", "--level", "1", "--solutions", "run", "--device", "cpu", "-o", "out"
    )
    write(tmp_path, {"run/level_1_problem_1_sample_1_kernel.py": "", "tree/level1/1_Add.py": REFERENCE + "#"})
    assert "3 rows" in (again := kernelgauge(tmp_path, "--resume", "-o", "out")).stderr
    assert "1 already done" in again.stderr
    assert "other problems" in kernelgauge(tmp_path, "--resume", "-o", "out", "--problems", "tree").stderr


@pytest.mark.slow
def test_several_runs_are_scored_apart_in_the_dtype_asked_for(tmp_path):
    write(tmp_path / "tree", PROBLEMS)
    half = model("x + 1 if x.dtype is torch.bfloat16 else None")
    write(
        tmp_path,
        {
            "a/problem_1_kernel.py": half,
            "b.jsonl": json.dumps({"level": 2, "problem_id": 1, "answer": "No."}),
        },
    )
    options = [
        "--solutions",
        "a",
        "--solutions",
        "b.jsonl",
        "--level",
        "2",
        "--dtype",
        "bf16",
        "--config",
        "kernelbench",
    ]
    kernelgauge(tmp_path, "--problems", "tree", *options, "--device", "cpu", "-o", "out")
    scores = map(json.loads, kernelgauge(tmp_path, "score", "out", "--json").stdout.splitlines())
    found = [(each["run"], each["case"], each[LENIENT]["correct"], each[STRICT]) for each in scores]
    assert found == [("a", "bfloat16", 1.0, None), ("b", "bfloat16", 0.0, None)]


def test_scores_follow_kernelbenchs_definitions():
    def row(number, sample, speedup):
        status, verdict = (Status.PASS, "correct") if speedup else (Status.INCORRECT, "incorrect")
        base = Result(f"level1_{number}_X", f"sample_{sample}", "default", "cuda", "cuda:0", status)
        return replace(base, speedup=speedup, lenient=verdict, lenient_speedup=speedup)

    rows = [row(1, 0, 4.0), row(2, 0, 1.0), row(3, 0, None), row(3, 1, 9.0), row(3, 2, None), row(4, 0, 0.25)]
    scores = group_results(with_sample_ids(to_frame(rows)), [])[0].scores(STRICT)
    assert scores["fast_p"] == {"0": 0.75, "0.5": 0.5, "0.8": 0.5, "1": 0.25, "1.5": 0.25, "2": 0.25}
    assert scores["geometric_mean"] == pytest.approx(1.0)
    assert scores["pass_at_k"] == pytest.approx({"1": 1 / 3, "2": 2 / 3, "3": 1.0})


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_scores_say_what_has_no_time_and_what_was_timed_on_the_cpu(device):
    untimed = Result("level1_1_X", "sample_0", "default", "cpp", device, Status.PASS)
    rows = [untimed, replace(untimed, problem="level1_2_X", speedup=3.0)]
    groups = group_results(with_sample_ids(to_frame(rows)), [])
    render_scores(groups, console := Console(record=True, width=120))
    text = console.export_text()
    assert "leaves out 1 right sample with no speedup" in text and groups[0].scores(STRICT)["untimed"] == 1
    assert ("from the CPU" in text) == (device == "cpu")


ENTRY = {"sample_id": 0, "compiled": True, "correctness": True, "metadata": {"hardware": "A"}, "runtime": 1.5}


@pytest.mark.parametrize(
    "content", [{"7": ENTRY}, {"7": [ENTRY]}, [ENTRY | {"solution_id": "level_2_problem_7_solution_0"}]]
)
def test_each_published_form_reads_the_same(tmp_path, content):
    write(tmp_path, {"eval_results.json": json.dumps(content), "generation_config.yaml": "level: 2\n"})
    (row,) = read_results(tmp_path)
    assert (row.key, row.status, row.time_us) == (("level2_7", "sample_0", "default"), Status.PASS, 1500)


@pytest.mark.parametrize("mean", [2.7, "2.7"])
def test_published_results_have_speedups_only_with_baseline_times(tmp_path, mean):
    times = {"level1": {"1_Add.py": {"mean": mean}, "2_Wide_Softmax.py": None}}
    write(tmp_path, PROBLEMS | {"level1.json": json.dumps({"1": ENTRY}), "times.json": json.dumps(times)})

    def fast_p(*options):
        done = kernelgauge(tmp_path, "score", "level1.json", "--json", *options)
        return [json.loads(done.stdout)[LENIENT]["fast_p"][p] for p in ("0", "1.5", "2")]

    assert fast_p() == [1, None, None]
    assert fast_p("--problems", ".", "--baseline-times", "times.json") == [1 / 3, 1 / 3, 0]


def test_published_results_of_an_unknown_level_are_refused(tmp_path):
    write(tmp_path, {"run/eval_results.json": json.dumps({"7": ENTRY})})
    with pytest.raises(UsageError, match="which level"):
        read_results(tmp_path / "run")


def test_the_config_is_the_lenient_protocol_and_draws_as_kernelbench_does(tmp_path):
    settings = Settings(**read_config(CHECKOUT / "configs/kernelbench.yaml"))
    assert settings == kernelbench.lenient(Settings(draws="kernelbench"))
    write(tmp_path, {"reference.py": REFERENCE})
    setup = Setup(str(tmp_path / "reference.py"), {}, None, "cpu", 42, "train", settings.draws)
    torch.manual_seed(42)
    for trial, seed in enumerate([torch.randint(0, 2**32 - 1, (1,)).item() for _ in range(5)]):
        (ours,) = setup.make_inputs(setup.load_reference(), 42 + trial)
        assert torch.equal(ours, torch.rand(8, 300, generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_api_returns_kernelbenchs_fields_from_warm_processes(tmp_path, device):
    script = f"""
    import json, os, re, subprocess
    from harness.compat.kernelbench import eval_kernel_against_ref

    def call(source):
        found = eval_kernel_against_ref({REFERENCE!r}, source, 42, 2, 10, True, device={device!r})
        stats = subprocess.run("cat /proc/[0-9]*/stat", shell=True, capture_output=True, text=True).stdout
        children = re.findall(rf"(?m)^(\\d+) .python\\S* . {{os.getpid()}} ", stats)
        print(json.dumps(found.model_dump() | {{"children": sorted(children)}}), flush=True)

    for source in {[model("x + 1"), model("x + 2"), "oops =", model("x.missing")]!r}:
        call(source)
    if not os.fork():
        raise SystemExit
    os.wait()
    call({model("1 + x")!r})
    """
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(CHECKOUT), *sys.path[1:]])}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    right, wrong, broken, raising, _ = found = list(map(json.loads, done.stdout.splitlines()))
    verdicts = [(each["compiled"], each["correctness"]) for each in found]
    assert verdicts == [(True, True), (True, False), (False, False), (True, False), (True, True)]
    assert (
        right["runtime"]
        == right["runtime_stats"]["mean"]
        == right["metadata"]["kernelgauge"]["time_us"] / 1e3
    )
    assert (wrong["runtime"], "correctness_issue" in wrong["metadata"]) == (-1, True)
    assert "compilation_error" in broken["metadata"] and "missing" in raising["metadata"]["runtime_error"]
    assert right["children"] and all(each["children"] == right["children"] for each in found)
    assert not [pid for pid in right["children"] if os.path.exists(f"/proc/{pid}")]
