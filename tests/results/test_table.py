"""`load_results`, the CSV's added columns, and a Result in a notebook."""

import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
from scenarios import CHECKOUT

from harness import Result, UsageError, load_results
from harness.results.load import read_results
from harness.results.run_folder import RunFolder

ADDED = ["run", "level", "problem_id", "sample_id", "scored"]
SAMPLE = Result("level2_19_ReLU", "sample_3", "default", "cuda", "cuda:0", "pass", time_us=2.5, line=7)
NAMED = Result("softmax", "mine", "small", "triton", "cpu", "fragile")


def make_run(path, *rows):
    folder = RunFolder.create(path, {"name": "run"}, {})
    for row in rows:
        folder.append(row)
    folder.close("finished")
    return path


def ids(table):
    return table[ADDED].astype(object).where(table[ADDED].notna(), None).to_numpy().tolist()


def test_the_table_and_the_csv_say_where_each_row_belongs(tmp_path):
    rows = [SAMPLE, replace(SAMPLE, solution="gpt/sample_0", problem_flaw="zeros pass"), NAMED]
    run = make_run(tmp_path / "monday", *rows)
    expected = [["monday", 2, 19, 3, True], ["gpt", 2, 19, 0, False], ["monday", None, None, None, False]]
    assert ids(load_results(run)) == ids(pd.read_csv(run / "results.csv")) == expected
    pd.testing.assert_frame_equal(load_results(str(run / "results.csv")), load_results(run))


@pytest.mark.parametrize(
    ("time_us", "baseline_us", "bound", "score"),
    [
        (50, 50, "memory", 0.5),
        (20, 50, "compute", 0.8),
        (170, 50, "launch", 0.2),
        (9, 50, "memory", 1),  # past a ceiling that was measured
        (20, 10, "memory", 0),  # the baseline is at the limit
        (20, 50, None, None),
    ],
)
def test_sol_execbenchs_score_for_a_limit_of_10_us(tmp_path, time_us, baseline_us, bound, score):
    row = replace(
        SAMPLE, time_us=time_us, speedup=baseline_us / time_us, ceiling_share=10 / time_us, bound=bound
    )
    run = make_run(tmp_path / "a", NAMED, row)
    for table in (load_results(run), pd.read_csv(run / "results.csv")):
        assert list(table.sol_score.fillna(-1)) == [
            -1,
            pytest.approx(-1 if score is None else score, abs=1e-5),
        ]


def test_the_types_do_not_depend_on_the_rows(tmp_path):
    runs = [make_run(tmp_path / str(n), *rows) for n, rows in enumerate([[], [NAMED], [SAMPLE]])]
    empty, *others = (load_results(*given).dtypes.astype(str).to_dict() for given in [*zip(runs), runs])
    assert others == [empty] * 3
    assert [empty[name] for name in ("time_us", "line", "level", "scored")] == [
        "float64",
        "Int64",
        "Int64",
        "bool",
    ]


def test_a_run_of_the_release_gets_the_columns_too(tmp_path):
    run = shutil.copytree(CHECKOUT / "tests/samples/run_format_1", tmp_path / "old")
    expected = [["old", 1, 1, sample, sample == 0] for sample in range(3)]
    assert sorted(ids(load_results(run))) == sorted(ids(load_results(run / "results.csv"))) == expected


def test_runs_with_one_name_stay_apart_and_a_file_counts_once(tmp_path):
    a, b = (make_run(tmp_path / name / "out", SAMPLE) for name in "ab")
    assert list(load_results(a, b, a / "results.jsonl").run) == [str(a), str(b)]


def test_a_saved_table_of_several_runs_loses_no_row(tmp_path):
    table = load_results(*(make_run(tmp_path / name, SAMPLE, NAMED) for name in "ab"))
    table.to_csv(saved := tmp_path / "all.csv", index=False)
    pd.testing.assert_frame_equal(load_results(saved), table)
    assert [row.solution for row in read_results(saved)] == ["a/sample_3", "a/mine", "b/sample_3", "b/mine"]


def test_scored_follows_the_status_and_not_an_edited_cell(tmp_path):
    path = make_run(tmp_path / "a", SAMPLE) / "results.csv"
    path.write_text(path.read_text().replace(",pass,", ",incorrect,"))
    assert list(load_results(path).scored) == [False]


@pytest.mark.parametrize(
    ("runs", "told"), [([], "one or more"), ([["a"]], r"\(\*runs\)"), (["gone"], "gone: No such")]
)
def test_bad_arguments_get_a_clear_error(runs, told):
    with pytest.raises(UsageError, match=told):
        load_results(*runs)


def notebook_cells(result):
    return {row[0].text: "".join(row[1].itertext()) for row in ElementTree.fromstring(result._repr_html_())}


def test_a_result_shows_in_a_notebook_what_was_measured():
    timed = replace(SAMPLE, speedup=2.0, speedup_low=1.9, speedup_high=2.1, verdict="faster", line=None)
    assert notebook_cells(timed) == {
        "solution": "level2_19_ReLU/sample_3 [default]",
        "status": "pass",
        "device": "cuda:0",
        "time": "2.50 us",
        "speedup": "2x faster (1.9 to 2.1)",
    }


def test_users_text_stays_text_in_a_notebook():
    text = "</pre><script>alert(1)</script> &amp; {0}\nT<float>"
    assert notebook_cells(replace(NAMED, message=text))["message"] == text
