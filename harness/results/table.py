"""Runs as one table, in which each row says which run, level, problem and sample it belongs to."""

import os
from collections import Counter
from pathlib import Path

import pandas as pd

from harness.core.errors import UsageError
from harness.results import eval_results
from harness.results.csv_file import ADDED, COLUMNS, WHAT_TO_GIVE
from harness.results.frame import (
    escape,
    is_filled,
    is_scored,
    map_text,
    sol_scores,
    unescaped,
    with_sample_ids,
)
from harness.results.load import read_rows, results_file
from harness.results.run_folder import RESULT_FILES


def load_results(*runs: str | os.PathLike[str]) -> pd.DataFrame:
    """The results of one or more runs as a pandas DataFrame, with a row for each result.

    A run is a run folder, a CSV, a .jsonl or KernelBench's eval_results.json. The columns are a Result's
    fields, then `run`, `level`, `problem_id`, `sample_id`, `scored` and `sol_score`. Their types do not
    depend on the rows. A file that cannot be read raises UsageError.
    """
    if not runs or not all(isinstance(run, str | os.PathLike) for run in runs):
        hint = f"{WHAT_TO_GIVE} Write load_results(*runs) for a list of them."
        raise UsageError("load_results() takes one or more paths.", hint)
    tables = {path: read_table(path) for path in distinct_runs(*map(Path, runs))}
    uses = Counter(name for table in tables.values() for name in set(table.run))
    for path, table in tables.items():
        if any(uses[name] > 1 for name in set(table.run)):  # such as a/out and b/out
            label = escape(str(path))
            table["run"] = label + "/" + table.run if table.run.nunique() > 1 else label
    return unescaped(pd.concat(tables.values(), ignore_index=True).astype({"run": object}))


def distinct_runs(*paths: Path) -> list[Path]:
    """Leaves out a file that is named again, whose rows would count twice."""
    files: dict[str, Path] = {}
    for path in paths:
        files.setdefault(os.path.realpath(results_file(path)), path)
    return list(files.values())


def read_table(path: Path) -> pd.DataFrame:
    """A row's run is the one that the file gives, or else its --solutions, or else the file's own name."""
    rows = read_rows(path)
    table = with_sample_ids(rows.drop(columns="run"))
    runs = rows.run.where(is_filled(rows.run), table.run)
    table["run"] = map_text(runs.where(is_filled(runs), escape(_name(path))), str)
    return table.assign(scored=is_scored(table), sol_score=sol_scores(table))[[*COLUMNS, *ADDED]]


def _name(path: Path) -> str:
    file = results_file(path)
    return file.parent.resolve().name if file.name in (*RESULT_FILES, eval_results.NAME) else file.stem
