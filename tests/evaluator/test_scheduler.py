"""The scheduler, with stand-ins for builds and GPUs."""

import contextlib
import random
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest
from scenarios import eventually

from harness.core.errors import MachineError
from harness.core.records import Candidate, Case, Problem
from harness.core.result import Result, Status
from harness.core.settings import Settings
from harness.evaluator import queues
from harness.evaluator.executor import Outcome, RunnerLost
from harness.evaluator.job import Job
from harness.evaluator.scheduler import Scheduler
from harness.system import gpus

PATIENCE_S = 60
CASES = (Case("small"), Case("large"))


def job(number, problem="p", device="cuda"):
    candidate = Candidate(Problem(problem, Path(problem), CASES, Settings(), problem), str(number), Path("c"))
    return Job(candidate, list(CASES), device=device)


def ignore(*_):
    pass


class Rows(list):
    append_samples = write_log = staticmethod(ignore)


class DeviceRunner:
    def __init__(self, name, before_row=ignore, kind="cuda", capacity=1):
        self.capacity = capacity
        self.name, self.kind, self.needs_quiet, self.before_row = name, kind, kind == "cpu", before_row

    def judge(self, job, upcoming):
        for case in job.cases:
            self.before_row(job, case)
            yield Outcome(Result(case=case.name, device=self.name, status=Status.PASS, **job.identity()))


class Executor:
    builders, patience_s = 3, 0.0
    interrupt = release = close = staticmethod(ignore)

    def __init__(self, *runners, in_build=ignore):
        self.runners, self.in_build = runners, in_build

    def start(self, add):
        self.add = add
        for runner in self.runners:
            add(runner)

    def build(self, job, alone):
        self.in_build(job)
        return job.device

    def environment(self):
        return {}


@contextlib.contextmanager
def scheduling(*runners, **options):
    with contextlib.closing(Scheduler(Executor(*runners, **options))) as scheduler:
        yield scheduler


def test_a_runner_judges_as_many_jobs_at_once_as_it_has_room_for_and_an_idle_one_comes_first():
    together, rows = threading.Barrier(4, timeout=30), Rows()
    runners = [DeviceRunner(name, lambda *_: together.wait(), capacity=3) for name in "ab"]
    with scheduling(*runners) as scheduler:
        scheduler.run([job(number) for number in range(4)], rows)
    assert sorted(row.device for row in rows) == ["a"] * 2 * len(CASES) + ["b"] * 2 * len(CASES)


def test_every_job_of_a_lost_runner_moves_to_another():
    together, rows = threading.Barrier(2, timeout=30), Rows()
    lost = DeviceRunner("lost", lambda *_: (together.wait(), dies()), capacity=2)
    with scheduling(lost) as scheduler:
        scheduler.executor.patience_s = 30
        ends = [scheduler.submit(job(number), rows) for number in range(3)]
        assert eventually(lambda: scheduler.retired)
        scheduler.executor.add(DeviceRunner("sound"))
        for end in ends:
            end.result(30)
    assert [row.device for row in rows] == ["sound"] * 3 * len(CASES)


def dies(*_):
    raise RunnerLost("it fell off the bus")


def assert_one_row_each(rows, jobs):
    assert Counter((row.solution, row.case) for row in rows) == {
        (str(number), case.name): 1 for number in range(jobs) for case in CASES
    }


def test_runners_judge_at_the_same_time():
    meeting, rows = threading.Barrier(3, timeout=PATIENCE_S), Rows()
    with scheduling(*(DeviceRunner(name, lambda *_: meeting.wait()) for name in "abc")) as scheduler:
        scheduler.run(map(job, range(3)), rows, ignore)
    assert Counter(row.device for row in rows) == dict.fromkeys("abc", 2)


@pytest.mark.parametrize("seed", range(20))
def test_runners_that_are_lost_half_way_neither_lose_nor_double_a_row(seed):
    dice, rows = random.Random(seed), Rows()

    def mortal(name):
        life = iter(range(dice.randint(0, 30)))
        return DeviceRunner(name, lambda *_: next(life, None) is not None or dies())

    with scheduling(
        mortal("a"), mortal("b"), DeviceRunner("c"), DeviceRunner("cpu", kind="cpu")
    ) as scheduler:
        jobs = (job(n, dice.choice("pqrstu"), dice.choice(["cuda", "cuda", "cpu"])) for n in range(300))
        scheduler.run(jobs, rows, ignore)
    assert_one_row_each(rows, 300)
    assert {row.status for row in rows} == {Status.PASS}


def test_a_retired_runner_is_named_and_its_finished_row_stands():
    rows = Rows()
    with scheduling(
        DeviceRunner("a", lambda _, case: case.name == "large" and dies()), DeviceRunner("b")
    ) as scheduler:
        scheduler.run([job(0)], rows, ignore)
        assert scheduler.environment()["notes"] == ["a was retired: it fell off the bus"]
        assert list(scheduler.runners()) == ["b"]
    assert [(row.case, row.device) for row in rows] == [("small", "a"), ("large", "b")]


def test_a_job_that_takes_three_runners_down_is_spared_the_fourth():
    rows = Rows()
    with scheduling(*(DeviceRunner(name, dies) for name in "abcd")) as scheduler:
        scheduler.run([job(0)], rows, ignore)
        assert len(scheduler.runners()) == 1
    assert [(row.status, row.reason) for row in rows] == [(Status.HARNESS_ERROR, "judge_lost")] * 2


def test_losing_the_last_runner_ends_the_run_and_blames_nobody():
    rows = Rows()
    with (
        scheduling(DeviceRunner("a", dies)) as scheduler,
        pytest.raises(MachineError, match="a: it fell off"),
    ):
        scheduler.run(map(job, range(5)), rows, ignore)
    assert rows == []


def test_jobs_wait_for_a_runner_that_comes_in_time():
    rows = Rows()
    with scheduling() as scheduler:
        scheduler.executor.patience_s, built = PATIENCE_S, threading.Event()
        done = scheduler.submit(
            job(0), rows, lambda event: vars(event).get("stage") == "waiting" and built.set()
        )
        built.wait(PATIENCE_S)
        scheduler.executor.add(DeviceRunner("late"))
        done.result(PATIENCE_S)
    assert_one_row_each(rows, 1)


def test_a_runner_stays_with_the_problems_that_it_knows(monkeypatch):
    waiting = queues.Waiting()
    for number, problem in enumerate("ppqrqpr"):
        waiting.add(queues.Submission(job(number, problem), Rows(), ignore))
    assert "".join(waiting.take(runner).problem for runner in "ababa") == "pqpqp"
    waiting.add(queues.Submission(job(7, "p"), Rows(), ignore))
    monkeypatch.setattr(queues, "LONGEST_WAIT_S", -1)
    assert waiting.take("a").problem == "r"


@pytest.mark.parametrize(
    ("as_batch", "order"), [(True, [0, 1, 5, 2, 3, 4, 6, 7]), (False, [0, 1, 2, 3, 4, 5, 6, 7])]
)
def test_a_batch_gives_half_its_builders_to_long_builds(as_batch, order):
    """Job 0 holds one builder until job 5 starts, and job 5 holds the other to the end."""
    batch, started, rows = [job(number) for number in range(8)], [], Rows()
    for each in batch[5:7]:
        each.source = "torch::nn::functional::pad(x, options)"
    submitted = threading.Event()
    has_started = [threading.Event() for _ in batch]

    def build(job):
        number = int(job.candidate.name)
        started.append(number)
        has_started[number].set()
        ends_after = {0: has_started[5], 1: submitted, 5: has_started[7]}
        assert number not in ends_after or ends_after[number].wait(PATIENCE_S)

    def jobs():
        yield batch[0]
        has_started[0].wait(PATIENCE_S)
        yield from batch[1:]
        submitted.set()

    with scheduling(DeviceRunner("a"), in_build=build) as scheduler:
        scheduler.executor.builders = 2
        if as_batch:
            scheduler.run(jobs(), rows)
        else:
            for future in [scheduler.submit(each, rows) for each in jobs()]:
                future.result(PATIENCE_S)
    assert started == order
    assert_one_row_each(rows, 8)


def test_a_long_build_that_is_withdrawn_never_starts():
    unbuilt = queues.Unbuilt()
    first, long = (queues.Submission(job(number), Rows(), ignore) for number in range(2))
    unbuilt.queue += first, long
    unbuilt.hurry(long)
    assert unbuilt.withdraw(long)
    assert unbuilt.start(builders=2) is first


def test_work_in_flight_is_bounded():
    rows, ahead = Rows(), []

    def jobs():
        for number in range(1000):
            ahead.append(number - len(rows) // 2)
            yield job(number)

    full = threading.Event()
    runner = DeviceRunner("a", lambda *_: full.wait(PATIENCE_S))
    with scheduling(runner, in_build=lambda _: len(ahead) >= 128 and full.set()) as scheduler:
        scheduler.run(jobs(), rows, ignore)
    assert max(ahead) == scheduler.window - 1
    assert_one_row_each(rows, 1000)


@pytest.mark.parametrize("longest_wait_s", [30, 0.002])
def test_the_cpu_is_timed_while_nothing_else_runs(monkeypatch, longest_wait_s):
    monkeypatch.setattr(queues, "LONGEST_WAIT_S", longest_wait_s)
    active, company, rows = [], set(), Rows()

    def work(kind):
        def run(*_):
            active.append(kind)
            threading.Event().wait(0.0005)
            if kind == "cpu":
                company.update(active)
            active.remove(kind)

        return run

    runners = DeviceRunner("gpu", work("gpu")), DeviceRunner("cpu", work("cpu"), "cpu")
    with scheduling(*runners, in_build=work("build")) as scheduler:
        scheduler.run((job(n, device=("cpu", "cuda")[n % 2]) for n in range(300)), rows, ignore)
    assert company == {"cpu"}
    assert_one_row_each(rows, 300)


def test_gpus_go_on_while_the_cpu_waits_for_a_long_build(monkeypatch):
    monkeypatch.setattr(queues, "LONGEST_WAIT_S", -1)
    rows, has_judged, building = Rows(), threading.Event(), threading.Barrier(3, timeout=PATIENCE_S)

    def build(job):
        building.wait()
        if job.candidate.name == "1":
            assert eventually(lambda: scheduler._pools["cpu"].waiting)
        elif job.candidate.name == "2":
            assert has_judged.wait(PATIENCE_S / 6)

    runners = DeviceRunner("gpu", lambda *_: has_judged.set()), DeviceRunner("cpu", kind="cpu")
    with scheduling(*runners, in_build=build) as scheduler:
        scheduler.run([job(0, device="cpu"), job(1), job(2)], rows)
    assert_one_row_each(rows, 3)


def test_a_cancelled_job_gives_no_more_rows_and_the_next_is_judged():
    entered, leave, rows = threading.Event(), threading.Event(), Rows()
    with scheduling(DeviceRunner("a", lambda *_: entered.set() or leave.wait(PATIENCE_S))) as scheduler:
        running, queued, wanted = job(1), job(2), job(0)
        futures = [scheduler.submit(running, rows, ignore)]
        entered.wait(PATIENCE_S)
        futures += [scheduler.submit(each, rows, ignore) for each in (queued, wanted)]
        scheduler.cancel(queued)
        futures[1].result(PATIENCE_S)  # it does not wait for the runner
        scheduler.cancel(running)
        leave.set()
        for future in futures:
            future.result(PATIENCE_S)
    assert_one_row_each(rows, 1)


def test_ctrl_c_ends_a_run_whichever_thread_receives_it():
    leave = threading.Event()

    def interrupt(*_):
        leave.wait(0.2)  # until the main thread waits
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        leave.wait(PATIENCE_S)

    rows, before = Rows(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with scheduling(DeviceRunner("a", interrupt)) as scheduler:
            with pytest.raises(KeyboardInterrupt):
                scheduler.run([job(0)], rows, ignore)
            assert rows == []
            scheduler.executor.runners[0].before_row = ignore
            leave.set()
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_store_that_fails_ends_the_run():
    class Full(Rows):
        def append(self, result):
            raise MachineError("No space left.", "")

    with scheduling(DeviceRunner("a")) as scheduler, pytest.raises(MachineError, match="No space"):
        scheduler.run(map(job, range(500)), Full(), ignore)


@pytest.mark.parametrize(
    ("device", "indices"), [("cuda", [0, 1, 2]), ("auto", [0]), ("cuda:2,0,2", [2, 0]), ("cpu", [])]
)
def test_the_device_setting_chooses_gpus(monkeypatch, device, indices):
    found = [gpus.Gpu(index, "H100", f"GPU-{index}", (9, 0), 1, "580") for index in range(3)]
    monkeypatch.setattr(gpus, "visible_gpus", lambda: found)
    assert [gpu.index for gpu in gpus.choose_gpus(device)] == indices
