import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Result, Status, UsageError
from harness.core.reads import UNSETTLED, stamp
from harness.core.records import Candidate, Problem
from harness.core.settings import Settings
from harness.results.load import read_results
from harness.results.run_folder import RunFolder, dated_runs, new_dated_folder, prune


def row(solution, status=Status.PASS, source_hash="s"):
    return Result("p", solution, "default", "cpp", "cpu", status, source_hash=source_hash, problem_hash="h")


def candidate(name, problem_hash="h", folder="/solutions"):
    return Candidate(
        Problem("p", Path("/reference.py"), (), Settings(), problem_hash), name, Path(folder, name)
    )


def finished_run(path, *rows, reads=None):
    folder = RunFolder.create(path, {"name": "check"}, {"seed": 1})
    for each in rows:
        folder.append_reads(candidate(each.solution), each, (reads or {}).get(each.solution, {}), {})
        folder.append(each)
    folder.close("finished")
    return folder


def stored(path):
    """The rows on disk, which both files must agree on."""
    rows = [Result.from_dict(json.loads(line)) for line in (path / "results.jsonl").read_text().splitlines()]
    assert read_results(path / "results.csv") == rows
    return rows


def in_another_process(path, code):
    prelude = (
        "import os, pathlib, resource, sys\n"
        "from harness import MachineError, Result\n"
        "from harness.results.run_folder import RunFolder\n"
        "folder = RunFolder.create(pathlib.Path(sys.argv[1]), {}, {})\n"
    )
    command = [sys.executable, "-c", prelude + code, str(path)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_rows_are_on_disk_as_they_come(tmp_path):
    folder = RunFolder.create(tmp_path, {"name": "run"}, {"seed": 1})
    folder.write_environment({"torch": "2.11"})
    folder.append(row("a"))
    assert stored(tmp_path) == [row("a")]
    assert json.loads((tmp_path / "run.json").read_text())["state"] == "running"
    folder.close("finished")
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["format_version"], record["state"], record["settings"]) == (1, "finished", {"seed": 1})
    assert record["environment"] == {"torch": "2.11"}
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "results.jsonl", "results.csv"}


def test_a_run_is_never_overwritten(tmp_path):
    finished_run(tmp_path, row("a"))
    with pytest.raises(UsageError, match="--resume"):
        RunFolder.create(tmp_path, {}, {})
    assert stored(tmp_path) == [row("a")]


def test_a_strangers_csv_is_never_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(UsageError, match=r"already holds a results\.csv"):
        RunFolder.create(tmp_path, {}, {})
    with pytest.raises(UsageError, match="not a folder"):
        RunFolder.create(tmp_path / "results.csv", {}, {})
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_second_writer_is_refused(tmp_path):
    first = RunFolder.create(tmp_path, {}, {})
    for _ in range(2):
        with pytest.raises(UsageError, match="Another run is writing"):
            RunFolder.resume(tmp_path)
    first.close("interrupted")


def test_a_killed_run_with_a_torn_line_resumes(tmp_path):
    code = "folder.append(Result('p', 'a', 'c', 'cpp', 'cpu', 'pass')); os.kill(os.getpid(), 9)"
    assert in_another_process(tmp_path, code).returncode == -signal.SIGKILL
    for name, torn in (("results.jsonl", '{"problem": "p", "solu'), ("results.csv", 'p,"b')):
        with (tmp_path / name).open("a") as file:
            file.write(torn)
    folder = RunFolder.resume(tmp_path)
    folder.append(row("b"))
    folder.close("finished")
    assert [each.solution for each in stored(tmp_path)] == ["a", "b"]


def test_damage_before_the_last_line_is_reported_and_left_alone(tmp_path):
    finished_run(tmp_path, row("a"))
    damaged = "oops\n" + (tmp_path / "results.jsonl").read_text()
    (tmp_path / "results.jsonl").write_text(damaged)
    with pytest.raises(UsageError, match=r"results\.jsonl:1 is not a result"):
        RunFolder.resume(tmp_path)
    assert (tmp_path / "results.jsonl").read_text() == damaged


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 99}'])
def test_an_unreadable_record_is_refused(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match=r"run\.json"):
        RunFolder.resume(tmp_path)


def test_stale_rows_are_redone_and_superseded(tmp_path):
    finished_run(tmp_path, row("a", Status.CRASH), row("b", Status.HARNESS_ERROR), row("c"))
    folder = RunFolder.resume(tmp_path)
    assert folder.is_done(candidate("a"), "default", "s")
    assert not folder.is_done(candidate("a"), "default", "edited")
    assert not folder.is_done(candidate("a", problem_hash="edited"), "default", "s")
    assert not folder.is_done(candidate("a", folder="/copy"), "default", "s")
    assert not folder.is_done(candidate("b"), "default", "s")
    assert not folder.is_done(candidate("new"), "default", "s")
    folder.append(row("a", source_hash="edited"))
    folder.append(row("b"))
    expected = [row("c"), row("a", source_hash="edited"), row("b")]
    assert list(folder.results()) == expected
    folder.close("finished")
    assert stored(tmp_path) == list(folder.results()) == expected


def standing(path, names):
    folder = RunFolder.resume(path)
    folder.close("finished")
    return "".join(name for name in names if folder.is_done(candidate(name), "default", "s"))


def test_a_row_stands_while_its_files_are_as_they_were(tmp_path, monkeypatch):
    shared, own, missing = (tmp_path / name for name in ("shared", "own", "missing"))
    shared.write_text("1")
    own.write_text("1")
    paths = {"a": [shared], "b": [shared, own], "c": [missing], "d": []}
    reads = {name: {str(path): stamp(str(path)) for path in paths[name]} for name in paths}
    finished_run(tmp_path / "out", *map(row, "abcde"), reads=reads | {"e": {str(own): UNSETTLED}})
    assert standing(tmp_path / "out", "abcde") == "abcd"
    own.write_text("2")
    missing.touch()
    assert standing(tmp_path / "out", "abcde") == "ad"
    monkeypatch.setenv("CPATH", "/another")
    assert standing(tmp_path / "out", "abcde") == ""


@pytest.mark.parametrize(
    "name", ["TRITON_X", "CUTLASS_DIR", "NVCC_APPEND_FLAGS", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"]
)
def test_a_row_stands_only_with_the_same_variables_of_kernel_languages(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "private")
    finished_run(tmp_path, row("a"), reads={"a": {}})
    assert standing(tmp_path, "a") == "a"
    assert not any("private" in file.read_text() for file in tmp_path.glob("*.*"))
    monkeypatch.setenv(name, "other")
    assert standing(tmp_path, "a") == ""
    monkeypatch.delenv(name)
    assert standing(tmp_path, "a") == ""


def test_variables_without_effect_leave_a_row_standing(tmp_path, monkeypatch):
    finished_run(tmp_path, row("a"), reads={"a": {}})
    for name in (
        *("SHLVL", "SSH_AUTH_SOCK", "LANG", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY"),
        *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_API_KEY"),
    ):
        monkeypatch.setenv(name, "other")
    assert standing(tmp_path, "a") == "a"


def test_a_kill_never_pairs_a_row_with_anothers_record(tmp_path):
    finished_run(tmp_path, row("a"), row("b"), reads={"a": {"/gone": "1"}})
    folder = RunFolder.resume(tmp_path)
    folder.append_reads(candidate("a"), row("a", Status.INCORRECT), {}, {})  # and the row never follows
    folder.release()
    with (tmp_path / "reads.jsonl").open("a") as file:
        file.write('{"row":"1","origin":"2","files":[["/torn","3"]]}')
    folder = RunFolder.resume(tmp_path)
    folder.append_reads(candidate("c"), row("c"), {"/gone": "absent"}, {"/other": "absent"})
    folder.append(row("c"))
    folder.release()
    assert standing(tmp_path, "abc") == "bc"


def test_files_that_many_rows_read_are_written_once(tmp_path):
    headers = {f"/include/{number}.h": "absent" for number in range(100)}
    names = [str(number) for number in range(200)]
    finished_run(tmp_path, *map(row, names), reads=dict.fromkeys(names, headers))
    assert (tmp_path / "reads.jsonl").stat().st_size < 100 * len(names)
    assert standing(tmp_path, names) == "".join(names)


def test_rows_from_another_gpu_are_not_mixed_in(tmp_path):
    folder = RunFolder.create(tmp_path, {}, {})
    folder.write_environment({"gpu": {"name": "H100", "uuid": "one"}})
    folder.append(row("a"))
    folder.write_environment({"gpu": {"name": "H100", "uuid": "two"}})
    with pytest.raises(UsageError, match="H100, and this is A100"):
        folder.write_environment({"gpu": {"name": "A100"}})
    folder.close("failed")


def test_rows_from_another_version_of_a_language_are_not_mixed_in(tmp_path):
    folder = RunFolder.create(tmp_path, {}, {})
    folder.write_environment({"kernelgauge": "0.1.0", "helion": "1.2", "triton": None, "cores": 2})
    folder.append(row("a"))
    folder.write_environment({"kernelgauge": "0.2.0", "helion": "1.2", "triton": "3.6.0", "cores": 4})
    with pytest.raises(UsageError, match=r"helion 1\.2, and this is 1\.3"):
        folder.write_environment({"helion": "1.3", "triton": "3.6.0"})
    folder.close("failed")


def test_a_failed_write_leaves_whole_rows(tmp_path):
    # A file size limit cuts a write short in the way a full disk does.
    code = (
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))\n"
        "try:\n"
        "    for n in range(100): folder.append(Result('p', str(n), 'c', 'cpp', 'cpu', 'pass'))\n"
        "except MachineError as error:\n"
        "    print(n, error)\n"
    )
    count, _, message = in_another_process(tmp_path, code).stdout.partition(" ")
    assert "results.jsonl" in message and "--resume" in message
    assert len(stored(tmp_path)) == int(count) > 0


def test_appends_from_threads_do_not_interleave(tmp_path):
    folder = RunFolder.create(tmp_path, {}, {})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(folder.append, (row(str(n)) for n in range(200))))
    assert len(list(folder.results())) == len(stored(tmp_path)) == 200
    folder.close("finished")


def test_logs_stay_inside_the_run_and_apart(tmp_path):
    folder = RunFolder.create(tmp_path, {}, {})
    names = ["a_b", "a/b", "a b", "../../x", "..", "", "é" * 300, "é" * 301, "\udcff"]
    logs = [folder.write_log("..", name, "text \udcff") for name in names]
    assert len(set(logs)) == len(names)
    assert all((tmp_path / log).resolve().parents[1] == tmp_path / "logs" for log in logs)
    assert folder.write_log("p", "s", "one ") == folder.write_log("p", "s", "two") == "logs/p/s.log"
    assert (tmp_path / "logs/p/s.log").read_text() == "one two"
    folder.close("finished")


def test_pruning_keeps_the_newest_the_busy_and_the_named(tmp_path):
    finished_run(tmp_path / "example")
    busy = RunFolder.create(new_dated_folder(tmp_path), {"name": "check"}, {})
    paths = [finished_run(new_dated_folder(tmp_path)).path for _ in range(12)]
    prune(tmp_path, keep=3)
    assert dated_runs(tmp_path) == [busy.path, *paths[-3:]]
    assert (tmp_path / "example/run.json").exists()
    busy.close("finished")
