"""Scores for problems that are not KernelBench's. They have no level, and may have several cases."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.core import kernelbench
from harness.core.result import Status
from harness.core.unjudged import UNJUDGED
from harness.report.scores import LACKS, Group, candidates_of, rules_of
from harness.results.frame import escape, is_failed, is_scored, records

# By problem: for each run, the hashes of the problem and the cases that it has or meant to judge.
Cases = Mapping[str, list[tuple[set[str], set[str]]]]

_LENIENT_ORDER = {kernelbench.NOT_COMPILED: 0, kernelbench.INCORRECT: 1, kernelbench.CORRECT: 3}
_LENIENT_UNKNOWN = 2
_TEST, _BENCHMARK = r"test\b", r"benchmark\b"  # how the names of GPU MODE's cases start


def cases_of(tables: Sequence[pd.DataFrame], planned: Sequence[Mapping[str, Collection[str]]]) -> Cases:
    found = defaultdict(list)
    for table, plan in zip(tables, planned, strict=True):
        meant = {escape(problem): set(map(escape, cases)) for problem, cases in plan.items()}
        rows = table[table.role == "candidate"].drop_duplicates(["run", "problem", "case", "problem_hash"])
        for (_, problem), own in rows.groupby(["run", "problem"], dropna=False):
            found[str(problem)].append((_hashes(own), {*own.case, *meant.get(str(problem), ())}))
    return found


def _hashes(rows: pd.DataFrame) -> set[str]:
    return set(rows.problem_hash.dropna())


def _lacking_cases(rows: pd.DataFrame, cases: Cases) -> pd.Series:
    """For each row, a case that its solution lacks, or NA. A run with other cases is not held against it."""
    found: dict[Any, str | None] = {}
    for problem, of_problem in rows.groupby("problem"):
        hashes, present = _hashes(of_problem), set(of_problem.case)
        wanted = present.union(
            *(names for its, names in cases[str(problem)] if its == hashes and names >= present)
        )
        for _, own in of_problem.groupby("solution").case:
            found |= dict.fromkeys(own.index, min(wanted - set(own), default=None))
    return pd.Series(found, rows.index, dtype=object)


def other_groups(results: pd.DataFrame, chosen: Sequence[str], cases: Cases, run: str = "") -> list[Group]:
    """One for each run. Unless a run has only numbered samples, a problem's best solution is its only one."""
    groups = []
    for _, rows in candidates_of(results, run).groupby("run"):
        problems = {name: name for name in sorted({*rows.problem, *map(escape, chosen)})}
        is_best_of = bool(rows.sample_id.isna().any())
        samples = _merge_cases(rows, cases)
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


def _lenient_merit(rows: pd.DataFrame) -> pd.Series:
    return rows.lenient.map(_LENIENT_ORDER).fillna(_LENIENT_UNKNOWN)


def _merge_cases(rows: pd.DataFrame, cases: Cases) -> pd.DataFrame:
    """A solution is as right as its worst case. Its speedup and its score are means, without the tests."""
    solutions = [rows.problem, rows.solution]
    # An interrupted run may have left out the case that it fails.
    is_partial = (lacking := _lacking_cases(rows, cases)).notna()
    has_benchmarks = rows.case.str.match(_BENCHMARK).groupby(rows.problem).transform("any")
    is_test = rows.case.str.match(_TEST) & has_benchmarks

    def mean(values: pd.Series) -> pd.Series:
        is_lacking = (values.isna() & ~is_test).groupby(solutions).transform("any")
        return values.mask(is_test).groupby(solutions).transform("mean").mask(is_lacking | is_partial)

    # Two runs have the same problem only if they have the same cases of it, too.
    versions = (rows.case + " " + rows.problem_hash.fillna("")).groupby(rows.problem)
    merged = rows.assign(problem_hash=versions.transform(lambda each: "\n".join(sorted(set(each)))))
    for name in ("speedup", "lenient_speedup"):
        merged[name] = np.exp(mean(pd.Series(np.log(rows[name].where(rows[name] > 0)))))
    merged["sol_score"] = mean(rows.sol_score)
    worst = _lenient_merit(rows).groupby(solutions).transform("min")
    merged["lenient"] = worst.map({order: name for name, order in _LENIENT_ORDER.items()}).astype(object)
    is_open = is_partial & is_scored(rows)
    merged.loc[is_open, "status"], merged.loc[is_open, "why"] = Status.SKIPPED.value, LACKS + lacking[is_open]
    merged.loc[is_partial & (merged.lenient == kernelbench.CORRECT), "lenient"] = None
    return merged.loc[_merit(merged).groupby(solutions).idxmin()]


def _best(samples: pd.DataFrame) -> pd.DataFrame:
    """Each rule has its own best solution."""
    strict = _first(samples, _merit(samples), samples.speedup)
    lenient = _first(samples, _lenient_merit(samples), samples.lenient_speedup).set_index("problem")
    names = ["lenient", "lenient_speedup", "lenient_time_us"]
    return strict.drop(columns=names).join(lenient[names], on="problem")


def _first(samples: pd.DataFrame, merit: pd.Series, speedup: pd.Series) -> pd.DataFrame:
    """A speedup on the CPU does not outrank one on a GPU."""
    on_gpu = speedup.notna() & (samples.device != "cpu")
    keys = {"merit": merit, "on_gpu": on_gpu, "speedup": speedup, "lenient": _lenient_merit(samples)}
    order = samples.assign(**keys).sort_values(list(keys), ascending=False, kind="stable")
    return samples.loc[order.drop_duplicates("problem").index]
