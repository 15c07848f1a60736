"""Line mapping, formulas, results and statistics."""

import math
import random
import re

import pytest

from harness.core import formula
from harness.core.lines import find_line
from harness.core.result import Result
from harness.stats import Ratio, paired_ratio
from harness.system.paths import PACKAGE

SOURCE = '''import torch
code = f"""void a() {{
    i += 1;
}}
void b() {{
    i += 1;
    float tile[{SIZE}] = bad;
    printf("x\\\\n");
}}"""
'''
GENERATED = """#include <cuda.h>
void a() {
    i += 1;
}
void b() {
    i += 1;
    float tile[32] = bad;
    printf("x\\n");
}"""


@pytest.mark.parametrize(("number", "line"), [(2, 2), (3, 3), (6, 6), (7, 7), (8, 8), (1, None), (99, None)])
def test_generated_lines_lead_back_to_the_source(number, line):
    assert find_line(GENERATED, number, "\n\n" + SOURCE) == (line and line + 2)


def test_a_result_holds_no_nan_and_no_speedup_for_a_wrong_answer():
    assert Result(*"psccd", "pass", max_abs_error=math.nan).max_abs_error is None
    with pytest.raises(ValueError, match="cannot have a speedup"):
        Result(*"psccd", "incorrect", speedup=2.0)


def test_a_speedup_is_the_ratio_of_totals_with_students_interval():
    ratio = paired_ratio([4, 4, 4], [1, 1, 4])
    half = 4.303 * math.sqrt(0.75) / math.sqrt(3)  # the rounds' relative gaps are 0.5, 0.5 and -1
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((2 / math.exp(half), 2, 2 * math.exp(half)))


@pytest.mark.parametrize("rounds", [3, 12, 20])
def test_the_interval_covers_the_truth_95_times_in_100(rounds):
    noise = random.Random(0)
    ratios = [
        paired_ratio([2 * noise.gauss(1, 0.1) for _ in range(rounds)], [1] * rounds) for _ in range(2000)
    ]
    assert sum(ratio.low < 2 < ratio.high for ratio in ratios) / 2000 == pytest.approx(0.95, abs=0.015)


def test_a_verdict_needs_both_certainty_and_size():
    ratios = [Ratio(1.2, 1.1, 1.3), Ratio(0.8, 0.7, 0.9), Ratio(1.2, 0.9, 1.5), Ratio(1.005, 1.004, 1.006)]
    assert [ratio.verdict(1) for ratio in ratios] == ["faster", "slower", "tie", "tie"]


def test_an_error_common_to_all_rounds_widens_the_interval_to_a_tie():
    exact = paired_ratio([4.1] * 5, [4.0] * 5)
    assert (exact.verdict(1), exact.widened(0.04).verdict(1)) == ("faster", "tie")
    assert exact.widened(0.04).high == pytest.approx(1.025 * math.exp(0.04))


def test_a_wide_upper_end_does_not_lower_the_other():
    widened = Ratio(1.5, 1.45, 3.0).widened(0)
    assert (widened.low, widened.high) == pytest.approx((1.45, 3.0))
    assert widened.verdict(1) == "faster"


def test_a_formula_is_arithmetic_with_a_positive_result():
    assert formula.evaluate("2 * n**2 // 3 + 1e1 - n / 2", {"n": 4}) == 18
    for text in ("n - 4", "1 / (n - 4)", "9**9**9", "shape * 2"):
        with pytest.raises(ValueError, match=r"gives 0|cannot be computed|not a number"):
            formula.evaluate(text, {"n": 4, "shape": (1, 2)})


def test_no_pattern_has_a_possessive_group():
    """Python matches `(?:X)*+` wrongly before 3.11.5, and Debian 12 has 3.11.2. Write `(?>(?:X)*)`."""
    possessive = re.compile(r"(?<!\\)\)[*+?]\+")
    assert not [path for path in PACKAGE.rglob("*.py") if possessive.search(path.read_text())]
