"""How `tune` picks its winner. The scheduler is real, and a formula stands in for the device."""

import contextlib
import json
from collections import Counter
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from scenarios import REFERENCE, torch_candidate, write_problem

from harness.cli import main
from harness.core.result import Result, Status
from harness.evaluator.executor import Outcome
from harness.evaluator.scheduler import Scheduler
from harness.tuning import tuner

SOURCE = "A = 1\nB = 1\n" + torch_candidate("x + A * B")


class Device:
    """An executor and its one runner. `time_of(A, B, case, earlier measurements)` may give a status."""

    builders, patience_s = 1, 0.0
    name, kind, capacity, needs_quiet = "cuda:0", "cuda", 1, False
    interrupt = release = close = staticmethod(lambda *_: None)

    def __init__(self):
        self.time_of, self.measured, self.clock = None, Counter(), 0.0

    def start(self, add):
        add(self)

    def build(self, job, alone):
        return self.kind

    def environment(self):
        return {}

    def judge(self, job, upcoming):
        a, b = (int(line.split()[-1]) for line in job.source.splitlines()[:2])
        for case in job.cases:
            fields = job.settled[case.name].to_fields() if case.name in job.settled else self._row(a, b, case)
            yield Outcome(Result(case=case.name, device=self.name, **job.identity(), **fields))

    def _row(self, a, b, case):
        found = self.time_of(a, b, case.name, self.measured[a, b, case.name])
        self.measured[a, b, case.name] += 1
        self.clock += 1
        if isinstance(found, Status):
            return {"status": found}
        if found == "busy":
            return {"status": Status.PASS, "reason": "busy"}
        speedups = {"speedup": 200 / found, "speedup_low": 199 / found, "speedup_high": 201 / found}
        return {"status": Status.PASS, "time_us": float(found), "judge_s": 1.0, **speedups}


@pytest.fixture
def device(tmp_path, monkeypatch):
    write_problem(tmp_path, {"mine": SOURCE}, REFERENCE + "n = 'small'\n")
    (tmp_path / "problems/tiny/problem.yaml").write_text("shapes: [{n: small}, {n: large}]\n")
    device = Device()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuner, "Evaluator", lambda *_: contextlib.closing(Scheduler(device)))
    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: device.clock))
    monkeypatch.setattr("harness.cli.evaluation.write_report", lambda _: None)  # drawing takes a second
    return device


def invoke(*options):
    return CliRunner().invoke(main, ["tune", "tiny/mine", "-o", "out", *options], catch_exceptions=False)


def tune(*options, code=0):
    """The JSON objects by their values, the winner first."""
    done = invoke("--json", *options)
    assert done.exit_code == code, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    points = {tuple(each["point"].values()): each for each in lines}
    assert len(points) == len(lines)
    return points


def winners(points):
    return [values for values, point in points.items() if point["winner"]]


def test_the_winner_is_best_over_all_cases_and_each_case_has_its_own_best(device):
    times = {1: (400, 400), 2: (100, 400), 3: (150, 150), 4: (400, 100)}
    device.time_of = lambda a, b, case, _: b * times[a][case == "large"]
    points = tune("--grid", "A=1:4:1", "--grid", "B=1,2")
    assert (len(points), winners(points)) == (8, [(3, 1)])
    assert {at: each["best_for"] for at, each in points.items() if each["best_for"]} == {
        (2, 1): ["small"],
        (4, 1): ["large"],
    }
    assert (points[3, 1]["time_us"], points[3, 1]["remeasured"]) == (150, True)
    assert [device.measured[a, 1, "small"] for a in times] == [2, 2, 2, 1]  # A=1 is the file's own


def test_a_lucky_first_time_does_not_win(device):
    device.time_of = lambda a, b, case, earlier: 50 if a == 4 and not earlier else 100 * a
    points = tune("--grid", "A=2,3,4")
    assert winners(points) == [(2,)]
    assert points[4,]["time_us"] == 400


@pytest.mark.parametrize("status", [Status.INCORRECT, Status.FRAGILE, Status.TORCH_ONLY, Status.SKIPPED])
@pytest.mark.parametrize("when", [0, 1])
def test_a_point_that_is_not_right_once_on_one_case_is_best_for_nothing(device, status, when):
    device.time_of = lambda a, b, case, earlier: status if (a, case, earlier) == (2, "large", when) else 10**a
    points = tune("--grid", "A=2,3")
    assert winners(points) == [(3,)]
    assert [points[2,][key] for key in ("status", "time_us", "best_for")] == [status, None, []]


@pytest.mark.parametrize("budget", [(), ("--budget", "1000")])
@pytest.mark.parametrize("spoilt", [{0}, {1}, {0, 1}])
def test_a_point_whose_time_other_work_has_spoilt_can_still_win(device, spoilt, budget):
    def time_of(a, b, case, earlier):
        return "busy" if (a, case) == (2, "small") and earlier in spoilt else 10**a

    device.time_of = time_of
    assert winners(tune("--grid", "A=2,3,4", *budget)) == [(2,)]


def test_a_busy_machine_does_not_stretch_the_budget(device):
    device.time_of = lambda *_: "busy"
    tune("--grid", "A=1:12:1", "--budget", "30", code=3)
    assert device.clock <= 30 + 2 * tuner.FINALISTS


def test_a_machine_that_stays_busy_is_named_and_resuming_tries_again(device):
    device.time_of = lambda *_: "busy"
    done = invoke("--grid", "A=2,3")
    assert (done.exit_code, "too busy" in done.stderr, device.measured[2, 1, "small"]) == (3, True, 3)
    device.time_of = lambda a, *_: "busy" if a == 2 else 10**a
    assert "a faster one may be missed" in invoke("--resume").stderr
    device.time_of = lambda a, *_: 10**a
    assert winners(tune("--resume")) == [(2,)]


@pytest.mark.parametrize(("status", "code"), [("crash", 1), ("problem_error", 2), ("built", 3)])
def test_with_no_winner_nothing_is_written(device, tmp_path, status, code):
    device.time_of = lambda *_: Status(status)
    assert winners(tune("--grid", "A=1,2", "--write", code=code)) == []
    assert [path.name for path in tmp_path.glob("solutions/tiny/*")] == ["mine.py"]


def test_a_budget_drops_clear_losers_after_one_case(device):
    device.time_of = lambda a, *_: {1: 100, 2: 101, 3: 102, 4: 103, 5: 104, 6: 130, 7: 900}[a]
    points = tune("--grid", "A=1:7:1", "--budget", "1000")
    assert (winners(points), points[6,]["status"], points[7,]["reason"]) == ([(1,)], "pass", "dropped")
    assert device.measured[7, 1, "large"] == 0


def test_a_budget_that_is_too_small_still_gives_a_measured_winner(device):
    device.time_of = lambda a, *_: Status.CRASH if a == 1 else 100
    points = tune("--grid", "A=1:9:1", "--budget", "0.5")
    assert (set(points), winners(points), points[2,]["remeasured"]) == ({(1,), (2,)}, [(2,)], True)


def test_a_large_space_is_searched_within_the_budget(device):
    device.time_of = lambda a, b, *_: 100 + abs(a - 700) + abs(b - 200)
    points = tune("--grid", "A=1:1000:1", "--grid", "B=1:1000:1", "--case", "small", "--budget", "120")
    assert 100 < len(points) < device.clock <= 125
    # Points drawn at random take 730 on average, and one in 50 takes less than 200.
    assert sum(each["time_us"] < 200 for each in points.values()) > 15


def test_without_a_budget_a_search_ends_after_a_fixed_number_of_distinct_points(device, monkeypatch):
    monkeypatch.setattr(tuner, "MOST_POINTS", 24)
    device.time_of = lambda a, b, *_: Status.CRASH if a == b else 100 * a * b
    assert len(tune("--grid", "A=1:5:1", "--grid", "B=1:5:1", "--case", "small")) == 24


def test_resuming_keeps_rows_only_while_the_file_is_the_same(device, tmp_path):
    device.time_of = lambda a, *_: 100 * a
    tune("--grid", "A=1,2")
    assert winners(tune("--resume")) == [(1,)]
    assert (device.measured[1, 1, "small"], device.measured[2, 1, "small"]) == (3, 1)
    (tmp_path / "solutions/tiny/mine.py").write_text(SOURCE.replace("B = 1", "B = 5"))
    device.time_of = lambda a, *_: 1000 / a
    assert winners(tune("--resume")) == [(2,)]
    assert "another --grid" in invoke("--resume", "--grid", "A=1,3").stderr
    assert "tune --resume" in CliRunner().invoke(main, ["run", "--resume", "-o", "out"]).stderr


@pytest.mark.parametrize(
    ("gate", "code"), [("--min-speedup=1.9", 0), ("--min-speedup=2", 1), ("--require=pass", 1)]
)
def test_the_speedup_is_asked_of_the_winner_and_a_pass_of_every_point(device, gate, code):
    device.time_of = lambda a, *_: Status.CRASH if a == 3 else 100 * a
    assert winners(tune("--grid", "A=1,2,3", gate, code=code)) == [(1,)]


@pytest.mark.parametrize(
    ("time_us", "words"), [(50, "2.00x as fast as with the file's values."), (99, "within the noise.")]
)
def test_the_table_says_what_was_gained(device, time_us, words):
    device.time_of = lambda a, *_: {1: 100, 2: time_us, 3: Status.TIMEOUT}[a]
    lines = invoke("--grid", "A=1,2,3").stdout.splitlines()
    assert lines[1].startswith("* A=2") and lines[3].split() == ["A=3", "timeout", "timeout"]
    assert "Winner: A=2" in lines and lines[-1].endswith(words)


def test_a_refused_grid_leaves_no_run(device, tmp_path):
    done = invoke("--grid", "C=1,2")
    assert (done.exit_code, "The constants of mine.py are A, B." in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
