"""Writes results as CSV, with text that a spreadsheet will not run."""

import csv
import io
import json
from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any

from harness.core import kernelbench
from harness.core.result import Result
from harness.core.sol_score import sol_score
from harness.core.text import CONTROL

COLUMNS = [field.name for field in fields(Result)]
# What a table has beyond a Result's fields.
ADDED = ["run", "level", "problem_id", "sample_id", "scored", "sol_score"]
REQUIRED = [field.name for field in fields(Result) if field.default is MISSING]
WHAT_TO_GIVE = "Give a run folder, or its results.csv or results.jsonl."
_GUARDED = ("=", "+", "-", "@", "'")


def csv_header() -> str:
    """The first line of a results.csv, with its newline."""
    return _join([*COLUMNS, *ADDED])


def csv_line(result: Result, run: str = "") -> str:
    """One record, with its newline. `run` is the name of the run's folder."""
    level, problem_id = kernelbench.level_and_number(result.problem) or (None, None)
    its_run, sample_id = kernelbench.run_and_sample(result.solution) or ("", None)
    added = [its_run or run or None, level, problem_id, sample_id, result.scored, sol_score(result)]
    values = [*result.to_dict().values(), *added]
    return _join(guard(value) if isinstance(value, str) else value for value in values)


def _join(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue()


def guard(text: str) -> str:
    """`text` as a cell that is no formula and that `unguard` restores exactly."""
    # The reader trims cells and rewrites line ends, and a terminal would act on control characters.
    if not text or text != text.strip() or CONTROL.search(text):
        return "'" + json.dumps(text)
    return "'" + text if text.startswith(_GUARDED) else text


def unguard(cell: str) -> str:
    if cell.startswith("'\""):
        try:
            return str(json.loads(cell[1:]))
        except ValueError:
            return cell
    return cell[1:] if cell.startswith("'") and cell.startswith(_GUARDED, 1) else cell
