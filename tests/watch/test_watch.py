"""`watch`, as a real process whose files are saved under it."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from click.testing import CliRunner
from scenarios import CHECKOUT, PATIENCE_S, Row, eventually, stored_rows

from harness.cli import main
from harness.core.result import Result, Status
from harness.formats.helpers import read_solution
from harness.system import daemon
from harness.system.gpu_lock import GpuLock
from harness.system.gpus import choose_gpu
from harness.watch.history import History, Save

pytestmark = pytest.mark.slow


class Watching:
    def __init__(self, folder: Path, *arguments: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, str(CHECKOUT / "run.py"), "watch", *arguments, "--json", "-o", "out"],
            cwd=folder,
            env=os.environ | {"KERNELGAUGE_TEST_MARK": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._out, self._err = map(self._lines, (self.process.stdout, self.process.stderr))

    @staticmethod
    def _lines(stream: Any) -> "queue.Queue[str]":
        lines: queue.Queue[str] = queue.Queue()
        threading.Thread(target=lambda: [*map(lines.put, stream), lines.put("")], daemon=True).start()
        return lines

    def verdict(self) -> list[Row]:
        rows = [json.loads(self._out.get(timeout=PATIENCE_S))]
        return rows + [json.loads(self._out.get(timeout=PATIENCE_S)) for _ in range(rows[0]["save_rows"] - 1)]

    def hear(self, words: str) -> None:
        while words not in (line := self._err.get(timeout=PATIENCE_S)):
            assert line, f"watch ended without saying '{words}'"


@contextlib.contextmanager
def watching(folder: Path, *arguments: str) -> Iterator[Watching]:
    watch = Watching(folder, *arguments)
    try:
        yield watch
        watch.process.send_signal(signal.SIGINT)
        assert watch.process.wait(PATIENCE_S) == 130
        daemons = {each.pid for each in daemon.running()}
        assert eventually(lambda: processes_of(folder) <= daemons, 30)
    finally:
        watch.process.kill()
        watch.process.wait()


def processes_of(folder: Path) -> set[int]:
    found = set()
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"KERNELGAUGE_TEST_MARK={folder}\0".encode() in path.read_bytes():
                found.add(int(path.parent.name))
    return found


def start(folder: Path, backend: str) -> Path:
    for arguments in (["problem", "p"], ["solution", "p", "mine", "--backend", backend]):
        assert CliRunner().invoke(main, ["new", *arguments, "--root", str(folder)]).exit_code == 0
    return folder / "solutions/p/mine.py"


def test_each_kind_of_save(tmp_path: Path) -> None:
    path = start(tmp_path, "cpp")
    first = path.read_text()
    (tmp_path / "few.yaml").write_text("trials: 1\nmin_rounds: 3\nmax_rounds: 3\ntimeout: 3600")
    with watching(tmp_path, "p/mine", "--case", "37x301", "--config", "few.yaml") as watch:
        (row,) = watch.verdict()
        assert (row["status"], row["case"], row["best_save"]) == ("pass", "37x301-float32", 1)

        path.unlink()
        watch.hear("is gone")

        path.with_name(".swap").write_text(first.replace("value < 0.0f", "valve < 0.0f"))
        path.with_name(".swap").rename(path)
        (row,) = watch.verdict()
        assert (row["status"], row["save"], row["vs_last"]) == ("compile_error", 2, None)
        assert "valve" in Path(row["save_file"]).read_text().splitlines()[row["line"] - 1]
        assert (
            Path(row["best_file"]).read_text() == (tmp_path / "out/saves/best/mine.py").read_text() == first
        )

        # It would hang for an hour, but for the save that follows.
        path.write_text(first.replace("return starter(x)", "return __import__('time').sleep(3600)"))
        watch.hear("save 3")
        helper = path.with_name("_factor.py")
        helper.write_text("FACTOR = 1")
        path.write_text(
            "from _factor import FACTOR\n" + first.replace("starter(x)\n", "starter(x * FACTOR)\n")
        )
        (row,) = watch.verdict()
        assert (row["status"], row["save"], row["vs_last"]["save"]) == ("pass", 4, 1)

        helper.write_text("FACTOR = 2")
        (row,) = watch.verdict()
        assert row["status"] == "incorrect"
        assert Path(row["save_file"]).with_name(helper.name).read_text() == "FACTOR = 2"

        reference = tmp_path / "problems/p/reference.py"
        scale = reference.with_name("scale.py")
        scale.write_text("SCALE = 2")
        reference.write_text(
            "from scale import SCALE\n" + reference.read_text().replace("(x)", "(x * SCALE)")
        )
        (row,) = watch.verdict()
        assert (row["status"], row["vs_last"], row["best_save"]) == ("pass", None, row["save"])
        scale.write_text("SCALE = 3")
        (row,) = watch.verdict()
        assert (row["status"], row["best_save"]) == ("incorrect", None)

        reference.with_name("problem.yaml").write_text("shapes: [{rows: 1, cols: 2}]")
        watch.hear("has no case '37x301'")
        reference.with_name("problem.yaml").write_text("shapes: [{rows: 37, cols: 301}]")
        assert watch.verdict()[0]["case"] == "37x301"

        data = reference.with_name("scale.txt")
        data.write_text("2")
        scale.write_text(f"SCALE = int(open({str(data)!r}).read())")
        assert watch.verdict()[0]["status"] == "pass"
        data.write_text("3")
        assert watch.verdict()[0]["status"] == "incorrect"

        path.write_text(first.replace("return starter(x)", "return __import__('time').sleep(3600)"))
        watch.hear("save 11")
    assert [row["solution"] for row in stored_rows(tmp_path / "out")][:3] == ["mine@1", "mine@2", "mine@4"]
    assert CliRunner().invoke(main, ["report", str(tmp_path / "out")]).exit_code == 0


def test_what_a_save_really_read_is_followed_and_kept(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    path = start(tmp_path, "cpp")
    header, data, module = tmp_path / "include/floor.h", path.with_name("f.dat"), path.with_name("_late.py")
    header.parent.mkdir()
    monkeypatch.setenv("CPATH", str(header.parent))
    header.write_text("#define FLOOR 0.0f\n")
    data.write_text("1")
    path.with_name("unread.h").write_text("")
    path.with_name(".secret").write_text("secret")
    head = """\
import contextlib, importlib, pathlib
with contextlib.suppress(OSError):
    pathlib.Path(__file__).with_name(".secret").read_text()
FACTOR = int(pathlib.Path(__file__).with_name("f" + ".dat").read_text())
FACTOR *= importlib.import_module("_la" + "te").FACTOR  # and not "unread.h"
"""
    source = path.read_text().replace("value < 0.0f", "value <\n#include <floor.h>\nFLOOR")
    path.write_text(head + source.replace("starter(x)\n", "starter(x * FACTOR)\n"))
    (tmp_path / "few.yaml").write_text("trials: 1\ntiming: false\nstress: false")
    with watching(tmp_path, "p/mine", "--case", "37x301", "--config", "few.yaml") as watch:
        assert watch.verdict()[0]["status"] == "compile_error"
        for number, (file, text, status) in enumerate(
            [
                (module, "FACTOR = 1", "pass"),
                (data, "2", "incorrect"),
                (data, "1", "pass"),
                (header, "#define FLOOR 0.5f\n", "incorrect"),
            ],
            start=2,
        ):
            file.write_text(text)
            assert [(row["save"], row["status"]) for row in watch.verdict()] == [(number, status)]
    kept = {file.name: file.read_text() for file in (tmp_path / "out/saves/3").rglob("*.*") if file.is_file()}
    assert kept == {
        "mine.py": path.read_text(),
        "_late.py": "FACTOR = 1",
        "f.dat": "2",
        "floor.h": "#define FLOOR 0.0f\n",
    }


def test_what_another_program_opened_meanwhile_is_neither_followed_nor_kept(tmp_path, monkeypatch):
    for name in ("work", "project"):
        (tmp_path / name).mkdir()
    path, project = start(tmp_path / "work", "triton"), tmp_path / "project"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(project), os.environ.get("PYTHONPATH", "")]))
    others = [project / "notes.md", project / "other.py", project / "b.dat", path.with_name("watch.log")]
    (project / "far").mkdir()
    others += [tmp_path / "work/problems/p/todo.txt", project / "far/part1_a.bin", project / "far/v3.tab"]
    for file in (
        *others,
        project / "used.dat",
        native := path.with_name("part1_a.bin"),
        path.with_name("v2.tab"),
    ):
        file.write_text("1")
    head = f"""\
import os, subprocess
open({str(project / "used.dat")!r}).close()
assert subprocess.check_output(["cat", f"{{os.path.dirname(__file__)}}/part{{1}}_a.bin"]) == b"1"
subprocess.check_output(["cat", os.path.dirname(__file__) + "/latest.tab"])
"""
    path.with_name("latest.tab").symlink_to("v2.tab")
    path.write_text(head + path.read_text())
    (tmp_path / "work/few.yaml").write_text("trials: 1\ntiming: false\nstress: false")
    editor = ["sh", "-c", 'while sleep 0.02; do for f; do cat "$f"; echo >>"$f"; done; done', "sh", *others]
    with subprocess.Popen(editor, stdout=subprocess.DEVNULL) as editing:
        try:
            with watching(tmp_path / "work", "p/mine", "--case", "37x301", "--config", "few.yaml") as watch:
                assert [(row["save"], row["status"]) for row in watch.verdict()] == [(1, "pass")]
                native.write_text("2")
                assert [(row["save"], row["status"]) for row in watch.verdict()] == [(2, "runtime_error")]
        finally:
            editing.kill()
    kept = sorted(file.name for file in (tmp_path / "work/out/saves/1").rglob("*.*"))
    assert kept == ["mine.py", "part1_a.bin", "used.dat", "v2.tab"]


def test_helpers_in_folders_count_in_the_hash(tmp_path: Path) -> None:
    texts = {
        "mine.py": 'from lib.ops import f\nfrom kit import (\n  a,\n  b,\n)\nHERE / "csrc" / "k.cu", "top.h"',
        "lib/ops.py": "from .deep import *",
        "lib/deep.py": "",
        "kit/__init__.py": "",
        "kit/b.py": "",
        "csrc/k.cu": '#include "k.cuh"',
        "csrc/k.cuh": "",
        "top.h": "",
    }
    for name, text in (texts | {"lib/unused.py": "", "f.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    path = tmp_path / "mine.py"
    for helper in (tmp_path / name for name in texts):
        before = read_solution(path).source_hash
        helper.write_text(helper.read_text() + "\n")
        assert read_solution(path).source_hash != before


@pytest.mark.gpu
def test_on_a_gpu_a_real_change_is_called_and_the_lock_is_free_between_saves(tmp_path: Path) -> None:
    path = start(tmp_path, "triton")
    (tmp_path / "problems/p/problem.yaml").write_text("shapes: [{rows: 4096, cols: 4096}]")
    fast = path.read_text()
    path.write_text(fast.replace("block = 2048", "block = 16"))
    with watching(tmp_path, "problems/p/reference.py", str(path)) as watch:
        assert watch.verdict()[0]["status"] == "pass"
        gpu = choose_gpu("cuda")
        assert gpu
        with GpuLock(gpu.uuid).held():
            path.write_text(
                fast.replace("return starter(x)", "return __import__('time').sleep(x[0, 0].item() + 99)")
            )
        watch.hear("save 2")
        threading.Event().wait(1.5)  # so that the next save most likely finds it in the judge's hands
        path.write_text(fast)
        (row,) = watch.verdict()
        assert (row["vs_best"]["verdict"], row["best_save"]) == ("faster", 3)
        path.write_text(fast + "# the same kernel\n")
        (row,) = watch.verdict()
        assert (row["vs_last"]["verdict"], row["best_save"], row["build_path"]) == ("tie", 3, "cached")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["row_sum"], "follows one"),
        (["row_sum/triton_row", "--case", "64x30"], "has no case '64x30'"),
        (["nowhere.py", "mine.py"], "neither a problem nor a path"),
        (["row_sum", "mine.py"], "does not exist"),
    ],
)
def test_bad_targets_start_nothing(arguments: list[str], words: str, tmp_path: Path) -> None:
    refused = CliRunner().invoke(main, ["watch", *arguments, "-o", str(tmp_path / "out")])
    assert (refused.exit_code, words in refused.stderr, (tmp_path / "out").exists()) == (2, True, False)


def save(number: int, *times_us: float, reference_us: float = 100, noise: float = 1.005, **more: Any) -> Save:
    rows = {}
    for case, us in enumerate(times_us):
        speedup = reference_us / us
        timing = {"speedup": speedup, "speedup_low": speedup / noise, "speedup_high": speedup * noise}
        fields = (
            {"device": "cuda:0", "status": Status.PASS, "reference_time_us": reference_us} | timing | more
        )
        rows[str(case)] = Result("p", "mine", str(case), "cuda", time_us=us, **fields)
    return Save(number, Path(), rows)


@pytest.mark.parametrize(
    ("second", "verdict", "best"),
    [
        (save(2, 97, 100), "faster", 2),
        (save(2, 103, 100), "slower", 1),
        (save(2, 99.5, 100), "tie", 1),
        (save(2, 90, 100, noise=1.2), "tie", 1),
        (save(2, 95, 95, reference_us=95), "tie", 1),  # the GPU got faster, and not the kernel
        (save(2, 100, 100, reference_us=110), "tie", 1),
        (save(2, 50, 110), "faster", 2),
        (save(2, 90, 200), "faster", 1),
        (save(2, 10, 10, status=Status.FRAGILE), None, 1),
        (save(2, 10, 10, status=Status.TORCH_ONLY, reason="allowed"), None, 1),
        (save(2, 10, 10, problem_flaw="zeros pass"), None, 1),
    ],
)
def test_only_a_clear_gain_by_a_pass_makes_a_new_best(second: Save, verdict: str | None, best: int) -> None:
    history = History(min_effect_percent=1)
    history.add(save(1, 100, 100))
    gain = history.over_last(second.rows["0"])
    history.add(second)
    assert history.best
    assert (gain and gain.verdict, history.best.number) == (verdict, best)


def test_a_save_that_fails_one_case_is_the_last_of_the_others_but_not_the_best() -> None:
    history, partial = History(min_effect_percent=1), save(2, 50, 50)
    partial.rows["1"] = Result("p", "mine", "1", "cuda", "cuda:0", Status.INCORRECT)
    history.add(save(1, 100, 100))
    history.add(partial)
    rows = save(3, 70, 70).rows.values()
    gains = [compare(row) for compare in (history.over_last, history.over_best) for row in rows]
    expected = [(2, "slower"), (1, "faster"), (1, "faster"), (1, "faster")]
    assert [gain and (gain.save, gain.verdict) for gain in gains] == expected
