"""Results survive a CSV, and a spreadsheet."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from harness.core.errors import UsageError
from harness.core.result import Result, Status
from harness.results.csv_file import csv_header, csv_line
from harness.results.load import read_results

# Made-up rows in format version 1, which every later version has to read. Never write this file again.
SAMPLE = Path(__file__).parents[1] / "samples" / "results_format_1.csv"
ROW = Result("p", "s", "c", "cuda", "cuda:0", Status.PASS)
SHORT_HEADER = ["problem", "solution", "case", "backend", "device", "status", "time_us"]


def spell(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def read(tmp_path, content, name="results.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_results(tmp_path / name)


def times(tmp_path, delimiter, cells):
    rows = [["p", f"s{at}", "c", "cuda", "cpu", "pass", cell] for at, cell in enumerate(cells)]
    return [result.time_us for result in read(tmp_path, spell([SHORT_HEADER, *rows], delimiter))]


def test_format_1_stays_readable():
    fused, baseline, typo, masked = read_results(SAMPLE)
    assert fused.key == ("softmax", "fused", "4096x1024")
    assert (fused.time_us, fused.speedup_low, fused.max_abs_error) == (15.75, 1.975, 1.25e-07)
    assert (baseline.role, baseline.scored) == ("baseline", False)
    assert (typo.line, typo.message) == (17, '-x: "größe" is undefined; see a[i], b\n1 error')
    assert (masked.reason, masked.time_us) == ("interpreted", None)


@pytest.mark.slow
@settings(deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.sampled_from("=+-@'\"\t\r\n ,;\\a") | st.characters()), st.floats())
@example("=1+1", 1.234)
@example("\udcff", 1.234e-5)
@example("", 0.0)
def test_any_text_round_trips_and_is_no_formula(tmp_path, text, number):
    result = replace(ROW, solution=text, message=text, time_us=number)
    assert read(tmp_path, csv_header() + csv_line(result)) == [result]
    cells = next(csv.reader(io.StringIO(csv_line(replace(result, time_us=None)))))
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)


def with_decimal_commas(rows):
    return [[cell.replace(".", ",") if cell[:1].isdigit() else cell for cell in row] for row in rows]


SAVED_AGAIN = {
    "bom": lambda rows: spell(rows).encode("utf-8-sig"),
    "utf-16 tabs": lambda rows: spell(rows, "\t").encode("utf-16"),
    "windows-1252": lambda rows: spell(rows).encode("cp1252"),
    "decimal commas": lambda rows: spell(with_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda rows: spell(with_decimal_commas(rows), quoting=csv.QUOTE_ALL),
    "titles": lambda rows: "sep=;\n" + spell([['My "run', ""], [], *rows, ["", ""], ["Total"]], ";"),
    "columns": lambda rows: spell(["note", *reversed(row), ""] for row in rows),
    "header": lambda rows: spell([[name.replace("_", " ").title() for name in rows[0]], *rows[1:]]),
    "comma in a heading": lambda rows: spell([[*row, "Notes, mine"] for row in rows], ";"),
    "no format_version": lambda rows: spell([rows[0], *([*row[:-1], ""] for row in rows[1:])]),
    "concatenated": lambda rows: spell(rows + rows),
}


@pytest.mark.parametrize("how", SAVED_AGAIN)
def test_a_spreadsheet_changes_nothing(tmp_path, how):
    rows = list(csv.reader(io.StringIO(SAMPLE.read_text("utf-8"))))
    assert read(tmp_path, SAVED_AGAIN[how](rows)) == read_results(SAMPLE)


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["1.234"], [1.234]),
        (";", ["1.234", "2,5"], [1234, 2.5]),
        (";", ["1,234", "0,125"], [1.234, 0.125]),
        (";", ["1,975", "2,5", "1.25e-07"], [1.975, 2.5, 1.25e-7]),
        (",", ["1,234", "2.5"], [1234, 2.5]),
        (";", ["1.234,5", "1\xa0234", "1,25E-07", "n/a"], [1234.5, 1234, 1.25e-7, None]),
    ],
)
def test_other_numbers_settle_the_decimal_mark(tmp_path, delimiter, cells, expected):
    assert times(tmp_path, delimiter, cells) == expected


def test_a_column_left_as_text_does_not_unsettle_the_others(tmp_path):
    rows = [[*"psccc", "pass", "18,088", "0.5"], [*"ptccc", "pass", "2,5", "1.234"]]
    results = read(tmp_path, spell([[*SHORT_HEADER, "max_abs_error"], *rows], ";"))
    assert [(result.time_us, result.max_abs_error) for result in results] == [(18.088, 0.5), (2.5, 1.234)]


@pytest.mark.parametrize(("delimiter", "cell"), [(";", "1.234"), (",", "1,234"), ("\t", "1,234")])
def test_an_ambiguous_number_is_refused(tmp_path, delimiter, cell):
    with pytest.raises(UsageError, match=r"results.csv:3: time_us .* 1.234 or 1234") as caught:
        times(tmp_path, delimiter, ["7", cell])
    assert "1234 or 1.2340" in caught.value.hint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("a,b\n1,2\n", "no header"),
        (csv_header() + csv_line(ROW)[:20], ":2: 6 cells"),
        (csv_header() + csv_line(ROW).replace("pass", "pas"), "Did you mean 'pass'"),
        (csv_header() + csv_line(replace(ROW, role="candidate.")), "unknown role"),
        (csv_header() + csv_line(replace(ROW, format_version=2)), "Upgrade kernelgauge"),
        ("problem,kernel,status,format_version\np,k,shiny,2\n", "format_version is 2"),
        (spell([SHORT_HEADER, [*"psccc", "pass", "1", "5"]]), ":2: 8 cells"),
        (spell([SHORT_HEADER, [*"psccc", "pass", "3 ms"]]), ":2: time_us cannot be '3 ms'"),
        (
            spell([[*SHORT_HEADER, "note"]]) + 'p,s,c,c,c,pass,1,"odd\np,t,c,c,c,crash,,\n',
            ":2: a quote is not",
        ),
        (spell([SHORT_HEADER, [*"psccc", "pass", *"1" * 20]]), "more cells than its header"),
        (spell([SHORT_HEADER]) + "p,s,c,c,c,pass,1\x005\n", "NUL"),
        (spell([SHORT_HEADER, [*"psccc", "pass", "inf"]]), ":2: time_us cannot be 'inf'"),
        (spell([[*SHORT_HEADER, "Time us"]]), "two columns"),
        (json.dumps(ROW.to_dict() | {"time_us": "fast"}), ":1: time_us cannot be"),
        (json.dumps(ROW.to_dict() | {"status": "crash", "speedup": 2}), "cannot have a speedup"),
        ("{broken\n" + json.dumps(ROW.to_dict()), ":1: this line is not"),
    ],
)
def test_bad_files_say_what_is_wrong(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_a_run_folder_gives_its_latest_rows_and_ignores_a_torn_last_line(tmp_path):
    with pytest.raises(UsageError, match="has no results"):
        read_results(tmp_path)
    rows = [replace(ROW, status=Status.HARNESS_ERROR), replace(ROW, case="d"), ROW]
    (tmp_path / "results.csv").write_text(csv_header() + csv_line(rows[0]))
    assert read_results(tmp_path) == rows[:1]
    lines = [json.dumps(row.to_dict()) for row in rows]
    (tmp_path / "results.jsonl").write_text("\n".join([*lines, '{"problem": "p", "sol']))
    assert read_results(tmp_path) == [ROW, rows[1]]
