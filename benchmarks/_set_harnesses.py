"""Has a set's own harness judge one solution. Each function gives an Outcome for each case, by its name."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness.core.records import Case, Problem


@dataclass(frozen=True)
class Outcome:
    """`is_right` is None if the harness ended with no verdict, which may be its own fault."""

    is_right: bool | None
    message: str = ""
    time_us: float | None = None


@dataclass(frozen=True)
class OwnHarness:
    """`python` has the set's package and its dependencies."""

    python: str
    timeout_s: float

    def judge(self, problem: Problem, cases: Sequence[Case], file: Path, folder: Path) -> dict[str, Outcome]:
        """`folder` is made, and keeps what the harness printed."""
        folder.mkdir(parents=True)
        by_name = {"reference.py": self._gpu_mode, "definition.json": self._sol_execbench}
        found = by_name.get(problem.reference.name, self._flashinfer)(problem.reference, cases, file, folder)
        no_verdict = Outcome(None, (folder / "output.log").read_text(errors="replace")[-300:])
        return {case.name: found.get(case.name, no_verdict) for case in cases}

    def _gpu_mode(
        self, reference: Path, cases: Sequence[Case], file: Path, folder: Path
    ) -> dict[str, Outcome]:
        task = yaml.safe_load(reference.with_name("task.yml").read_text())
        for each in task["files"]:
            is_submission = each["source"] == "@SUBMISSION@"
            shutil.copy(file if is_submission else reference.parent / each["source"], folder / each["name"])
        found = {}
        for case in cases:
            mode, report = case.name.partition("-")[0], folder / f"{case.name}.txt"
            (folder / "case.txt").write_text("; ".join(f"{k}: {v}" for k, v in case.variables.items()))
            with report.open("w") as channel:
                self._run([task["config"]["main"], mode, "case.txt"], folder, channel.fileno())
            said = dict(line.partition(": ")[::2] for line in report.read_text().splitlines())
            if "check" in said:
                time_us = float(said[key]) / 1e3 if (key := f"{mode}.0.mean") in said else None
                found[case.name] = Outcome(said["check"] == "pass", said.get(f"{mode}.0.error", ""), time_us)
        return found

    def _sol_execbench(
        self, definition: Path, cases: Sequence[Case], file: Path, folder: Path
    ) -> dict[str, Outcome]:
        names = _copy_workloads(definition.with_name("workload.jsonl"), cases, folder / "workload.jsonl")
        problem: list[str | Path] = ["--definition", definition, "--workload", "workload.jsonl"]
        self._run(["-m", "sol_execbench.cli.main", *problem, "--solution", file, "-o", "out.jsonl"], folder)
        return _read_traces(folder.glob("out.jsonl"), names)

    def _flashinfer(
        self, definition: Path, cases: Sequence[Case], file: Path, folder: Path
    ) -> dict[str, Outcome]:
        """It writes into its data set, so it gets one of its own."""
        root = next(each.parent for each in definition.parents if each.name == "definitions")
        for kind, source in (("definitions", definition), ("solutions", file)):
            (folder / kind).mkdir()
            shutil.copy(source, folder / kind)
        (folder / "blob").symlink_to(root / "blob")
        workloads = root / "workloads" / definition.relative_to(root / "definitions").with_suffix(".jsonl")
        names = _copy_workloads(workloads, cases, folder / "workloads" / workloads.name)
        self._run(["-m", "flashinfer_bench", "run", "--local", ".", "--save-results"], folder)
        return _read_traces(folder.glob("traces/**/*.jsonl"), names)

    def _run(self, arguments: Sequence[str | Path], folder: Path, *channel: int) -> None:
        # SOL-ExecBench starts `python` by its name.
        env = os.environ | {"PATH": f"{Path(self.python).parent}{os.pathsep}{os.environ['PATH']}"}
        with (folder / "output.log").open("ab") as log:
            process = subprocess.Popen(
                [self.python, *arguments],
                cwd=folder,
                env=env | ({"POPCORN_FD": str(channel[0])} if channel else {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=channel,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self.timeout_s)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _copy_workloads(source: Path, cases: Sequence[Case], target: Path) -> dict[str, str]:
    """Only those of these cases. Returns the case of each uuid."""
    lines = [line for line in source.read_text().splitlines() if line.strip()]
    chosen = {case.name: lines[case.variables["workload"]] for case in cases}
    target.parent.mkdir(exist_ok=True)
    target.write_text("\n".join(chosen.values()) + "\n")
    parsed: dict[str, Any] = {name: json.loads(line) for name, line in chosen.items()}
    return {each.get("workload", each)["uuid"]: name for name, each in parsed.items()}


def _read_traces(files: Iterable[Path], names: dict[str, str]) -> dict[str, Outcome]:
    found = {}
    for trace in (json.loads(line) for file in files for line in file.read_text().splitlines()):
        status, log, times = (trace["evaluation"].get(key) for key in ("status", "log", "performance"))
        outcome = Outcome(status == "PASSED", f"{status} {log[:300]}", times and times["latency_ms"] * 1e3)
        found[names[trace["workload"]["uuid"]]] = outcome
    return found
