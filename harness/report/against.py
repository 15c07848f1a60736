"""Speedups over a baseline in place of those over the reference, from stored rows."""

from collections.abc import Sequence

import pandas as pd

from harness.core.errors import UsageError, suggest
from harness.core.text import printable
from harness.results.frame import escape, map_text, may_be_timed, rounded

# Two times may be divided only if all of these agree.
_SETTING = ["problem", "case", "problem_hash", "device_name", "versions"]
_CONDITIONS = [*_SETTING, "method"]
_ALIASES = {"torch.compile": "compile", "torch.jit": "jit"}


def over_baseline(tables: Sequence[pd.DataFrame], name: str) -> list[pd.DataFrame]:
    """A run's own time of the baseline is used, or else another run's. With neither there is no speedup.

    A speedup over another run's time includes the drift between the two runs.
    """
    name = _ALIASES.get(name, name).removeprefix("baseline:")
    baselines = [table[table.role == "baseline"] for table in tables]
    names = [map_text(rows.solution, lambda text: text.rpartition("baseline:")[2]) for rows in baselines]
    if escape(name) not in (known := {each for column in names for each in column}):
        how = "Time one with `run --resume -o RUN --baseline NAME`."
        message = f"These results have no baseline '{printable(name, 80)}'."
        raise UsageError(message, f"{suggest(name, known)} {how}" if known else how)
    timed = [
        rows[(called == escape(name)) & may_be_timed(rows) & (rows.time_us > 0)]
        for rows, called in zip(baselines, names, strict=True)
    ]
    if all(rows.empty for rows in timed):
        message = f"The baseline '{printable(name, 80)}' was not timed on any problem."
        raise UsageError(message, "Its rows in results.csv say why.")
    return [_divided(table, own, timed) for table, own in zip(tables, timed, strict=True)]


def _divided(table: pd.DataFrame, own: pd.DataFrame, others: list[pd.DataFrame]) -> pd.DataFrame:
    baselines = pd.concat([own, *others])
    baseline_us = _matched(table, baselines, ["run", *_CONDITIONS])
    baseline_us = baseline_us.fillna(_matched(table, baselines, _CONDITIONS))
    # A row that is right by the lenient rule alone has a time and no method, but was timed as its run was.
    baseline_us = baseline_us.fillna(_matched(table, own, _SETTING).where(table.method.isna()))
    return table.assign(
        speedup=rounded(baseline_us / table.time_us.where(table.time_us > 0)),
        lenient_speedup=rounded(baseline_us / table.lenient_time_us.where(table.lenient_time_us > 0)),
    )


def _matched(table: pd.DataFrame, baselines: pd.DataFrame, key: list[str]) -> pd.Series:
    times = baselines.drop_duplicates(key)[[*key, "time_us"]]
    return table[key].merge(times, how="left", on=key).time_us.set_axis(table.index)
