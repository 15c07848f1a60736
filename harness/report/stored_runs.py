"""Reads the runs that `score` and `report` are given, and groups their samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.formats.tree import Tree
from harness.report.against import over_baseline
from harness.report.other_groups import Cases, cases_of, other_groups
from harness.report.scores import Group, group_results
from harness.results.eval_results import with_baseline_times
from harness.results.frame import with_sample_ids
from harness.results.load import not_empty
from harness.results.run_folder import RESULT_FILES, chosen_problems, planned_cases, stored_record
from harness.results.table import distinct_runs, read_table


@dataclass(frozen=True)
class StoredRun:
    """`chosen` names the problems that count, if it is known. `label` is empty for a run that is alone."""

    path: Path
    label: str
    results: pd.DataFrame
    chosen: list[str]
    record: Mapping[str, Any]

    def groups(self, cases: Cases) -> list[Group]:
        results = self.results
        if results.run[results.role == "candidate"].nunique() == 1:  # it needs no name beyond its label
            results = results.assign(run=with_sample_ids(results[["problem", "solution"]]).run)
        if not (found := _groups(results, self.chosen, cases, self.label)):
            hint = "Score a run that was made with --problems and --solutions."
            raise UsageError(f"{self.path} holds no samples of the problems to score.", hint)
        return found


def groups_of(results: pd.DataFrame, record: Mapping[str, Any]) -> list[Group]:
    """Of one run, with its run.json."""
    return _groups(results, chosen_problems(record), cases_of([results], [planned_cases(record)]), "")


def _groups(results: pd.DataFrame, chosen: Sequence[str], cases: Cases, run: str) -> list[Group]:
    """One table may hold runs on KernelBench and on other sets."""
    if numbered := group_results(results, chosen, run):
        results = results[results.level.isna()]
        chosen = [name for name in chosen if not kernelbench.level_and_number(name)]
    return numbered + other_groups(results, chosen, cases, run)


def read_runs(
    paths: Sequence[Path], tree: Tree | None = None, baseline_times: Path | None = None
) -> list[StoredRun]:
    runs = []
    for path in (paths := distinct_runs(*paths)):
        results = not_empty(read_table(path), path)
        is_run = path.is_dir() or path.name in RESULT_FILES
        record = stored_record(path if path.is_dir() else path.parent) if is_run else {}
        chosen = list(tree.references) if tree else chosen_problems(record)
        if tree:
            wanted = [
                name in chosen or kernelbench.level_and_number(name) in tree.chosen
                for name in results.problem
            ]
            results = results[wanted]
        if baseline_times:
            results = with_baseline_times(results, baseline_times)
        runs.append(StoredRun(path, str(path) if len(paths) > 1 else "", results, chosen, record))
    return runs


def scored_groups(runs: Sequence[StoredRun], against: str | None = None) -> list[Group]:
    """`against` names the baseline to take speedups over, in place of the reference."""
    cases = cases_of([run.results for run in runs], [planned_cases(run.record) for run in runs])
    if against is None:
        return [group for run in runs for group in run.groups(cases)]
    tables = over_baseline([run.results for run in runs], against)
    groups = (replace(run, results=table).groups(cases) for run, table in zip(runs, tables, strict=True))
    return [replace(group, against=against) for found in groups for group in found]


def gaps(runs: Sequence[StoredRun]) -> Iterator[str]:
    """What the files lack, and which option gives it."""
    if any(not run.chosen and run.results[["level", "lenient"]].notna().any(axis=None) for run in runs):
        where = runs[0].path if len(runs) == 1 else "one of the runs"
        yield f"only the problems that have a result in {where} count. --problems counts them all."
    for run in runs:
        if run.record.get("state", "finished") != "finished":
            yield f"{run.path} has not finished. `run --resume -o RUN` judges the rest."
        rows = run.results[run.results.role == "candidate"]
        if ((rows.lenient_time_us > 0) & rows.lenient_speedup.isna()).any():
            yield f"{run.path} lacks times of the references. Give them with --baseline-times."
