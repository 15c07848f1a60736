"""The command line and `evaluate`, as a user meets them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness import Result, Status, UsageError
from harness.cli.evaluation import exit_code

RUN = Path(__file__).parents[2] / "run.py"
REFERENCE = """
import torch
size = 16
class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2
def get_inputs():
    return [torch.randn(size)]
def get_init_inputs():
    return []
"""
RIGHT = """
import torch
import triton
import triton.language as tl
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        print("chatter")
        y = torch.empty_like(x)
        double[(1,)](x, y, x.numel(), BLOCK=64)
        return y
"""
WRONG = RIGHT.replace("* 2", "* 3")
# Reading a value ends the build stage's dry run, so this stalls only once it is judged.
ENDLESS = RIGHT.replace('print("chatter")', '__import__("time").sleep(3600 + x[0].item())')


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """The current folder: a workspace with one problem and one right solution."""
    root = tmp_path / "my workspace"
    write(root / "problems/double/reference.py", REFERENCE)
    write(root / "solutions/double/right.py", RIGHT)
    write(root / "configs/default.yaml", "device: cpu\ntrials: 1\n")
    monkeypatch.chdir(root)
    return root


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def cli(*args, python=(), cwd=None):
    command = [sys.executable, *python, str(RUN), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def statuses(text):
    return sorted((row["solution"], row["status"]) for row in map(json.loads, text.splitlines()))


def record(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize("args", [["--help"], ["run", "--help"], ["--version"], ["list"], ["cache"]])
def test_light_commands_import_neither_torch_nor_the_engine(args):
    done = cli(*args, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout and "click" in imported
    assert not imported & {"torch", "triton", "numpy", "harness.evaluator"}


def test_list_shows_cases_and_back_ends_and_warns_of_orphans(root):
    write(root / "problems/double/problem.yaml", "shapes: [{size: 8}, {size: 32}]")
    write(root / "solutions/duoble/lost.py", RIGHT)
    done = cli("list", "--json")
    problem = json.loads(done.stdout)
    assert problem["cases"] == ["8", "32"]
    assert [(each["name"], each["backend"]) for each in problem["solutions"]] == [("right", "triton")]
    assert "solutions/duoble is left out" in done.stderr


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["duoble"], "Did you mean 'double'?"),
        (["docter"], "the command 'doctor'"),
        (["--root", ".", "list"], "goes before any option"),
        (["--seed", "many"], "--seed"),
        (["--timeout", "nan"], "--timeout"),
        (["-j", "0"], "whole number"),
        (["--device", "tpu"], "cuda:N"),
        (["--device", "cuda:99"], "GPUs"),
        (["--config", "defualt"], "Did you mean 'default'?"),
        (["--baseline", "none"], "no baseline 'none'"),
        (["--root", "nowhere"], "not a folder"),
        (["--resume"], "no run to resume"),
        (["-o", "configs/default.yaml"], "not a folder"),
        (["check", "double"], "at least one candidate"),
        (["check", "gone.py", "solutions/double"], "gone.py"),
        (["check", "double", "gone.py"], "does not exist"),
        (["list", "duoble"], "Did you mean 'double'?"),
        (["init", "configs/default.yaml"], "Cannot write"),
    ],
)
def test_bad_usage_exits_with_2_and_leaves_no_run(root, args, told):
    done = cli(*args)
    assert (done.returncode, done.stdout) == (2, "")
    assert told in done.stderr and "Traceback" not in done.stderr
    assert not list(root.glob("results/*"))


@pytest.mark.parametrize(
    ("rows", "code"),
    [
        (["pass", "built", "skipped"], 0),
        (["pass", "torch_only"], 1),
        (["problem_error", "crash"], 2),
        (["problem_error", "harness_error", "crash"], 3),
    ],
)
def test_the_gravest_row_sets_the_exit_code(rows, code):
    assert exit_code(Result("p", "s", "c", "cpp", "cpu", Status(status)) for status in rows) == code


@pytest.mark.slow
def test_a_bare_run_prints_a_table_and_keeps_a_run_folder(root):
    done = cli()
    assert done.returncode == 0, done.stderr
    assert "right" in done.stdout and "[1/1] double/right" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr and "chatter" not in done.stdout + done.stderr
    (folder,) = (root / "results").iterdir()
    assert record(folder)["state"] == "finished"
    assert f"Report: results/{folder.name}/report.html" in done.stderr
    assert '"right"' in (folder / "report.html").read_text()
    again = cli("-o", folder)
    assert again.returncode == 2 and "--resume" in again.stderr


@pytest.mark.slow
def test_resume_redoes_only_what_changed_with_the_recorded_settings(root, tmp_path):
    write(root / "solutions/double/edited.py", WRONG)
    write(root / "solutions/double/unnamed.py", WRONG)
    out = tmp_path / "out"
    first = cli("--json", "double/right", "solutions/double/edited.py", "--seed", 7, "-o", out)
    assert first.returncode == 1, first.stderr
    assert statuses(first.stdout) == [("edited", "incorrect"), ("right", "pass")]

    refused = cli("--resume", "-o", out, "--seed", 8)
    assert refused.returncode == 2 and "seed 7, not 8" in refused.stderr

    write(root / "solutions/double/edited.py", RIGHT)
    second = cli("--resume", "-o", out, "--json", "-j", 1, cwd=tmp_path)
    assert second.returncode == 0 and "1 already done" in second.stderr
    expected = [("edited", "pass"), ("right", "pass")]
    assert statuses(second.stdout) == statuses((out / "results.jsonl").read_text()) == expected
    assert record(out)["settings"]["seed"] == 7


@pytest.mark.slow
def test_resume_follows_problem_yaml(root):
    write(root / "problems/double/problem.yaml", "seed: 5\nshapes: [{size: 8}]")
    assert cli().returncode == 0
    assert "seed 5, not 42" in cli("--resume", "--seed", 42).stderr
    write(root / "problems/double/problem.yaml", "seed: 5\nshapes: [{size: 32}]")
    assert json.loads(cli("--resume", "--json").stdout)["case"] == "32"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_run_shows_its_rows_and_resumes(root, stop):
    write(root / "solutions/double/slow.py", ENDLESS)
    command = [sys.executable, str(RUN), "--timeout", "120", "-j", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        # Not the first line with its name, which may say that it is still being judged.
        next(line for line in process.stderr if line.startswith("[1/2]") and "double/right" in line)
        process.send_signal(stop)
        table, rest = process.communicate()
    (folder,) = (root / "results").iterdir()
    assert process.returncode == 130 and record(folder)["state"] == "interrupted"
    assert "right" in table and f"--resume -o results/{folder.name}" in rest
    assert "its state is <b>interrupted</b>" in (folder / "report.html").read_text()

    write(root / "solutions/double/slow.py", RIGHT)
    assert statuses(cli("--resume", "--json").stdout) == [("right", "pass"), ("slow", "pass")]


@pytest.mark.slow
def test_a_report_that_cannot_be_written_only_warns(root):
    theirs = root / "out/report.html"  # it comes while the run goes on
    reference = next(root.glob("problems/*/reference.py"))
    write_it = (
        f"try:\n    open({str(theirs)!r}, 'w').write('mine')\nexcept OSError:\n    pass  # in a worker\n"
    )
    reference.write_text(write_it + reference.read_text())
    (root / "free.yaml").write_text("confine_judge: false\ntiming: false\nallow_torch_only: true\n")
    done = cli("-o", "out", "--config", "free.yaml")
    assert theirs.read_text() == "mine"
    assert done.returncode == 0 and record(root / "out")["state"] == "finished"
    assert "warning: report.html was not written" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_reader_that_leaves_does_not_stop_the_run(root):
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run([sys.executable, str(RUN), "--json", "-o", "out"], stdout=write_end)
    os.close(write_end)
    assert done.returncode == 0 and record(root / "out")["state"] == "finished"


@pytest.mark.slow
def test_check_takes_loose_files_and_writes_to_the_cache(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE", str(tmp_path / "cache"))
    write(tmp_path / "loose/ref.py", REFERENCE)
    write(tmp_path / "loose/mine.py", WRONG)
    done = cli("check", "ref.py", "mine.py", "--device", "cpu", "--json", cwd=tmp_path / "loose")
    assert (done.returncode, statuses(done.stdout)) == (1, [("mine", "incorrect")])
    assert len(list(tmp_path.glob("cache/checks/*/run.json"))) == 1
    assert sorted(path.name for path in (tmp_path / "loose").iterdir()) == ["mine.py", "ref.py"]
    assert cli("check", "--resume", "--json").stdout == done.stdout
    assert json.loads(cli("cache", "clear", "--json").stdout)["entries"] == 0
    assert len(list(tmp_path.glob("cache/checks/*/run.json"))) == 1


@pytest.mark.slow
def test_doctor_says_what_the_machine_does_with_each_kind_of_solution():
    done = cli("doctor")
    assert done.returncode == 0, done.stderr
    assert "torch" in done.stdout and "Triton's interpreter" in done.stdout


def test_init_copies_the_bundled_files_and_overwrites_none(tmp_path):
    write(tmp_path / "new/configs/default.yaml", "seed: 1\n")
    assert "kept 1" in cli("init", tmp_path / "new").stdout
    assert (tmp_path / "new/configs/default.yaml").read_text() == "seed: 1\n"
    assert "softmax" in cli("list", "--root", tmp_path / "new").stdout
    assert "Copied 0 of" in cli("init", tmp_path / "new").stdout


@pytest.mark.slow
def test_evaluate_takes_a_name_or_paths_and_prints_nothing(root, capfd):
    assert [(r.solution, r.status) for r in harness.evaluate("double")] == [("right", Status.PASS)]
    write(root / "mine.py", WRONG)
    (result,) = harness.evaluate(root / "problems/double/reference.py", "mine.py", output="out", seed=3)
    assert result.status is Status.INCORRECT and record(root / "out")["settings"]["seed"] == 3
    assert capfd.readouterr() == ("", "") and not (root / "results").exists()


@pytest.mark.parametrize(
    ("args", "settings", "told"),
    [
        (["double"], {"sed": 1}, "Did you mean 'seed'"),
        (["duoble"], {}, "Did you mean 'double'"),
        (["double", []], {}, "empty list"),
        (["problems/double/reference.py"], {}, "no solutions"),
    ],
)
def test_evaluate_refuses_bad_arguments(args, settings, told):
    with pytest.raises(UsageError, match=told):
        harness.evaluate(*args, **settings)
