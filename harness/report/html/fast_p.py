"""fast_p: the share of candidate rows that are scored and more than p times as fast as the reference.

The speedup is the estimate itself, so a tie at 1.004 is above 1. A row counts on the device that it names.
On a machine with a GPU, C++ for the CPU that fails to compile names the GPU.
"""

import bisect
import math
from collections import Counter
from dataclasses import dataclass, field

from harness.core.result import Result, Status
from harness.languages import LANGUAGES
from harness.report.cells import device_label

_CANNOT_JUDGE = "from a problem that cannot judge"
_NOT_COUNTED = {
    Status.BUILT: "built",
    Status.SELF_CHECKED: "self-checked",
    Status.SKIPPED: "skipped",
    Status.PROBLEM_ERROR: "with a fault of the reference",
    Status.HARNESS_ERROR: "with a fault of the machine",
}
_MAX_OCTAVES = 6


@dataclass(slots=True)
class Curve:
    """The counted rows of one device."""

    rows: int = 0
    untimed: int = 0
    speedups: list[float] = field(default_factory=list)  # of the scored rows, sorted by `FastP.curves`

    def above(self, p: float) -> int:
        return len(self.speedups) - bisect.bisect_right(self.speedups, p)

    def octaves(self) -> range:
        """The powers of two that the axis spans: around every speedup, unless one is far out."""
        low = math.ceil(math.log2(self.speedups[0])) - 1
        high = math.ceil(math.log2(self.speedups[-1]))
        return range(max(min(low, -1), -_MAX_OCTAVES), min(max(high, 1), _MAX_OCTAVES) + 1)

    def steps(self, width: int) -> list[tuple[int, float]]:
        """Where along `width` pixels the share changes, and to what."""
        octaves = self.octaves()
        steps: list[tuple[int, float]] = []
        for x in range(width + 1):
            share = self.above(2 ** (octaves[0] + (len(octaves) - 1) * x / width)) / self.rows
            if not steps or share != steps[-1][1]:
                steps.append((x, share))
        return steps


class FastP:
    """Counts by case, because only a row that ran can say that its problem cannot judge."""

    def __init__(self) -> None:
        self._cases: dict[tuple[str, str, str], Curve] = {}
        self._flawed: set[tuple[str, str]] = set()
        self._left_out: Counter[str] = Counter()

    def add(self, result: Result) -> None:
        if result.problem_flaw:
            self._flawed.add((result.problem, result.case))
        if result.role != "candidate":
            return
        if why := _why_not_counted(result):
            self._left_out[why] += 1
            return
        case = self._cases.setdefault((device_label(result), result.problem, result.case), Curve())
        case.rows += 1
        if result.scored and result.speedup is not None and result.speedup > 0:
            case.speedups.append(result.speedup)
        elif result.scored:
            case.untimed += 1

    def curves(self) -> dict[str, Curve]:
        curves: dict[str, Curve] = {}
        for (device, problem, name), case in self._cases.items():
            if (problem, name) not in self._flawed:
                curve = curves.setdefault(device, Curve())
                curve.rows += case.rows
                curve.untimed += case.untimed
                curve.speedups += case.speedups
        for curve in curves.values():
            curve.speedups.sort()
        return curves

    def left_out(self) -> Counter[str]:
        """How many candidate rows are on no curve, by cause."""
        flawed = sum(case.rows for key, case in self._cases.items() if key[1:] in self._flawed)
        return self._left_out + Counter({_CANNOT_JUDGE: flawed})


def _why_not_counted(result: Result) -> str | None:
    if result.status in _NOT_COUNTED:
        return _NOT_COUNTED[result.status]
    if result.reason == "interpreted":
        return "interpreted"
    # Had it been right it would be built or interpreted, so counting it could only lower the curve.
    for_gpu = {each.name for each in LANGUAGES} & set(result.backend.split("+"))
    if for_gpu and result.device == "cpu" and result.time_us is None:
        return "of GPU code that had no GPU"
    return None
