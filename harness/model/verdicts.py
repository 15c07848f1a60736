"""Reads a run for harness.apply, and tells whether a row still describes the files as they are."""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.config import check_settings
from harness.core.errors import UsageError
from harness.core.records import Candidate, Problem
from harness.core.result import Result
from harness.evaluator.job import Job, read_job
from harness.formats.axis import read_variables
from harness.formats.cases import choose_problems
from harness.formats.files import solution_files
from harness.formats.workspace import Workspace
from harness.model.problem import identity_of
from harness.results.reads_file import ReadsFile, row_id
from harness.results.run_folder import newest_run, stored_record

_WHAT_TO_GIVE = "Give the folder of a run, such as the `output` of harness.evaluate, or its workspace."


class Verdicts:
    """The rows of a run folder, or of the newest run in a workspace. Nothing there is changed."""

    def __init__(self, run: Any) -> None:
        if not isinstance(run, str | os.PathLike):
            raise UsageError(f"apply() was given a {type(run).__name__} as the run.", _WHAT_TO_GIVE)
        given = Path(os.path.abspath(run))
        self.folder = given if stored_record(given) else newest_run(given / "results") or given
        if not (record := stored_record(self.folder)):
            raise UsageError(f"{given} holds no run.", _WHAT_TO_GIVE)
        try:
            command, origin = record["command"], str(self.folder / "run.json")
            if command["name"] == "tune":  # its rows are of texts that no file holds
                hint = "Save the winner with `tune --write`, and judge that file with `kernelgauge run`."
                raise UsageError(f"{self.folder} holds the points of `tune`.", hint)
            config, flags = (check_settings(command[key], origin) for key in ("config", "flags"))
            axes = read_variables(sweep["options"], origin) if (sweep := command.get("sweep")) else None
            self.workspace = Workspace(Path(command["root"]), config, flags, axes)
            self._cases, self._set = list(command.get("cases", ())), dict(command.get("set", {}))
            self._reference = command["reference"] and Path(command["reference"])
            *lines, _ = (self.folder / "results.jsonl").read_bytes().split(b"\n")  # the last may be torn
            rows = {row.key: row for row in map(Result.from_dict, map(json.loads, filter(None, lines)))}
        except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"The run in {self.folder} cannot be read: {error}.", "Run it again.") from None
        self.problems = self._captured_problems({row.problem for row in rows.values()})
        self.rows = [row for row in rows.values() if row.role == "candidate"]
        self._unchanged, self._changed_files = self._reads()

    @property
    def absent(self) -> list[str]:
        """The workspace's captured problems that have solutions, and no row here."""
        root, judged = self.workspace.root, {row.problem for row in self.rows}
        names = (name for name in self.workspace.problem_names() if name not in judged)
        captured = (name for name in names if identity_of(root / "problems" / name / "reference.py"))
        return [name for name in captured if solution_files(root / "solutions" / name)]

    def current(self, row: Result) -> Job:
        """The row's solution, read once, so that what is run is what was compared."""
        problem = self.problems[row.problem]
        job = read_job(Candidate(problem, row.solution, Path(row.file or "")))
        file, name = self._changed_files.get(row_id(row), "A file"), f"{row.problem}/{row.solution}"
        changed = {
            f"The problem {problem.reference.parent}": row.problem_hash != problem.content_hash,
            f"{row.file}, or a helper of it,": row.source_hash != job.source_hash,
            f"{file}, which was opened while {name} was judged,": row_id(row) not in self._unchanged,
        }
        for what in filter(changed.__getitem__, changed):
            hint = f"Judge it again: kernelgauge run {row.problem} --root {self.workspace.root}"
            raise UsageError(f"{what} has changed since the verdict in {self.folder}.", hint)
        return replace(job, cases=[case for case in job.cases if case.name == row.case])

    def _captured_problems(self, names: set[str]) -> dict[str, Problem]:
        if self._reference:
            found = dict.fromkeys(names, self.workspace.problem_at(self._reference))
        else:
            found = {
                name: self.workspace.problem(name) for name in self.workspace.problem_names() if name in names
            }
        if self._set:
            chosen = {each.name: each for each in choose_problems([*found.values()], self._cases, self._set)}
            found = {name: chosen.get(problem.name, problem) for name, problem in found.items()}
        return {name: problem for name, problem in found.items() if identity_of(problem.reference)}

    def _reads(self) -> tuple[set[str], dict[str, str]]:
        """The rows whose files are as they were, and a changed file for each of the others."""
        if not (path := self.folder / "reads.jsonl").is_file():
            return set(), {}
        with tempfile.TemporaryDirectory() as scratch:  # loading cuts off a torn line
            reads = ReadsFile(Path(shutil.copyfile(path, f"{scratch}/reads")), lambda line: None)
            return set(reads.load()), reads.changed
