"""KernelBench's scores, under its lenient rules and under ours. docs/kernelbench.md has the definitions."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.core import kernelbench
from harness.core.result import Status
from harness.core.unjudged import UNJUDGED
from harness.report.cells import GeometricMean
from harness.results.frame import (
    escape,
    is_failed,
    is_filled,
    is_scored,
    latest,
    map_text,
    records,
    sol_scores,
)

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)
_KS = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100)
LENIENT, STRICT = "lenient", "strict"
MISSING = "missing"  # the `why` of a problem that has no sample 0
LACKS = "lacks the case "  # how that of a sample starts, if it is right as far as it was judged
_SAMPLE_KEY = ["problem_id", "sample_id"]


@dataclass(frozen=True)
class Group:
    """One level of one run. `problems` has the file stem of each that counts, by its number.

    `samples` are results with their ids, and with `why`, which is our verdict in a few words. Problems
    that are not KernelBench's have no level, and go by their names. `against` names the baseline that the
    speedups are over, if that is not the reference.
    """

    run: str
    level: int | None
    case: str
    problems: dict[Any, str]
    samples: pd.DataFrame
    rules: tuple[str, ...]
    is_best_of: bool = False
    against: str = ""

    @property
    def title(self) -> str:
        level = "all problems" if self.level is None else f"level {self.level}"
        return " ".join(filter(None, [self.run, level, self.case.removeprefix("default")]))

    def name(self, problem_id: Any) -> str:
        stem = self.problems[problem_id]
        return stem if self.level is None else kernelbench.problem_name(self.level, stem)

    @property
    def names(self) -> list[str]:
        return list(map(self.name, self.problems))

    @property
    def missing(self) -> list[str]:
        """The problems that have no sample 0."""
        present = set(self.samples.problem_id[self.samples.sample_id == 0])
        return [self.name(key) for key in self.problems if key not in present]

    @property
    def partial(self) -> list[str]:
        """Says which problem lacks which case."""
        found = self.samples[self.samples.why.str.startswith(LACKS)]
        return list(
            dict.fromkeys(f"{each.problem} {each.why}" for each in records(found[["problem", "why"]]))
        )

    @property
    def ks(self) -> list[int]:
        """Those of pass@k. The last is the number of samples that each problem should have."""
        n = 1 + int(max(self.samples.sample_id, default=0))
        return [*(k for k in _KS if k < n), n]

    def right(self, rules: str) -> pd.Series:
        return is_scored(self.samples) if rules == STRICT else self.samples.lenient == kernelbench.CORRECT

    def judged(self, rules: str) -> pd.Series:
        return ~self.samples.status.isin(UNJUDGED) if rules == STRICT else self.samples.lenient.notna()

    @property
    def unjudged(self) -> list[Status]:
        """The status of each sample that lacks a verdict under one of the rules."""
        judged = pd.concat(map(self.judged, self.rules), axis=1).all(axis=1)
        by_problem = (
            self.samples.groupby("problem_id", sort=False).ngroup()[~judged].sort_values(kind="stable")
        )
        return list(map(Status, self.samples.status[by_problem.index]))

    @property
    def is_judged(self) -> bool:
        """Whether any sample is."""
        return any(self.judged(rules).any() for rules in self.rules)

    @property
    def is_timed_on_cpu(self) -> bool:
        on_cpu = self.samples[self.samples.device == "cpu"]
        return bool(on_cpu.speedup.any() or on_cpu.lenient_speedup.any())

    def scores(self, rules: str) -> dict[str, Any]:
        """With samples that were not judged, the shares are lower bounds, and `at_most` has the upper ones.

        A lower bound of 0 would blame candidates for what is not known, and so is None.
        """
        low, high = self.bounds(rules)
        if low == high:
            return low | {"at_most": None}

        def known(name: str) -> dict[str, float | None]:
            return {
                key: share if share or share == high[name][key] else None for key, share in low[name].items()
            }

        correct = low["correct"] if low["correct"] or not high["correct"] else None
        at_most = {name: high[name] for name in ("correct", "fast_p", "pass_at_k")}
        shares = {"correct": correct, "fast_p": known("fast_p"), "pass_at_k": known("pass_at_k")}
        shares["compiled"] = low["compiled"] or None
        return low | shares | {"at_most": at_most}

    def bounds(self, rules: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scores if every sample that was not judged is wrong, and if it is right and fast."""
        low = self._proven(rules)
        is_open = ~self.judged(rules)
        open_share = int((is_open & (self.samples.sample_id == 0)).sum()) / len(self.problems)
        fast_p = {p: None if share is None else share + open_share for p, share in low["fast_p"].items()}
        pass_at_k = self._pass_at_k(self.right(rules) | is_open)
        return low, low | {"correct": low["correct"] + open_share, "fast_p": fast_p, "pass_at_k": pass_at_k}

    def outcomes(self, rules: str, ks: Sequence[int] = ()) -> pd.DataFrame:
        """How sample 0 of each problem did, and the problem's pass@k, by the problem's name."""
        samples, right, judged = self.samples, self.right(rules), self.judged(rules)
        if rules == STRICT:
            why, compiled, speedup = samples.why, samples.status != Status.COMPILE_ERROR, samples.speedup
        else:
            why = samples.lenient.where(judged, samples.why)
            compiled, speedup = samples.lenient != kernelbench.NOT_COMPILED, samples.lenient_speedup
        flags = {"compiled": compiled.where(judged, samples.status == Status.BUILT), "correct": right}
        table = pd.DataFrame(flags | {"is_open": ~judged, "speedup": speedup.where(right), "why": why})
        first = (
            table.set_axis(list(samples.problem_id))[list(samples.sample_id == 0)] if len(table) else table
        )
        problems = list(self.problems)
        found = first[[*flags, "is_open"]].reindex(problems, fill_value=False)
        found = found.assign(
            speedup=first.speedup.reindex(problems), why=first.why.reindex(problems).fillna(MISSING)
        )
        return found.assign(**{f"pass@{k}": self._chances(right, k) for k in ks}).set_axis(self.names)

    def _proven(self, rules: str) -> dict[str, Any]:
        outcomes = self.outcomes(rules)
        right = outcomes[outcomes.correct]
        speedups = right.speedup
        mean = GeometricMean.of(speedups)
        total = len(self.problems)
        fast_p: dict[str, float | None] = {f"{p:g}": int((speedups > p).sum()) / total for p in THRESHOLDS}
        if len(right) and not mean.count:  # unknown, which is not the same as slow
            fast_p = dict.fromkeys(fast_p) | {"0": len(right) / total}
        return {
            "compiled": int(outcomes.compiled.sum()) / total,
            "correct": len(right) / total,
            "fast_p": fast_p,
            "geometric_mean": mean.value,
            "untimed": int(speedups.isna().sum()),
            "pass_at_k": self._pass_at_k(self.right(rules)),
            "speedups": speedups.dropna().to_dict(),
            **self._sol_score(outcomes),
        }

    def _sol_score(self, outcomes: pd.DataFrame) -> dict[str, Any]:
        """The mean over the problems, with 0 for one that is not solved. `no_limit` right ones have none."""
        first = self.samples[self.samples.sample_id == 0].set_index("problem_id")
        scores = first.sol_score.reindex(list(self.problems)).set_axis(self.names).where(outcomes.correct, 0)
        is_known = scores[outcomes.correct].notna()
        return {
            "sol_score": float(scores.mean()) if is_known.any() else None,
            "no_limit": int((~is_known).sum()),
        }

    def _pass_at_k(self, right: pd.Series) -> dict[str, float]:
        return {str(k): sum(self._chances(right, k)) / len(self.problems) for k in self.ks}

    def _chances(self, right: pd.Series, k: int) -> list[float]:
        """For each problem, the chance that one of k samples is right. A missing sample is a wrong one."""
        n, rights = self.ks[-1], Counter(self.samples.problem_id[right])
        if k > n:
            return [math.nan] * len(self.problems)
        return [1 - math.comb(n - rights[key], k) / math.comb(n, k) for key in self.problems]

    def differences(self) -> list[Any]:
        """The samples that are right under one of the rules alone."""
        differs = self.judged(LENIENT) & (self.right(LENIENT) != self.right(STRICT))
        found = self.samples[differs & (STRICT in self.rules)]
        return list(records(found.sort_values(_SAMPLE_KEY)))

    def to_dict(self) -> dict[str, Any]:
        return {
            "run": self.run or None,
            "level": self.level,
            "case": self.case,
            "problems": len(self.problems),
            "samples": len(self.samples),
            "unjudged": len(self.unjudged),
            "missing": self.missing,
            "against": self.against or None,
            **{rules: self.scores(rules) if rules in self.rules else None for rules in (LENIENT, STRICT)},
            "differences": dict(Counter(sample.why for sample in self.differences())),
        }


def candidates_of(results: pd.DataFrame, run: str) -> pd.DataFrame:
    """With `why` and `sol_score`, and with `run` before the names of their own runs."""
    samples = results[results.role == "candidate"]
    why = samples.status.mask(is_filled(samples.reason), samples.status + "/" + samples.reason)
    names = samples.run.where(samples.run.notna(), "")
    return samples.assign(
        run=map_text(names, lambda name: "/".join(filter(None, (escape(run), name)))),
        why=why.mask(is_filled(samples.problem_flaw) & ~is_failed(samples), "the problem cannot judge"),
        message=samples.message.where(is_filled(samples.message), samples.problem_flaw),
        sol_score=sol_scores(samples),
    )


def group_results(results: pd.DataFrame, chosen: Sequence[str], run: str = "") -> list[Group]:
    """`results` have their sample ids, and rows with none are left out. `chosen` names the problems."""
    samples = candidates_of(results.dropna(subset=_SAMPLE_KEY), run)
    groups = []
    for _, rows in samples.groupby(["run", "level", "case"]):
        first = next(records(rows[:1]))
        # As in KernelBench, a problem with no sample counts as failed.
        problems = {
            place[1]: name.partition("_")[2]
            for name in (*rows.problem.drop_duplicates(keep="last"), *chosen)
            if (place := kernelbench.level_and_number(name)) and place[0] == first.level
        }
        groups.append(
            Group(first.run, first.level, first.case, problems, latest(rows, _SAMPLE_KEY), rules_of(rows))
        )
    return groups


def first_line(message: str | None) -> str:
    return (message or "").partition("\n")[0][:300]


def rules_of(samples: pd.DataFrame) -> tuple[str, ...]:
    if (samples.protocol == kernelbench.PROTOCOL).any():
        return (LENIENT,)
    was_strict_only = samples.lenient.isna().all() and not samples.status.isin(UNJUDGED).all()
    return (STRICT,) if was_strict_only else (LENIENT, STRICT)
