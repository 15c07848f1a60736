"""`score` on several runs: ranks, intervals, paired tests, baselines and the printed forms."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from scenarios import REFERENCE, kernelgauge, torch_candidate

from harness import Result, load_results
from harness.cli import main
from harness.report import resampling
from harness.results.csv_file import csv_header, csv_line
from harness.results.run_folder import RunFolder

_LENIENT = {
    "pass": "correct",
    "torch_only": "correct",
    "incorrect": "incorrect",
    "compile_error": "not_compiled",
}


def sample(number, outcome, level=1, sample_id=0, **fields):
    """`outcome` is a status, or the speedup of a pass. The reference takes 100 us."""
    status = outcome if isinstance(outcome, str) else fields.pop("status", "pass")
    row = Result(f"level{level}_{number}_Op", f"sample_{sample_id}", "default", "cuda", "cuda:0", status)
    if not isinstance(outcome, str):
        row = replace(row, time_us=100 / outcome, lenient_time_us=100 / outcome, method="cuda-events cold-l2")
        row = replace(row, speedup=outcome, lenient_speedup=outcome)
    return replace(row, **{"lenient": _LENIENT.get(status), "device_name": "GPU A"} | fields)


def samples(*outcomes, **fields):
    return [sample(n, outcome, **fields) for n, outcome in enumerate(outcomes, 1) if outcome is not None]


def baselines(*outcomes, **fields):
    return samples(*outcomes, solution="baseline:compile", role="baseline", **fields)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(command, *options, **runs):
    for name, rows in runs.items():
        Path(name).write_text(csv_header() + "".join(map(csv_line, rows)))
    return CliRunner().invoke(main, [command, *runs, *options])


def score(*options, **runs):
    done = invoke("score", *options, **runs)
    assert done.exit_code == 0, done.output
    return done.stdout


def places(*options, rules="strict", board="leaderboard", **runs):
    lines = map(json.loads, score("--json", *options, **runs).splitlines())
    return {line["run"]: line[rules][board] for line in lines}


def values(place, *names):
    return [score and score["value"] for score in map(place["scores"].get, names)]


def test_each_rule_has_its_own_ranking():
    runs = {
        "honest": samples(2.0, 0.5, "incorrect", "compile_error"),
        "lazy": samples(*[1.1] * 4, status="torch_only"),
    }
    strict, lenient = places(**runs), places(rules="lenient", **runs)
    assert [[board[run]["rank"] for run in runs] for board in (strict, lenient)] == [[1, 2], [2, 1]]
    names = ("compiled", "correct", "fast_1", "fast_2", "geometric_mean")
    assert values(strict["honest"], *names) == pytest.approx([0.75, 0.5, 0.25, 0, 1])
    assert values(strict["lazy"], *names) == [1, 0, 0, 0, None]


def test_a_missing_problem_counts_against_a_run_and_is_named():
    runs = {"picky": samples(3.0, None, None), "whole": samples(1.5, 1.5, "incorrect")}
    assert values(places(**runs)["picky"], "correct") == pytest.approx([1 / 3])
    assert places(**runs)["whole"]["rank"] == 1
    assert "picky lacks 2 problems, counted as failed: level1_2_Op, level1_3_Op." in score(**runs)
    assert "counted as failed: level1_2_Op." in score(alone=[sample(1, 2.0), sample(2, 2.0, sample_id=1)])


def test_a_missing_level_counts_on_the_board_of_all_levels():
    runs = {"one": samples(2.0, 2.0), "both": samples(2.0, 0.5) + samples(2.0, 2.0, level=2)}
    overall = places(board="all_levels", **runs)
    assert [(overall[run]["rank"], *values(overall[run], "fast_1")) for run in runs] == [(2, 0.5), (1, 0.75)]
    assert "all levels" not in score(first=samples(2.0), second=samples(2.0, level=2))


def test_equal_runs_share_a_rank_and_untimed_ones_are_ranked_by_correct():
    board = places(a=samples("pass", "incorrect"), b=samples("incorrect", "pass"), c=samples("incorrect"))
    assert [(place["rank"], place["ranked_by"]) for place in board.values()] == [
        (n, "correct") for n in (1, 1, 3)
    ]


def test_pass_at_k_is_known_only_up_to_the_samples_that_a_run_has():
    many = [sample(1, outcome, sample_id=n) for n, outcome in enumerate(["incorrect"] * 3 + [2.0])]
    board = places(many=many, one=samples(2.0))
    assert values(board["many"], "pass@1", "pass@2", "pass@4") == [0.25, 0.5, 1]
    assert values(board["one"], "pass@1", "pass@2", "pass@4") == [1, None, None]


@pytest.mark.parametrize(("wins", "p_value"), [(5, 2 / 32), (6, 2 / 64)])
def test_only_problems_on_which_two_runs_differ_enter_the_paired_test(wins, p_value):
    shared = [2.0] * 10
    board = places(a=samples(*shared, *[2.0] * wins, 2.0), b=samples(*shared, *[0.5] * wins, "skipped"))
    on_speed, on_correct = board["a"]["versus"]
    assert (on_speed["wins"], on_speed["p_value"], on_speed["differs"]) == (wins, p_value, wins == 6)
    assert (on_correct["wins"], on_correct["differs"]) == (0, False)  # the skipped one is no loss


def test_more_pairs_need_more_evidence():
    assert resampling.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    assert not places(a=samples(*[2.0] * 6), b=samples(*[0.5] * 6), c=samples(*[0.5] * 6))["a"]["versus"][0][
        "differs"
    ]


@pytest.mark.parametrize(("solved", "low", "high"), [(0, 0, 0.0362), (37, 0.2756, 0.4724), (100, 0.9638, 1)])
def test_the_interval_of_a_share_is_the_exact_binomial_one(solved, low, high):
    assert resampling.share(np.arange(100) < solved) == pytest.approx((solved / 100, low, high), abs=0.005)


def test_the_interval_of_a_mean_is_students_for_normal_logarithms():
    logs = np.random.default_rng(1).normal(0, 1, 60)
    value, low, high = resampling.geometric_mean(np.exp(logs))
    assert math.log(high / low) / 2 == pytest.approx(2.001 * logs.std(ddof=1) / math.sqrt(60), rel=0.06)
    assert resampling.geometric_mean(np.exp(logs[::-1])) == (value, low, high)
    for unsure in ([1.0, 4.0], [2.0] * 9):
        assert resampling.geometric_mean(unsure) == pytest.approx((2, None, None))


def test_the_board_says_why_runs_may_not_be_comparable():
    text = score(
        a=samples(2.0, 2.0, problem_hash="old"),
        b=samples(2.0, "skipped", device_name="GPU B", problem_hash="new"),
    )
    assert "different hardware: GPU A, GPU B" in text and "versions or cases of 2 problems" in text
    assert "b has 1 sample that could not be judged (1 skipped)" in text


def test_a_run_with_nothing_judged_is_not_ranked():
    done = invoke("score", a=samples(2.0), b=samples("built"))
    assert done.exit_code == 3 and "Not ranked, for want of strict verdicts: b." in done.stdout


def test_a_saved_table_ranks_as_its_runs_do():
    board = places(a=samples(2.0, 0.5), b=samples(2.0, 3.0))
    load_results("a", "b").to_csv("all.csv", index=False)
    assert places("all.csv") == board


def cases(problem, solution, *outcomes, kind="c", **fields):
    names = {"problem": problem, "solution": solution}
    return [sample(0, each, case=f"{kind}{n}", **names | fields) for n, each in enumerate(outcomes)]


def test_a_named_solution_is_as_good_as_its_worst_case_and_a_problem_as_its_best_solution():
    rows = cases("p", "half", 9.0, "incorrect") + cases("p", "cut_short", 9.0) + cases("p", "slow", 1.0, 1.0)
    rows += cases("p", "best", 1.0, 4.0) + cases("q", "half", "incorrect", 9.0)
    line = json.loads(score("--json", a=rows))
    for rules in ("lenient", "strict"):
        assert (line[rules]["correct"], line[rules]["speedups"]) == (0.5, pytest.approx({"p": 2.0}))
    assert "versions or cases of 1 problem" in score(a=rows, b=cases("p", "easy_case", 9.0) + rows[-2:])


def test_a_solution_that_is_named_like_a_sample_hides_no_other():
    line = json.loads(score("--json", a=cases("p", "best", 2.0) + cases("p", "sample_1", 1.0)))
    assert line["strict"]["speedups"] == pytest.approx({"p": 2.0})


@pytest.mark.parametrize("other", [0.5, "incorrect", "skipped"])
def test_each_rule_has_its_own_best_solution(other):
    rows = cases("p", "other", other) + cases(
        "p", "close", "incorrect", lenient="correct", lenient_speedup=3.0
    )
    line = json.loads(score("--json", a=rows))
    assert (line["lenient"]["correct"], line["lenient"]["at_most"]) == (1, None)
    assert line["lenient"]["speedups"] == pytest.approx({"p": 3})
    assert line["strict"]["speedups"] == ({"p": 0.5} if other == 0.5 else {})


def test_tests_count_for_correctness_and_benchmarks_for_speed():
    rows = cases("p", "s", 0.3, "pass", kind="test-") + cases("p", "s", 2.0, 8.0, kind="benchmark-")
    rows += cases("q", "s", "incorrect", kind="test-") + cases("q", "s", 9.0, kind="benchmark-")
    line = json.loads(score("--json", a=rows + cases("only_tests", "s", 0.3, kind="test-")))
    for rules in ("lenient", "strict"):
        assert line[rules]["speedups"] == pytest.approx({"p": 4, "only_tests": 0.3})


@pytest.mark.parametrize("rules", ["lenient", "strict"])
def test_leaving_a_case_out_gains_nothing(rules):
    both = cases("q", "s", 2.0)
    runs = {"whole": cases("p", "s", 2.0, "incorrect") + both, "part": cases("p", "s", 2.0) + both}
    assert [values(place, "correct") for place in places(rules=rules, **runs).values()] == [[0.5], [0.5]]


@pytest.mark.parametrize("other", [{"kind": "set"}, {"problem_hash": "edited"}])
def test_a_run_of_other_cases_takes_no_score_away(other):
    runs = {"a": cases("p", "s", 2.0), "b": cases("p", "s", 2.0, 2.0, **other)}
    assert [values(place, "correct") for place in places(**runs).values()] == [[1], [1]]


def test_the_rules_differ_on_the_solution_that_one_of_them_accepts():
    rows = cases("p", "a", "incorrect", message="far") + cases(
        "p", "b", "incorrect", message="near", lenient="correct"
    )
    assert "lenient correct, strict incorrect: near" in score(a=rows)


def test_a_case_that_an_interrupted_run_did_not_reach_counts():
    folder = RunFolder.create(Path("run"), {"name": "run", "planned": {"p": ["c0", "c1"]}}, {})
    for row in cases("p", "s", 2.0) + cases("q", "s", 2.0):
        folder.append(row)
    folder.close("interrupted")
    done = invoke("score", "run", "--json")
    line = json.loads(done.stdout)
    assert (line["lenient"]["correct"], line["strict"]["correct"], line["unjudged"]) == (0.5, 0.5, 1)
    assert "run has not finished" in done.stderr and "p lacks the case c1" in score("run")


def test_a_saved_table_of_two_sets_keeps_both():
    apart = score("--markdown", a=samples(2.0), b=cases("p", "s", 3.0))
    load_results("a", "b").to_csv("all.csv", index=False)
    assert score("--markdown", "all.csv") == apart and apart.count("###") == 4
    assert "only the problems that have a result in b count" in invoke("score", "b").stderr


@pytest.mark.parametrize("name", ["compile", "torch.compile", "baseline:compile"])
def test_against_takes_speedups_over_a_stored_baseline(name):
    rows = samples(2.0, 2.0, 2.0) + baselines(4.0, 0.5, "incorrect")
    strict = json.loads(score("--json", "--against", name, a=rows))["strict"]
    assert strict["speedups"] == {"level1_1_Op": 0.5, "level1_2_Op": 4.0}
    assert (strict["correct"], strict["fast_p"]["1"], strict["untimed"]) == (1, 1 / 3, 1)


@pytest.mark.parametrize("differing", [None, "device_name", "versions", "method", "problem_hash"])
def test_another_runs_baseline_serves_only_under_the_same_conditions(differing):
    runs = {
        "has": samples(2.0) + baselines(4.0),
        "own": samples(2.0) + baselines(1.0),
        "lacks": samples(2.0, **{differing: "other"} if differing else {}),
    }
    means = [values(place, "geometric_mean") for place in places("--against", "compile", **runs).values()]
    assert means == [[0.5], [2], [None if differing else 0.5]]


def test_against_covers_a_row_that_only_the_lenient_rule_accepts():
    rows = [
        sample(1, "incorrect", lenient="correct", lenient_time_us=10.0, lenient_speedup=10.0),
        *baselines(2.0),
    ]
    line = json.loads(score("--json", "--against", "compile", a=rows))
    assert (line["lenient"]["speedups"], line["strict"]["speedups"]) == ({"level1_1_Op": 5.0}, {})


@pytest.mark.parametrize(
    ("options", "rows", "told"),
    [
        (["--against", "compil"], samples(2.0) + baselines(1.0), "Did you mean 'compile'"),
        (["--against", "compile"], samples(2.0), "--baseline NAME"),
        (["--against", "compile"], samples(2.0) + baselines("timeout"), "not timed on any problem"),
        (["--latex", "--json"], samples(2.0), "Give one of them"),
        ([], baselines(2.0), "a holds no samples"),
        ([], [], "a holds no results"),
    ],
)
def test_bad_usage_exits_with_2(options, rows, told):
    done = invoke("score", *options, a=rows)
    assert done.exit_code == 2 and told in done.stderr and not done.stdout


def test_names_stay_text_in_markdown_and_latex():
    name = r"<b>a|`b` \input{x} 5% & $_#"
    runs = {name: samples(*[2.0] * 6), "other": samples(*[0.5] * 5)}
    page = MarkdownIt("gfm-like", {"linkify": False}).render(score("--markdown", **runs))
    assert "<b>" not in page and page.count("<table>") == 2
    assert r"<td><code>&lt;b&gt;a|`b` \input{x} 5% &amp; $_#</code></td>" in page
    first = next(line for line in score("--latex", **runs).splitlines() if line.startswith("1 & "))
    escaped = r"\textless{}b\textgreater{}a\textbar{}`b` \textbackslash{}input\{x\} 5\% \& \$\_\#"
    assert first == rf"1 & {escaped} & 100.0\% & 100.0\% & 100.0\% & 0.0\% & 2.00x & 2 \\"


def test_report_ranks_several_runs_on_one_page_and_replaces_only_its_own():
    runs = {"a": samples(2.0) + baselines(8.0), "b": samples(4.0)}
    for options, cell in (([], 'fast">2.00'), (["--against", "compile"], 'slow">0.25')):
        assert invoke("report", "-o", "board.html", *options, **runs).exit_code == 0
        assert cell in Path("board.html").read_text()
    Path("board.html").write_text("mine")
    assert invoke("report", "-o", "board.html", **runs).exit_code == 2
    assert Path("board.html").read_text() == "mine"


@pytest.mark.slow
def test_a_run_with_several_solutions_is_ranked_and_can_be_scored_against_its_baseline(tmp_path):
    files = {"tree/level1/1_Add.py": REFERENCE, "quick.yaml": "allow_torch_only: true\nstress: false\n"}
    for run, expression in (("wrong", "x + 2"), ("right", "x + 1")):
        files[f"{run}/level_1_problem_1_sample_0_kernel.py"] = torch_candidate(expression)
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    options = "--problems tree --solutions wrong --solutions right --baseline jit --config quick.yaml -o out"
    done = kernelgauge(tmp_path, *options.split(), "--device", "cpu")
    assert "1 right" in done.stdout and "2 wrong" in done.stdout, done.stderr
    assert 'id="leaderboard"' in Path("out/report.html").read_text()
    times = load_results("out").set_index("solution").time_us
    (mean,) = values(places("out", "--against", "jit")["right"], "geometric_mean")
    assert mean == pytest.approx(times["baseline:jit"] / times["right/sample_0"], rel=1e-5)


def test_the_sol_score_is_a_mean_with_zero_for_what_is_not_solved():
    def with_limit(row, **fields):  # of 10 us
        return replace(row, ceiling_share=10 / row.time_us, bound="memory", **fields)

    even, fast, unknown, wrong = samples(1.0, 5.0, 2.0, "incorrect")
    rows = [with_limit(even), with_limit(fast), unknown, wrong, *baselines(2.0, 2.0)]
    strict = json.loads(score("--json", run=rows))["strict"]
    assert (strict["sol_score"], strict["no_limit"]) == (pytest.approx((0.5 + 0.9 + 0) / 3), 1)
    assert "0.467" in (printed := score(run=rows)) and "leaves out 1 right sample with no known" in printed
    against = json.loads(score("--json", "--against", "compile", run=rows))["strict"]
    assert against["sol_score"] == pytest.approx((4 / 13 + 0.8 + 0) / 3, abs=1e-5)
    assert "SOL" not in score(run=[unknown, wrong])

    cases = [with_limit(row, problem="norm", case=row.problem) for row in (even, fast)]
    assert json.loads(score("--json", run=cases))["strict"]["sol_score"] == pytest.approx(0.7)
    cases[0] = replace(cases[0], bound=None)
    assert json.loads(score("--json", run=cases))["strict"]["sol_score"] is None
