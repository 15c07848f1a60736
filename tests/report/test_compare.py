"""`compare`: its verdicts, exit code, warnings and outputs."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from harness.cli import main
from harness.core.result import Result
from harness.report.compare import compare_results
from harness.report.time_change import time_change
from harness.results.csv_file import csv_header, csv_line
from harness.results.frame import records, to_frame
from harness.results.load import read_results

SAMPLE = Path(__file__).parents[1] / "samples" / "results_format_1.csv"
RECORDED = {"versions": "torch=2.11 triton=3.6 driver=580", "method": "cuda-events cold-l2"}


def row(solution, status="pass", **fields):
    plain = Result("softmax", solution, "4096x1024", "triton", "cuda:0", status, device_name="GPU A")
    return replace(plain, **fields)


def timed(solution, time_us, status="pass", spread=1.02, **fields):
    figures = {"time_us": time_us, "speedup": 2.0, "speedup_low": 2 / spread, "speedup_high": 2 * spread}
    return row(solution, status, **figures | fields)


@pytest.fixture
def compare(tmp_path):
    def run(a, b, *options):
        paths = [a if isinstance(a, Path) else tmp_path / "a.csv", tmp_path / "b.csv"]
        for path, results in zip(paths, (a, b), strict=True):
            if path is not results:
                path.write_text(csv_header() + "".join(map(csv_line, results)), "utf-8")
        return CliRunner().invoke(main, ["compare", *map(str, paths), *options])

    return run


@pytest.mark.parametrize(
    ("a", "b", "change", "verdict"),
    [
        (timed("s", 10.0), timed("s", 12.0), "same_status", "slower"),
        (timed("s", 10.0), timed("s", 8.0), "same_status", "faster"),
        (timed("s", 10.0), timed("s", 12.0, spread=1.3), "same_status", "tie"),
        (timed("s", 100.0, spread=1.003), timed("s", 103.0, spread=1.003), "same_status", "slower"),
        (timed("s", 10.0), timed("s", 20.0, speedup_low=None), "same_status", None),
        (timed("s", 10.0), timed("s", -1.0), "same_status", None),
        (row("s", "built"), row("s", "crash"), "newly_failing", None),
        (row("s"), row("s", "harness_error"), "status_changed", None),
        (row("s", role="baseline"), row("s", "crash", role="baseline"), "status_changed", None),
        (row("s", "incorrect"), row("s"), "fixed", None),
        (row("s", "compile_error"), row("s", "built"), "fixed", None),
        (row("s", "incorrect"), row("s", "built"), "status_changed", None),
    ],
)
def test_changes_and_verdicts(a, b, change, verdict):
    (pair,) = records(compare_results(to_frame([a]), to_frame([b])).changes)
    assert (pair.change, pair.verdict) == (change, verdict)


@pytest.mark.parametrize(
    ("a_us", "b_us", "spread", "device"),
    [(127.42, 130.11, 1.002, "cuda:0"), (4.58, 4.85, 1.017, "cuda:0"), (8.2, 9.8, 1.035, "cpu")],
)
def test_measured_drift_of_unchanged_code_is_a_tie(compare, a_us, b_us, spread, device):
    a, b = ([timed("s", time_us, spread=spread, device=device)] for time_us in (a_us, b_us))
    assert "1 tie" in compare(a, b).stdout
    assert "1 slower" in compare(a, b, "--drift", "0").stdout


def test_the_interval_is_both_noises_and_the_drift(compare):
    a, b = [timed("s", 100.0, spread=1.03)], [timed("s", 120.0, spread=1.04)]
    record = json.loads(compare(a, b, "--json").stdout)
    width = 1.0503 * 1.022  # 3% and 4% in quadrature; 2% and 0.2 us of 100
    expected = pytest.approx((1.2 / width, 1.2 * width), rel=1e-4)
    assert (record["time_ratio_low"], record["time_ratio_high"]) == expected
    assert "+20.0% slower  +11.8% to +28.8%" in compare(a, b).stdout
    assert (
        "1 tie" in compare([timed("s", 100.0, spread=1)], [timed("s", 100.5, spread=1)], "--drift=0").stdout
    )


def test_absurd_numbers_give_valid_json(compare):
    done = compare([timed("s", 1e-300, spread=1e300)], [timed("s", 1e300)], "--json")
    assert json.loads(done.stdout, parse_constant=pytest.fail)["verdict"] == "tie"


def test_by_default_only_a_newly_failing_row_exits_with_1(compare):
    before = [timed("s", 10.0), timed("t", 10.0), row("gone")]
    slower = compare(before, [timed("s", 40.0), timed("t", 10.0), row("new")])
    assert (slower.exit_code, slower.stderr) == (0, "")
    assert all(part in slower.stdout for part in ("+300.0% slower", "+100.0% over 2", "1 added, 1 removed"))
    broken = compare(before, [row("s", "incorrect")])
    assert (broken.exit_code, "1 newly failing" in broken.stdout) == (1, True)


@pytest.mark.parametrize(("percent", "code"), [("0", 1), ("5%", 1), (" 14.0 %", 1), ("15", 0), ("25", 0)])
def test_a_regression_needs_the_low_end_past_the_limit(compare, percent, code):
    arguments = [timed("s", 100.0)], [timed("s", 120.0)], "--fail-on-regression", percent  # from +14.2%
    done = compare(*arguments)
    assert (done.exit_code, done.stderr) == (code, "")
    assert f"%: {code} of 1 scored row" in done.stdout
    assert ("+20.0% regression" in done.stdout) == bool(code)
    assert json.loads(compare(*arguments, "--json").stdout)["regression"] is bool(code)


@pytest.mark.parametrize(
    "fields", [{"role": "baseline"}, {"status": "fragile"}, {"problem_flaw": "constant"}]
)
def test_a_row_that_is_not_scored_is_no_regression(compare, fields):
    done = compare([timed("s", 10.0, **fields)], [timed("s", 99.0, **fields)], "--fail-on-regression=5")
    assert (done.exit_code, "checked nothing" in done.stderr) == (0, True)


ALLOWED_BUT_BUSY = row("t", "torch_only", reason="allowed", ruled_out="busy")


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ([timed("s", 9.0), timed("t", 9.0)], [timed("s", 9.0), row("t", reason="busy")], 3),
        ([timed("s", 9.0), row("t", reason="false_time")], [timed("s", 9.0), timed("t", 99.0)], 3),
        ([timed("s", 9.0), row("t", reason="busy")], [timed("s", 9.0), row("t", reason="busy")], 3),
        ([timed("s", 9.0), ALLOWED_BUT_BUSY], [timed("s", 9.0), ALLOWED_BUT_BUSY], 3),
        (
            [timed("s", 9.0), row("t", reason="interpreted")],
            [timed("s", 9.0), row("t", reason="interpreted")],
            0,
        ),
        ([row("t", reason="interpreted")], [row("t", reason="interpreted")], 3),
        ([timed("s", 9.0)], [timed("renamed", 99.0)], 2),
    ],
)
def test_a_row_with_no_time_does_not_pass_the_check(compare, before, after, code):
    done = compare(before, after, "--fail-on-regression=5")
    assert done.exit_code == code and (not code or "warning" in done.stderr)
    assert compare(before, after).exit_code == 0


def test_rows_that_escape_the_check_are_counted(compare):
    before = [timed(name, 10.0) for name in ("same", "gone", "untimed", "lost")]
    after = [before[0], row("untimed"), row("lost", "harness_error")]
    assert "could not check 3 scored rows" in compare(before, after, "--fail-on-regression=5").stderr


@pytest.mark.parametrize("value", ["-5", "nan", "inf", "five", "", "%", "5%%", "1,5", "1.05x", "9" * 400])
def test_a_bad_percentage_is_refused(compare, value):
    done = compare([row("s")], [row("s")], f"--fail-on-regression={value}")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "--fail-on-regression cannot be" in done.stderr


def test_an_empty_run_and_two_formats_are_refused(compare):
    assert "b.csv holds no results" in compare([row("s")], []).stderr
    assert compare([row("s")], [row("s")], "--json", "--markdown").exit_code == 2


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"device_name": "GPU B"}, "A ran on GPU A and B on GPU B,"),
        ({"versions": "torch=2.11 triton=3.7 nvcc=13"}, "A ran with triton=3.6 and B with triton=3.7,"),
        ({"method": "cuda-events warm-l2"}, "by cuda-events cold-l2 and B by cuda-events warm-l2,"),
        ({"device": "cpu", "device_name": None, "method": "host-clock"}, "A ran on GPU A and B on cpu,"),
    ],
)
def test_a_difference_is_told_once_on_stderr_and_in_markdown(compare, fields, warning):
    a, b = ([timed(name, 10.0, **RECORDED | changed) for name in "st"] for changed in ({}, fields))
    done = compare(a, b, "--json")
    assert [json.loads(line)["verdict"] for line in done.stdout.splitlines()] == ["tie", "tie"]
    assert (done.exit_code, done.stderr.count("warning:"), warning in done.stderr) == (0, 1, True)
    assert warning in compare(a, b, "--markdown").stdout.replace("`", "")


def test_a_no_break_space_is_no_other_gpu(compare):
    assert compare([row("s")], [row("s", device_name="GPU\xa0A")]).stderr == ""


def test_a_file_without_versions_or_method_gives_no_warning(compare):
    done = compare(SAMPLE, [replace(result, **RECORDED) for result in read_results(SAMPLE)])
    assert (done.exit_code, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "text", ["a|b", "a\\|b\\", "`a`` *b*", "<img src=x> [a](b) &amp; _c_", "@team #1 $x$", "a\n\n# b"]
)
def test_users_text_stays_text_in_markdown(compare, text):
    a = timed(text, 10.0, problem=text, case=text, method="host-clock")
    done = compare([a], [replace(a, method=text, time_us=20.0)], "--markdown")
    tokens = MarkdownIt().enable("table").parse(done.stdout)
    inline = [child for token in tokens for child in token.children or ()]
    assert [child.content for child in inline if child.type == "code_inline"] == [
        "host-clock",
        *[" ".join(text.split())] * 4,
    ]
    assert [child.content for child in inline[-4:-1]] == ["10.0 us", "20.0 us", "+100.0% slower"]


@pytest.mark.parametrize("options", [[], ["--markdown"]])
def test_a_long_comparison_keeps_the_rows_that_matter(compare, options):
    added = [timed(f"s{number}", 10.0) for number in range(400)]
    before, after = [row("zebra"), timed("yak", 10.0)], [*added, row("zebra", "crash"), timed("yak", 20.0)]
    done = compare(before, after, "--fail-on-regression=5", *options)
    assert all(part in done.stdout for part in ("zebra", "yak", "--json prints all"))
    assert len(done.stdout.splitlines()) < 310


def test_help_and_the_report_of_a_run_import_neither_torch_nor_pandas():
    code = (
        "import sys, harness.cli, harness.report.html.page\n"
        "harness.cli.main(['--help'], standalone_mode=False)\n"
        "print(sorted({'torch', 'pandas', 'numpy'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert output.endswith(b"\n[]\n")


@pytest.mark.slow
def test_a_run_records_its_versions_and_method(tmp_path):
    (tmp_path / "reference.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return x * 2\n"
        "def get_inputs(): return [torch.randn(64)]\n"
        "def get_init_inputs(): return []\n"
    )
    for name, output in (("right", "x + x"), ("wrong", "x")):
        model = f"import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x): return {output}\n"
        (tmp_path / f"{name}.py").write_text(model)
    run = [sys.executable, Path(__file__).parents[2] / "run.py", "check", "--device", "cpu", "-o", "out"]
    subprocess.run(
        [*run, "reference.py", "right.py", "wrong.py"], cwd=tmp_path, capture_output=True, check=False
    )
    results = read_results(tmp_path / "out" / "results.csv")
    assert {result.solution: result.method for result in results} == {"right": "host-clock", "wrong": None}
    torch = json.loads((tmp_path / "out" / "run.json").read_text())["environment"]["torch"]
    assert {result.versions.split()[0] for result in results} == {f"torch={torch}"}


@pytest.mark.parametrize("drift", [None, 5.0])
def test_whole_columns_give_the_intervals_that_watch_gets_for_one_row(drift):
    choices = itertools.product([None, -1.0, 1e-300, 3.0, 3.3, 1e300], [1.0, 1.3], ["cpu", "cuda:0"])
    sides = [timed("s", time_us, spread=spread, device=device) for time_us, spread, device in choices]
    pairs = list(itertools.product(sides, sides))
    a, b = ([replace(pair[at], case=f"{n:04}") for n, pair in enumerate(pairs)] for at in (0, 1))
    changes = compare_results(to_frame(a), to_frame(b), drift_percent=drift).changes
    for pair, found in zip(pairs, records(changes), strict=True):
        ratio = time_change(*pair, drift)
        expected = pytest.approx((ratio.low, ratio.high), abs=0, rel=1e-9) if ratio else (None, None)
        assert (found.time_ratio_low, found.time_ratio_high) == expected
