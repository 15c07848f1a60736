"""Results as a pandas DataFrame, with a column for each field. Only commands that need it import this.

Figures are float64, whole numbers Int64, and text is Python's own. What was not measured is NA.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from typing import Any, get_args

import numpy as np
import pandas as pd

from harness.core import kernelbench
from harness.core.result import ALLOWED, Result, Status
from harness.core.sol_score import sol_score

KEY = ["problem", "solution", "case"]
_TYPES = {field.name: get_args(field.type) or [field.type] for field in fields(Result)}
DTYPES = {
    name: "float64" if float in types else "Int64" if int in types else "object"
    for name, types in _TYPES.items()
}
STORED_DTYPES = DTYPES | {"run": "object"}  # the other added columns are worked out again on reading
# pandas takes different texts for equal if they hold a NUL or a surrogate, as the name of a file can.
# So a frame holds those as hex digits behind U+D7FF, which is unassigned and keeps the order of texts.
_UNSAFE = re.compile("[\0\ud7ff-\udfff]")
_ESCAPED = re.compile("\ud7ff([0-9a-f]{4})")


def escape(text: str) -> str:
    """`text` as a frame holds it. `records` restores it."""
    return _UNSAFE.sub(lambda found: f"\ud7ff{ord(found[0]):04x}", text)


def escaped(column: pd.Series) -> pd.Series:
    """`escape` of each cell."""
    cells = column.tolist()
    texts = {cell: cell for cell in set(cells) if isinstance(cell, str)}
    joined = "".join(texts)
    if "\0" in joined or not joined.isascii():
        return map_text(column, escape)
    return _looked_up(cells, texts, column.index)


def _unescape(text: str) -> str:
    return text if text.isascii() else _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)


def map_text(column: pd.Series, function: Callable[[str], Any]) -> pd.Series:
    """Calls `function` once for each distinct text, so that equal cells also share their memory."""
    cells = column.tolist()
    values = {cell: function(cell) for cell in set(cells) if isinstance(cell, str)}
    return _looked_up(cells, values, column.index)


def _looked_up(cells: list[Any], values: dict[str, Any], index: pd.Index) -> pd.Series:
    return pd.Series(np.fromiter(map(values.get, cells), object, len(cells)), index, dtype=object, copy=False)


def to_frame(results: Iterable[Result]) -> pd.DataFrame:
    frame = pd.DataFrame([list(vars(each).values()) for each in results], columns=[*DTYPES], dtype=object)
    texts = {name: map_text(frame[name], lambda text: escape(str(text))) for name in _text_columns(frame)}
    return frame.assign(**texts).astype(DTYPES)


def unescaped(frame: pd.DataFrame) -> pd.DataFrame:
    """With each text as a Result has it."""
    return frame.assign(**{name: map_text(frame[name], _unescape) for name in _text_columns(frame)})


def records(frame: pd.DataFrame) -> Iterator[Any]:
    """The rows as named tuples of Python's values, with None for NA."""
    values = unescaped(frame).astype(object).where(frame.notna(), None)
    return iter(values.itertuples(index=False))


def _text_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame.columns if pd.api.types.infer_dtype(frame[name]) == "string"]


def latest(frame: pd.DataFrame, key: list[str] = KEY) -> pd.DataFrame:
    """The last row with each key, in the place of the first."""
    places = frame[key].reset_index(drop=True).groupby(key, sort=False).ngroup()
    if places.is_unique:
        return frame.reset_index(drop=True)
    return frame.iloc[places.drop_duplicates(keep="last").sort_values().index].reset_index(drop=True)


def is_failed(frame: pd.DataFrame) -> pd.Series:
    """`Result.failed` of each row."""
    faults = [status for status in Status if status.failed]
    return (frame.role == "candidate") & frame.status.isin(faults) & (frame.reason != ALLOWED)


def is_scored(frame: pd.DataFrame) -> pd.Series:
    """`Result.scored` of each row."""
    right = (frame.status == Status.PASS) | ((frame.status == Status.TORCH_ONLY) & (frame.reason == ALLOWED))
    return (frame.role == "candidate") & right & ~is_filled(frame.problem_flaw)


def sol_scores(frame: pd.DataFrame) -> pd.Series:
    """`sol_score` of each row."""
    known = frame[["bound", "time_us", "speedup", "ceiling_share"]].dropna()
    scores = pd.Series(list(map(sol_score, known.itertuples())), known.index, dtype=float)
    return scores.reindex(frame.index)


def is_filled(text: pd.Series) -> pd.Series:
    return text.notna() & (text != "")


def may_be_timed(frame: pd.DataFrame) -> pd.Series:
    return frame.status.isin([status for status in Status if status.may_be_timed])


def rounded(figures: pd.Series) -> pd.Series:
    """As a Result keeps them: finite, and to six digits."""
    values = figures.to_numpy(float, copy=True)
    values[np.isinf(values)] = np.nan
    # Formatting is slow, and most figures come from a Result. Powers of ten are exact in this range.
    with np.errstate(all="ignore"):
        scale = 10 ** (5 - np.floor(np.log10(np.abs(values))))
        is_short = (scale >= 1) & (scale <= 1e22) & (np.round(values * scale) / scale == values)
    is_long = ~is_short & ~np.isnan(values)
    values[is_long] = [float(f"{value:.6g}") for value in values[is_long]]
    return pd.Series(values, figures.index)


def with_sample_ids(frame: pd.DataFrame) -> pd.DataFrame:
    """Adds KernelBench's level, problem_id, run and sample_id, or NA where the names do not give them."""
    problems = map_text(frame.problem, lambda name: kernelbench.level_and_number(name) or (None, None))
    samples = map_text(frame.solution, lambda name: kernelbench.run_and_sample(name) or (None, None))
    types = {"level": "Int64", "problem_id": "Int64", "run": "object", "sample_id": "Int64"}
    return frame.join(pd.DataFrame(list(problems + samples), frame.index, [*types], object).astype(types))
