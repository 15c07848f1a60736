"""Scores for problems that are not KernelBench's. They have no level, and may have several cases."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from harness.core import kernelbench
from harness.core.result import Status
from harness.core.unjudged import UNJUDGED
from harness.report.scores import Group, candidates_of, rules_of
from harness.results.frame import escape, is_failed, is_scored, records

_LENIENT_ORDER = {kernelbench.NOT_COMPILED: 0, kernelbench.INCORRECT: 1, kernelbench.CORRECT: 3}


def other_groups(results: pd.DataFrame, chosen: Sequence[str], run: str = "") -> list[Group]:
    """One for each run. Where a run has no numbered samples, a problem's best solution is its only one."""
    groups = []
    for _, rows in candidates_of(results, run).groupby("run"):
        problems = {name: name for name in sorted({*rows.problem, *map(escape, chosen)})}
        is_best_of = bool(rows.sample_id.isna().all())
        samples = _merge_cases(rows if is_best_of else rows.dropna(subset="sample_id"))
        samples = _best(samples).assign(sample_id=0) if is_best_of else samples
        samples = samples.assign(problem_id=samples.problem).reset_index(drop=True)
        name = next(records(rows[:1])).run
        groups.append(Group(name, None, "default", problems, samples, rules_of(samples), is_best_of))
    return groups


def _merit(rows: pd.DataFrame) -> pd.Series:
    """Not compiled, failed, not scored, not judged, scored."""
    kinds = [
        rows.status == Status.COMPILE_ERROR,
        is_failed(rows),
        rows.status.isin(UNJUDGED),
        is_scored(rows),
    ]
    return pd.Series(np.select(kinds, [0, 1, 3, 4], 2), rows.index)


def _merge_cases(rows: pd.DataFrame) -> pd.DataFrame:
    """A solution is as right as its worst case, and its speedup and its score are means over them all."""
    solutions = [rows.problem, rows.solution]
    cases = rows.groupby("problem").case.transform("nunique")
    # Two runs have the same problem only if they have the same cases of it, too.
    versions = (rows.case + " " + rows.problem_hash.fillna("")).groupby(rows.problem)
    merged = rows.assign(problem_hash=versions.transform(lambda each: "\n".join(sorted(set(each)))))
    for name in ("speedup", "lenient_speedup"):
        logs = pd.Series(np.log(rows[name].where(rows[name] > 0))).groupby(solutions)
        merged[name] = np.exp(logs.transform("mean")).where(logs.transform("count") == cases)
    scores = rows.sol_score.groupby(solutions)
    merged["sol_score"] = scores.transform("mean").where(scores.transform("count") == cases)
    worst = rows.lenient.map(_LENIENT_ORDER).fillna(2).groupby(solutions).transform("min")
    merged["lenient"] = worst.map({order: name for name, order in _LENIENT_ORDER.items()}).astype(object)
    # An interrupted run may have left out the case that it fails.
    is_partial = rows.case.groupby(solutions).transform("count") < cases
    merged.loc[is_partial & is_scored(rows), ["status", "why"]] = [Status.SKIPPED.value, "lacks a case"]
    merged.loc[is_partial & (merged.lenient == kernelbench.CORRECT), "lenient"] = None
    return merged.loc[_merit(merged).groupby(solutions).idxmin()]


def _best(samples: pd.DataFrame) -> pd.DataFrame:
    """A speedup on the CPU does not outrank one on a GPU."""
    order = samples.assign(merit=_merit(samples), on_gpu=samples.speedup.notna() & (samples.device != "cpu"))
    order = order.sort_values(["merit", "on_gpu", "speedup"], ascending=False, kind="stable")
    return samples.loc[order.drop_duplicates("problem").index]
