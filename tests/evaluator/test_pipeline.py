"""The whole pipeline through the command line, on the CPU."""

import contextlib
import csv
import json
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from scenarios import (
    CUDA,
    FIVE,
    PATIENCE_S,
    REFERENCE,
    Run,
    assert_five_right_rows,
    command,
    descendants,
    eventually,
    line_of,
    living_parents,
    run,
    stored_rows,
    triton_candidate,
    write_problem,
)

from harness.system.child_log import LOG_HEAD_BYTES, LOG_TAIL_BYTES

CPU = ("--device", "cpu")

UNRULY = {
    "exits": triton_candidate(in_forward="os._exit(0)"),
    "raises": triton_candidate(in_forward="raise ValueError('no such luck')"),
    "daemon": triton_candidate(
        in_forward="""
        daemon = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        print("daemon", daemon.pid, flush=True)
        """
    ),
    "chatty": triton_candidate(in_forward="print('first words', 'x' * 5_000_000, 'last words', flush=True)"),
    "libdevice": triton_candidate(in_kernel="tl.extra.cuda.libdevice.tanh(tl.load(x))"),
}

MIXED_REFERENCE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, counts, keep, scale, shift):
        kept = torch.where(keep, counts + shift, 0)
        return kept, {"scaled": [kept * scale], "odd": kept % 2 == 1}


def get_inputs():
    return [torch.randint(0, 100, (64,)), torch.rand(64) > 0.5, 0.5, 3]


def get_init_inputs():
    return []
"""

MIXED = """\
import torch
import triton
import triton.language as tl


@triton.jit
def mixed(counts, keep, scale, shift, kept, scaled, odd):
    at = tl.arange(0, 64)
    value = tl.where(tl.load(keep + at), tl.load(counts + at) + shift, 0)
    tl.store(kept + at, value)
    tl.store(scaled + at, value.to(tl.float32) * scale)
    tl.store(odd + at, value % 2 != 0)


class ModelNew(torch.nn.Module):
    def forward(self, counts, keep, scale, shift):
        kept, odd = torch.empty_like(counts), torch.empty_like(keep)
        scaled = torch.empty(64, device="cuda")
        mixed[(1,)](counts, keep, scale, shift, kept, scaled, odd)
        return kept, {"scaled": [scaled], "odd": odd}
"""


@contextlib.contextmanager
def started(root: Path) -> Iterator[subprocess.Popen[str]]:
    # These candidates signal through files, which confinement would forbid.
    (root / "open.yaml").write_text("confine: false\n")
    with subprocess.Popen(
        command(root, *CPU, "--config", "open.yaml"),
        cwd=root,
        stdout=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore SIGINT, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as supervisor:
        try:
            yield supervisor
        finally:
            supervisor.kill()


@pytest.fixture(scope="module")
def five(tmp_path_factory: pytest.TempPathFactory) -> Run:
    root = tmp_path_factory.mktemp("five")
    write_problem(root, FIVE)
    return run(root, *CPU, "--timeout", "15")


@pytest.fixture(scope="module")
def assorted(tmp_path_factory: pytest.TempPathFactory) -> Run:
    root = tmp_path_factory.mktemp("assorted")
    write_problem(root, UNRULY)
    solutions = {
        "mixed_right": MIXED,
        "mixed_wrong_leaf": MIXED.replace("% 2 != 0", "% 2 == 0"),
        "mixed_wrong_structure": MIXED.replace("[scaled]", "[scaled, scaled]"),
    }
    write_problem(root, solutions, MIXED_REFERENCE, "mixed")
    return run(root, *CPU)


def test_each_kind_of_failure_costs_one_row(five: Run) -> None:
    assert_five_right_rows(five)


def test_an_interpreted_kernel_is_checked_but_not_timed(five: Run) -> None:
    good = five.rows["e_good"]
    assert good["backend"] == "triton"
    assert good["max_abs_error"] < 1e-6
    assert (good["time_us"], good["speedup"]) == (None, None)


def test_the_run_folder_holds_what_was_printed(five: Run) -> None:
    assert {row["solution"]: row for row in stored_rows(five.folder)} == five.rows
    with (five.folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["solution"]: row["status"] for row in csv.DictReader(file)} == five.statuses
    assert "torch" in (five.folder / "run.json").read_text()


@pytest.mark.slow
def test_exiting_with_zero_is_a_crash(assorted: Run) -> None:
    assert assorted.statuses["exits"] == "crash"
    assert "code 0" in assorted.rows["exits"]["message"]


def test_an_exception_is_reported_with_its_line(assorted: Run) -> None:
    row = assorted.rows["raises"]
    assert (row["status"], row["line"]) == ("runtime_error", line_of("no such luck", UNRULY["raises"]))
    assert "no such luck" in row["message"]


def test_a_daemon_left_behind_is_killed(assorted: Run) -> None:
    lines = assorted.log("daemon").splitlines()
    daemons = {int(line.split()[1]) for line in lines if line.startswith("daemon ")}
    assert daemons
    assert not daemons & living_parents().keys()


def test_a_long_log_keeps_its_start_and_its_end(assorted: Run) -> None:
    log = assorted.log("chatty")
    assert assorted.statuses["chatty"] == "pass"
    assert len(log) < 3 * (LOG_HEAD_BYTES + LOG_TAIL_BYTES)  # each stage has its own cap
    assert log.index("first words") < log.index("bytes left out") < log.rindex("last words")


def test_what_the_interpreter_lacks_is_not_the_candidates_fault(assorted: Run) -> None:
    assert assorted.statuses["libdevice"] in ("built", "skipped")
    assert "libdevice" in assorted.rows["libdevice"]["message"]


def test_nested_outputs_from_integer_boolean_and_scalar_inputs(assorted: Run) -> None:
    assert assorted.statuses["mixed_right"] == "pass"
    assert assorted.statuses["mixed_wrong_structure"] == "incorrect"
    assert assorted.statuses["mixed_wrong_leaf"] == "incorrect"
    assert "odd" in assorted.rows["mixed_wrong_leaf"]["message"]


@pytest.mark.slow
def test_a_broken_reference_is_not_the_candidates_fault(tmp_path: Path) -> None:
    write_problem(tmp_path, {"unlucky": triton_candidate()}, REFERENCE.replace("x + 1", "x + typo"), "broken")
    write_problem(tmp_path, {"good": triton_candidate()})
    done = run(tmp_path, *CPU)
    assert done.statuses == {"unlucky": "problem_error", "good": "pass"}
    assert "typo" in done.rows["unlucky"]["message"]
    assert done.code == 2


@pytest.mark.slow
def test_ctrl_c_keeps_finished_rows_and_resume_does_the_rest(tmp_path: Path) -> None:
    first, waiting, go = tmp_path / "first", tmp_path / "waiting", tmp_path / "go"
    # Whichever is judged first goes through, and the others wait. os.access leaves no record of a read.
    gated = """
        if not x.is_meta and not os.access({first!r}, os.F_OK):
            os.mkdir({first!r})
            os.mkdir({first!r} + "/" + {name!r})
        while not (x.is_meta or os.access({first!r} + "/" + {name!r}, os.F_OK) or os.access({go!r}, os.F_OK)):
            pathlib.Path({waiting!r}).touch()
            time.sleep(0.05)
    """
    paths = {"first": str(first), "waiting": str(waiting), "go": str(go)}
    write_problem(tmp_path, {n: triton_candidate(in_forward=gated.format(name=n, **paths)) for n in "abc"})
    with started(tmp_path) as supervisor:
        assert supervisor.stdout
        finished = json.loads(supervisor.stdout.readline())
        assert eventually(lambda: waiting.exists() or supervisor.poll() is not None)
        family = descendants(supervisor.pid)
        supervisor.send_signal(signal.SIGINT)
        assert supervisor.wait(PATIENCE_S) == 130
    assert not family & living_parents().keys()
    assert stored_rows(tmp_path / "out") == [finished]

    go.touch()
    assert run(tmp_path, *CPU, "--resume").code == 0
    rows = stored_rows(tmp_path / "out")
    assert rows[0] == finished
    assert sorted((row["solution"], row["status"]) for row in rows) == [(name, "pass") for name in "abc"]


@pytest.mark.slow
def test_killing_the_supervisor_leaves_no_process(tmp_path: Path) -> None:
    ready = tmp_path / "ready"
    stuck = f"""
        subprocess.Popen(["sleep", "3600"], start_new_session=True)
        pathlib.Path({str(ready)!r}).touch()
        time.sleep(3600)
    """
    write_problem(tmp_path, {"stuck": triton_candidate(in_forward=stuck)})
    with started(tmp_path) as supervisor:
        assert eventually(lambda: ready.exists() or supervisor.poll() is not None)
        family = descendants(supervisor.pid)
        supervisor.kill()
    assert len(family) >= 3  # at least a fork server, the worker and its daemon
    assert eventually(lambda: not family & living_parents().keys(), patience_s=60)


@pytest.mark.nvcc
@pytest.mark.slow
def test_cuda_is_built_without_a_gpu_and_only_once(tmp_path: Path) -> None:
    # The comment keeps this source apart from other tests' in the shared cache.
    write_problem(tmp_path, {"cuda": CUDA.replace("1.0f;", "1.0f;  // built once")})
    first, second = (run(tmp_path, output=name, CUDA_VISIBLE_DEVICES="") for name in ("first", "second"))
    for done in (first, second):
        assert (done.code, done.statuses) == (0, {"cuda": "built"})
        assert (done.rows["cuda"]["backend"], done.rows["cuda"]["time_us"]) == ("cuda", None)
    assert first.rows["cuda"]["build_path"] in ("fast", "stock")
    assert second.rows["cuda"]["build_path"] == "cached"


def test_cuda_is_skipped_without_nvcc(tmp_path: Path) -> None:
    write_problem(tmp_path, {"cuda": CUDA})
    (tmp_path / "empty").mkdir()
    done = run(tmp_path, *CPU, CUDA_HOME=str(tmp_path / "empty"))
    assert (done.code, done.statuses) == (0, {"cuda": "skipped"})
    assert "nvcc" in done.rows["cuda"]["message"]
    assert "install" in done.rows["cuda"]["message"]


@pytest.mark.nvcc
@pytest.mark.slow
def test_built_hides_no_error_that_needs_no_gpu(tmp_path: Path) -> None:
    head, _, tail = CUDA.replace("1.0f", "typo").partition("extension = ")
    build, _, model = tail.partition("\n\n\n")
    caught = f"{head}try:\n    extension = {build}\nexcept Exception:\n    pass\n\n{model}"
    write_problem(tmp_path, {"caught": caught, "unknown_name": CUDA.replace("add_one(x)", "add_one(z)")})
    write_problem(tmp_path, {"right": CUDA}, "def f(:", "broken")
    done = run(tmp_path, "--device", "cpu")
    assert done.statuses == {
        "caught": "compile_error",
        "unknown_name": "runtime_error",
        "right": "problem_error",
    }
    assert done.rows["caught"]["line"] == line_of("typo", caught)


@pytest.mark.slow
def test_a_helper_module_counts_as_part_of_its_solution(tmp_path: Path) -> None:
    write_problem(tmp_path, {"thin": "from _kernel import ModelNew", "_kernel": triton_candidate(block=256)})
    first = run(tmp_path, "--device", "cpu").rows["thin"]
    assert (first["backend"], first["status"]) == ("triton", "incorrect")
    (tmp_path / "solutions/tiny/_kernel.py").write_text(triton_candidate())
    assert run(tmp_path, "--device", "cpu", "--resume").statuses == {"thin": "pass"}


@pytest.mark.slow
def test_any_problem_has_a_compiled_and_a_scripted_baseline(tmp_path, monkeypatch):
    # Inductor would spend most of the time on trying instruction sets, and on headers that it uses once.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    write_problem(tmp_path, {"broken": "oops ="})
    done = run(tmp_path, "--device", "cpu", "--baseline", "compile", "--baseline", "jit", "--timeout", "600")
    for name in ("baseline:compile", "baseline:jit"):
        assert (done.rows[name]["role"], done.rows[name]["speedup"] is not None) == ("baseline", True)
