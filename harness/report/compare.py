"""What changed from one set of results to another. docs/compare.md has the method."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from harness.core import kernelbench
from harness.core.result import RULED_OUT, Status
from harness.core.settings import Settings
from harness.core.unjudged import UNJUDGED
from harness.report.renamed_cases import with_dtypes_of
from harness.report.time_change import CPU_DRIFT, GPU_DRIFT, GPU_DRIFT_US, MAX_LOG
from harness.results.frame import KEY, is_failed, is_scored, latest, map_text, may_be_timed, records, rounded

_MIN_EFFECT_PERCENT = Settings().min_effect_percent
_RATIOS = ["time_ratio", "time_ratio_low", "time_ratio_high"]
# All that a comparison reads of a row.
COLUMNS = [
    *KEY,
    *("status", "reason", "role", "problem_flaw", "protocol", "device", "device_name", "versions", "method"),
    *("time_us", "speedup", "speedup_low", "speedup_high", "gbps", "ruled_out"),
    *("lenient", "lenient_time_us", "lenient_speedup"),
]


class Change(StrEnum):
    """In the order of how much each matters."""

    NEWLY_FAILING = "newly_failing"
    FIXED = "fixed"
    STATUS_CHANGED = "status_changed"
    ADDED = "added"
    REMOVED = "removed"
    SAME_STATUS = "same_status"

    @property
    def label(self) -> str:
        return self.value.replace("_", " ")


@dataclass(frozen=True)
class Comparison:
    """Three frames with the same rows: one for each key, by problem, case and solution.

    In `a` and `b`, a row that the run lacks is all NA. `changes` has the key, `change`, the ratios of B's
    time over A's and `verdict`. It also says whether a row is `scored` in both, was `checked` for a
    regression, is a `regression`, and `fails` the command.
    """

    a: pd.DataFrame
    b: pd.DataFrame
    changes: pd.DataFrame
    regression_percent: float | None

    def to_dicts(self) -> list[dict[str, Any]]:
        changes, columns = self.changes, {name: self.changes[name] for name in (*KEY, "change")}
        for name in ("status", "time_us", "speedup", "device_name", "versions", "method"):
            columns |= {f"{name}_a": self.a[name], f"{name}_b": self.b[name]}
        columns |= {name: rounded(changes[name]) for name in _RATIOS}
        columns |= {"verdict": changes.verdict, "regression": changes.regression.where(changes.checked)}
        return [row._asdict() for row in records(pd.DataFrame(columns))]

    def unjudged(self) -> list[Status]:
        """The statuses of the candidates for whose sake --fail-on-regression cannot say that all is well.

        Those are faults of the machine, and rows that A judged and B did not. Where no row could be checked,
        any row that was not judged counts.
        """
        a, b = (
            side.status.where(side.status.isin(UNJUDGED) & (side.role == "candidate"))
            for side in (self.a, self.b)
        )
        is_fault = (a == Status.HARNESS_ERROR) | (b == Status.HARNESS_ERROR)
        statuses = b.where(b.notna(), a).mask(is_fault, Status.HARNESS_ERROR)
        if self.changes.checked.any():
            was_judged = self.a.status.notna() & ~self.a.status.isin(UNJUDGED)
            statuses = statuses[is_fault | was_judged]
        return list(map(Status, statuses.dropna()))

    def lacks_times(self) -> bool:
        """Whether a row that is scored in both could not be checked.

        Beside rows that were, one that is never timed does not count, as with an interpreted kernel.
        """
        unchecked = self.changes.scored & ~self.changes.checked
        if self.changes.checked.any():
            unchecked &= _was_timed(self.a) | _was_timed(self.b)
        return bool(unchecked.any())

    def shares_no_row(self) -> bool:
        return not (self.a.status.notna() & self.b.status.notna()).any()


def compare_results(
    a: pd.DataFrame,
    b: pd.DataFrame,
    regression_percent: float | None = None,
    drift_percent: float | None = None,
) -> Comparison:
    """Without `regression_percent` no row is a regression. Without `drift_percent` the device decides."""
    a, b = _aligned(a, b), _aligned(b, a)
    a, b = with_dtypes_of(b, a), with_dtypes_of(a, b)
    keys_a, keys_b = a[KEY].assign(row_a=a.index), b[KEY].assign(row_b=b.index)
    keys = keys_a.merge(keys_b, how="outer", on=["problem", "case", "solution"], sort=True)
    a, b = a.reindex(keys.row_a).set_index(keys.index), b.reindex(keys.row_b).set_index(keys.index)

    changes = keys[KEY].join(_time_changes(a, b, drift_percent))
    changes["change"] = _changes(a, b)
    changes["scored"] = is_scored(a) & is_scored(b)
    changes["checked"] = changes.scored & changes.verdict.notna() & (regression_percent is not None)
    is_past_limit = changes.time_ratio_low > 1 + (regression_percent or 0) / 100
    changes["regression"] = changes.checked & (changes.verdict == "slower") & is_past_limit
    changes["fails"] = (changes.change == Change.NEWLY_FAILING) | changes.regression
    return Comparison(a, b, changes, regression_percent)


def _was_timed(side: pd.DataFrame) -> pd.Series:
    """Even if the time was ruled out, for which a stored row may have only the reason."""
    return side.time_us.notna() | side.ruled_out.isin(RULED_OUT) | side.reason.isin(RULED_OUT)


def _time_changes(a: pd.DataFrame, b: pd.DataFrame, drift_percent: float | None) -> pd.DataFrame:
    """`time_change` of all rows at once. The verdict is of B against A, by the rule that judges a speedup."""
    log_ratio = (_log(b.time_us) - _log(a.time_us)).clip(-MAX_LOG, MAX_LOG)
    noise_a, noise_b = ((_log(side.speedup_high) - _log(side.speedup_low)) / 2 for side in (a, b))
    drift = np.maximum(_drift(a), _drift(b)) if drift_percent is None else drift_percent / 100
    spread = np.hypot(noise_a, noise_b) + np.log1p(drift)
    ratio, low, high = (
        np.exp(log.clip(-MAX_LOG, MAX_LOG)) for log in (log_ratio, log_ratio - spread, log_ratio + spread)
    )
    margin = 1 + _MIN_EFFECT_PERCENT / 100
    verdict = pd.Series("tie", a.index, object).where(low.notna(), None)
    verdict[(high < 1) & (ratio < 1 / margin)] = "faster"
    verdict[(low > 1) & (ratio > margin)] = "slower"
    return pd.DataFrame(dict(zip(_RATIOS, (ratio, low, high), strict=True)) | {"verdict": verdict})


def _log(figures: pd.Series) -> pd.Series:
    """Other tools write 0 or -1 for what they did not measure."""
    return pd.Series(np.log(figures.where(figures > 0)))


def _drift(side: pd.DataFrame) -> pd.Series:
    on_gpu = GPU_DRIFT + GPU_DRIFT_US / side.time_us.where(side.time_us > 0)
    return on_gpu.mask(side.device == "cpu", CPU_DRIFT)


def _changes(a: pd.DataFrame, b: pd.DataFrame) -> pd.Series:
    # `built` shows that a file compiles, and no more than that.
    compiles = (a.status == Status.COMPILE_ERROR) & (b.status == Status.BUILT)
    return pd.Series(Change.SAME_STATUS.value, a.index).case_when(
        [
            (a.status.isna(), Change.ADDED.value),
            (b.status.isna(), Change.REMOVED.value),
            (is_failed(b) & ~is_failed(a), Change.NEWLY_FAILING.value),
            (is_failed(a) & ((b.status == Status.PASS) | compiles), Change.FIXED.value),
            (a.status != b.status, Change.STATUS_CHANGED.value),
        ]
    )


def _aligned(results: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """KernelBench's results know a problem by its number alone, and have only lenient verdicts."""
    places = {name: kernelbench.level_and_number(name) for name in others.problem.unique()}
    names = {kernelbench.problem_name(*place): name for name, place in places.items() if place}
    problems = map_text(results.problem, lambda name: names.get(name, name))
    if (is_renamed := problems != results.problem).any():
        cases = results.case.mask(is_renamed & (others.case.nunique() == 1), others.case.iloc[0])
        results = latest(results.assign(problem=problems, case=cases))
    return _as_lenient(results) if (others.protocol == kernelbench.PROTOCOL).all() else results


def _as_lenient(strict: pd.DataFrame) -> pd.DataFrame:
    results = strict.copy()
    has_both = (strict.protocol != kernelbench.PROTOCOL) & strict.lenient.notna()
    right = has_both & (strict.lenient == kernelbench.CORRECT)
    results.loc[has_both & may_be_timed(strict), "status"] = Status.INCORRECT.value
    results.loc[right, ["status", "reason", "problem_flaw"]] = [Status.PASS.value, None, None]
    results.loc[has_both, "time_us"] = strict.lenient_time_us.where(right)
    results.loc[has_both, "speedup"] = strict.lenient_speedup.where(right)
    return results
