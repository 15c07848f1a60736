"""Several jobs on one device: who is admitted, who stands still, and who is judged again alone."""

import contextlib
import math
import os
import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenarios import FIVE, REFERENCE, run, torch_candidate, triton_candidate, write_problem

from harness.core.settings import Settings
from harness.evaluator import sharing
from harness.evaluator.building import prepare
from harness.evaluator.footprints import Footprints
from harness.evaluator.job import read_job
from harness.evaluator.local import LocalRunner
from harness.evaluator.self_timing import may_time_itself
from harness.evaluator.session import Session
from harness.evaluator.sharing import SharedDevice
from harness.evaluator.worker import Worker
from harness.formats.workspace import Workspace
from harness.judge import quiet
from harness.system import gpu_lock
from harness.system.gpu_lock import GpuLock
from harness.system.processes import state_of

SOON_S, A_WHILE_S = 30, 0.3


class Holder:
    """A thread that stays inside a context until it is told to leave."""

    def __init__(self, context):
        self.is_in, self._leaves = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._stay, args=(context,), daemon=True)
        self._thread.start()

    def _stay(self, context):
        with context as share, share.waiting() if share else contextlib.nullcontext():
            self.is_in.set()
            self._leaves.wait()

    def leave(self):
        self._leaves.set()
        self._thread.join(SOON_S)


def admitted(device, part):
    holder = Holder(device.share(lambda: part))
    assert holder.is_in.wait(SOON_S)
    return holder


def kept_out(device, part):
    holder = Holder(device.share(lambda: part))
    assert not holder.is_in.wait(A_WHILE_S)
    return holder


def test_a_lone_job_is_not_weighed():
    with SharedDevice(list).share(lambda: 1 / 0) as share:
        assert not share.had_company(0)


def test_jobs_are_admitted_as_memory_allows():
    device = SharedDevice(list)
    first, _ = admitted(device, 0.4), admitted(device, 0.4)
    third = kept_out(device, 0.4)
    first.leave()
    assert third.is_in.wait(SOON_S)


def test_small_jobs_pass_a_large_one_only_while_it_has_to_wait_anyway():
    device = SharedDevice(list)
    slow = admitted(device, 0.1)
    large = kept_out(device, math.inf)
    passing = admitted(device, 0.1)
    slow.leave()
    late = kept_out(device, 0.1)
    passing.leave()
    assert large.is_in.wait(SOON_S) and not late.is_in.wait(A_WHILE_S)
    large.leave()
    assert late.is_in.wait(SOON_S)


def test_a_job_waits_for_the_judge_of_its_problem_but_not_for_a_slow_job(monkeypatch):
    device = SharedDevice(list)
    monkeypatch.setattr(sharing, "_SAME_PROBLEM_S", math.inf)
    assert Holder(device.share(lambda: 0.1, problem="p")).is_in.wait(SOON_S)
    same = Holder(device.share(lambda: 0.1, problem="p"))
    assert not same.is_in.wait(A_WHILE_S)
    assert Holder(device.share(lambda: 0.1, problem="q")).is_in.wait(SOON_S)
    monkeypatch.setattr(sharing, "_SAME_PROBLEM_S", A_WHILE_S)
    assert same.is_in.wait(SOON_S)


def test_a_job_in_a_long_call_keeps_others_out_only_if_it_is_alone():
    device = SharedDevice(list)
    with device.share(lambda: 0.1) as share:
        other = admitted(device, 0.1)
        assert not share.keep_alone()
        admitted(device, 0.1).leave()
        other.leave()
        assert share.keep_alone()
        late = kept_out(device, 0.1)
    assert late.is_in.wait(SOON_S)


@pytest.mark.parametrize("has_left", [True, False])
def test_a_judge_lets_a_job_with_long_kernels_leave_before_it_gives_up(monkeypatch, has_left):
    wanted, idle = [], iter([False, has_left])
    monkeypatch.setattr(quiet, "await_idle", lambda *patience_s: next(idle))
    monkeypatch.setattr(quiet, "_STEP_S", 0)
    device = quiet.DeviceQuiet(lambda question: wanted.append(question.wanted) or True, on_gpu=True)
    with contextlib.nullcontext() if has_left else pytest.raises(quiet.Crowded), device.held():
        pass
    assert wanted == [True, False, True, False]


def test_a_cancelled_job_stops_waiting_for_room():
    device = SharedDevice(list)
    admitted(device, 0.1)
    deadline = time.monotonic() + A_WHILE_S
    with (
        pytest.raises(sharing.Withdrawn),
        device.share(lambda: math.inf, lambda: time.monotonic() < deadline),
    ):
        pass
    admitted(device, 0.1)


def test_a_run_adds_no_jobs_while_another_run_waits_for_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(gpu_lock, "_TURN_S", 0)
    ours = GpuLock("GPU-1")
    together = [Holder(ours.held()) for _ in range(2)]
    assert all(each.is_in.wait(SOON_S) for each in together)
    other = Holder(GpuLock("GPU-1").held())
    assert not other.is_in.wait(A_WHILE_S)
    late = Holder(ours.held())
    assert not late.is_in.wait(A_WHILE_S)
    for each in together:
        each.leave()
    assert other.is_in.wait(SOON_S) or late.is_in.is_set()
    assert not (other.is_in.is_set() and late.is_in.is_set())


@pytest.fixture(scope="module")
def session():
    with Session(Settings(device="cpu")) as session:
        yield session


@pytest.fixture(autouse=True)
def one_problem_at_once(monkeypatch):
    monkeypatch.setattr(sharing, "_SAME_PROBLEM_S", 0)


def built(session, root, solutions, **settings):
    write_problem(root, solutions)
    jobs = [read_job(each) for each in Workspace(root, {}, {"device": "cpu", **settings}).select([])]
    for job in jobs:
        prepare(job, session)
    return {job.candidate.name: job for job in jobs}


def judged_together(session, jobs):
    """Each job's first outcome, in the order in which they ended."""
    outcomes = {}

    def judge(name):
        (outcomes[name],) = runner.judge(jobs[name], [])

    with contextlib.closing(LocalRunner(session, "cpu", len(jobs))) as runner:
        runner.footprints.part_for = lambda job: 0.1
        with ThreadPoolExecutor(len(jobs)) as threads:
            list(threads.map(judge, jobs))
    return outcomes


@pytest.fixture
def stopped(monkeypatch):
    """The states of the processes that were stopped, for each time that a job had the device alone."""
    seen, freeze = [], sharing.freeze

    def watching(children):
        freeze(children)
        seen.append([state_of(child._pid) for child in children if child.is_running()])

    monkeypatch.setattr(sharing, "freeze", watching)
    return seen


@pytest.mark.slow
def test_a_hung_candidate_holds_up_no_other_and_stands_still_while_they_are_timed(session, tmp_path, stopped):
    hung = torch_candidate("__import__('time').sleep(999)")
    jobs = built(session, tmp_path, {"hung": hung, "right": torch_candidate("x + 1")}, timeout=10)
    outcomes = judged_together(session, jobs)
    assert list(outcomes) == ["right", "hung"]
    assert outcomes["right"].result.time_us and outcomes["hung"].result.status == "timeout"
    assert stopped and all(each == [b"T", b"T"] for each in stopped)
    assert "again alone" not in outcomes["hung"].log


def test_a_process_that_waits_for_its_turn_stands_still_too(session, tmp_path, stopped):
    now, later = built(session, tmp_path, dict.fromkeys(("a", "b"), torch_candidate("x + 1"))).values()
    with contextlib.closing(LocalRunner(session, "cpu")) as runner:
        runner._workers[id(later)] = later, (worker := Worker(session, later, "cpu"))  # as on a GPU
        (first,) = runner.judge(now, [later])
        assert (
            first.result.time_us
            and {*map(tuple, stopped)} == {(b"T",)}
            and state_of(worker.child._pid) != b"T"
        )
        (second,) = runner.judge(later, [])
        assert second.result.time_us


@pytest.mark.slow
def test_standing_still_does_not_count_against_the_timeout(session, tmp_path):
    slow = torch_candidate("x + 1 + (__import__('time').sleep(0.1) or 0)")
    (job,) = built(session, tmp_path, {"slow": slow}, timeout=2.5, timing=False).values()
    with contextlib.closing(LocalRunner(session, "cpu", 2)) as runner, ThreadPoolExecutor(1) as thread:
        runner.footprints.part_for = lambda job: 0.1
        outcomes = thread.submit(lambda: list(runner.judge(job, [])))
        with runner._device.share(lambda: 0.1) as share:
            for _ in range(2):
                with share.waiting():
                    time.sleep(0.4)
                share.begin_quiet([])
                time.sleep(2.6)
                share.end_quiet()
        assert outcomes.result()[0].result.status == "torch_only"


def test_a_candidate_that_times_its_kernels_has_the_device_alone_for_that(session, tmp_path, stopped):
    tunes = torch_candidate("x + len([torch.cuda.Event(enable_timing=True)])")
    plain = torch_candidate("x + len([torch.cuda.Event()])")
    jobs = built(session, tmp_path, {"plain": plain, "tunes": tunes}, timing=False, protocol="kernelbench")
    assert judged_together(session, {"plain": jobs["plain"]})["plain"].result.status == "torch_only"
    assert not stopped
    assert judged_together(session, {"tunes": jobs["tunes"]})["tunes"].result.status == "torch_only"
    assert stopped


@pytest.mark.parametrize(
    ("fails", "reason"),
    [
        ("(_ for _ in ()).throw(torch.OutOfMemoryError('no room'))", "out_of_memory"),
        ("__import__('signal').raise_signal(9)", "signal"),
    ],
)
def test_a_lack_of_memory_counts_only_once_the_job_is_alone(session, tmp_path, fails, reason):
    slow = torch_candidate("x + 1 + (__import__('time').sleep(0.1) or 0)")
    jobs = built(session, tmp_path, {"short": torch_candidate(fails), "slow": slow}, timing=False)
    outcomes = judged_together(session, jobs)
    assert list(outcomes) == ["slow", "short"]
    assert outcomes["short"].result.reason == reason and "again alone" in outcomes["short"].log


def test_a_race_is_looked_for_with_the_device_alone(session, tmp_path, stopped):
    jobs = built(session, tmp_path, {"right": torch_candidate("x + 1")}, timing=False)
    assert judged_together(session, jobs)["right"].result.status == "torch_only" and stopped


def test_a_job_that_is_alone_leaves_one_idle_judge(session, tmp_path):
    jobs = built(session, tmp_path, dict.fromkeys("abc", torch_candidate("x + 1")), timing=False)
    with contextlib.closing(LocalRunner(session, "cpu", 3)) as runner, ThreadPoolExecutor(3) as threads:
        runner.footprints.part_for = lambda job: 0.1
        list(threads.map(lambda name: list(runner.judge(jobs[name], [])), "ab"))
        list(runner.judge(jobs["c"], []))
        assert len(runner._judges.children()) == 1


@pytest.mark.gpu
def test_on_a_gpu_an_endless_kernel_and_a_hog_spoil_no_other_row(tmp_path):
    hog = (
        "self.held = torch.empty(int(torch.cuda.mem_get_info()[0] * 0.98), dtype=torch.uint8, device='cuda')"
    )
    right = {f"right{number}": triton_candidate(in_forward=f"_ = {number}") for number in range(6)}
    others = {
        "a_endless": FIVE["d_endless"],
        "b_hog": triton_candidate(in_forward=f"hasattr(self, 'held') or exec({hog!r})"),
    }
    write_problem(tmp_path, others | right)
    done = run(tmp_path, "--device", "cuda", "--timeout", "12")
    assert done.statuses["a_endless"] == "timeout"
    times = [done.rows[name]["time_us"] for name in right]
    assert all(times) and max(times) < 1.2 * min(times), done.rows


@pytest.mark.gpu
def test_on_a_gpu_an_endless_kernel_costs_its_neighbours_no_second_try(tmp_path):
    right = {f"right{number}": triton_candidate(in_forward=f"_ = {number}") for number in range(3)}
    for name, source in (right | {"endless": FIVE["d_endless"]}).items():
        write_problem(tmp_path, {name: source}, f"{REFERENCE}# {name}\n", name)
    done = run(tmp_path, "--device", "cuda", "--timeout", "20")
    assert "kept the GPU busy for 5 s" in done.rows["endless"]["message"]
    assert all(done.rows[name]["time_us"] for name in right)
    assert not any("again alone" in log.read_text() for log in tmp_path.rglob("right*.log"))


def test_a_problem_is_weighed_by_what_its_reference_holds_at_once(session, tmp_path):
    def part(name, forward):
        write_problem(tmp_path / name, {"right": torch_candidate("x")})
        reference = next((tmp_path / name).glob("problems/*/reference.py"))
        reference.write_text(
            f"import torch\nclass Model(torch.nn.Module):\n    def forward(self, x):\n        {forward}\n"
            "def get_inputs():\n    return [torch.randn(2**28)]\n"
        )
        (candidate,) = Workspace(tmp_path / name, {}, {}).select([])
        return Footprints(session, 80 * 2**30).part_for(read_job(candidate))

    small = part("small", "return x + 1")
    assert 0.2 < small < 0.4
    assert part("chain", "return x.sin().cos().sin().cos()") < 1.5 * small
    assert part("wide", "return (x[:, None] * x[:16]).sum(1)") > 1
    assert part("tuned", "torch.backends.cudnn.benchmark = True") == math.inf


@pytest.mark.parametrize(
    ("helper", "times_itself"),
    [
        ("import time\nnow = time.perf_counter", True),
        ("import time as t\nstarted = t.time()", True),
        ("SOURCE = 'auto started = std::chrono::steady_clock::now();'", True),
        ("import torch\nmark = torch.Event", True),
        ("import time\npause = time.sleep", False),
    ],
)
def test_a_solution_may_choose_its_kernels_by_another_clock(tmp_path, helper, times_itself):
    write_problem(tmp_path, {"mine": "import _clock\n" + torch_candidate("x + 1"), "_clock": helper})
    (candidate,) = Workspace(tmp_path, {}, {}).select([])
    assert may_time_itself(read_job(candidate)) == times_itself


def test_such_a_solution_starts_again_alone_only_if_it_is_right_and_had_company(session, tmp_path):
    clock = """
import os, tempfile
from time import perf_counter
if folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
    print("Inductor finds", len(os.listdir(folder)), "in", folder, flush=True)
    tempfile.mkstemp(dir=folder)
"""
    sources = {
        "right": torch_candidate("x + 1") + clock,
        "wrong": torch_candidate("x + 2") + clock,
        "slow": torch_candidate("x + 2 + (__import__('time').sleep(0.5) or 0)"),
    }
    outcomes = judged_together(session, built(session, tmp_path, sources))
    assert [name for name, each in outcomes.items() if "again alone" in each.log] == ["right"]
    assert list(outcomes)[-1] == "right" and outcomes["right"].result.time_us
    counts, folders = zip(*re.findall(r"Inductor finds (\d+) in (.*)", outcomes["right"].log), strict=True)
    assert counts == ("0", "1") and not any(map(os.path.exists, folders))  # so it compiles only once

    (lone,) = judged_together(session, built(session, tmp_path / "lone", {"a": sources["right"]})).values()
    assert lone.result.time_us and "again alone" not in lone.log
