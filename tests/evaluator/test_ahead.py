"""Processes that are started ahead of their turn each hold a CUDA context, so they must stay few."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from scenarios import torch_candidate, write_problem

from harness.core.settings import Settings
from harness.evaluator import local
from harness.evaluator.executor import RunnerLost
from harness.evaluator.job import read_job
from harness.evaluator.runner_pool import AHEAD
from harness.evaluator.session import Session
from harness.formats.workspace import Workspace
from harness.system.gpus import Gpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.version.cuda is None, reason="this torch is built without CUDA"),
]


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """Eight jobs of eight problems, whose builds end at once."""
    monkeypatch.setattr(local, "build", lambda job, session: "cuda")
    monkeypatch.setattr(local.Footprints, "part_for", lambda self, job: 0.1)
    for number in range(8):
        write_problem(tmp_path, {"right": torch_candidate("x + 1")}, name=f"p{number}")
    return [read_job(candidate) for candidate in Workspace(tmp_path, {}, {}).select([])]


@pytest.fixture
def start():
    """Gives an executor on so many dead GPUs, and its first runner."""
    with contextlib.ExitStack() as exits:

        def on(count):
            dead = [Gpu(index, "H100", f"GPU-{index:08}", (9, 0), 2**36, "580") for index in range(count)]
            executor = local.LocalExecutor(exits.enter_context(Session(Settings(), assigned=dead)))
            exits.callback(executor.close)
            runners = []
            executor.start(runners.append)
            return executor, runners[0]

        yield on


def test_builds_that_end_together_start_only_a_few_processes(start, jobs):
    executor, runner = start(1)
    with ThreadPoolExecutor(len(jobs)) as builders:
        list(builders.map(partial(executor.build, alone=False), jobs))
    assert len(runner._workers) == len(runner._judges.children()) == AHEAD


def test_a_gpu_collects_no_judges_for_jobs_that_another_takes(start, jobs):
    executor, runner = start(2)
    for job in jobs:
        executor.build(job, alone=False)
        executor.release(job)
    assert not runner._judges.children()


def test_nothing_is_started_on_a_retired_gpu(start, jobs):
    executor, runner = start(2)
    with pytest.raises(RunnerLost):
        list(runner.judge(jobs[1], []))
    executor.build(jobs[0], alone=True)
    assert not runner._workers and not runner._judges.children()


def test_a_job_is_weighed_once_for_all_gpus(start, jobs, monkeypatch):
    weighed = []
    monkeypatch.undo()
    monkeypatch.setattr(local.Footprints, "_weigh", lambda self, job: weighed.append(job) or 0.1)
    executor, _ = start(3)
    assert [runner.footprints.part_for(jobs[0]) for runner in executor._runners[:3]] == [0.1] * 3
    assert weighed == jobs[:1]


def test_the_next_jobs_are_started_though_later_ones_were_built_first(start, jobs):
    executor, runner = start(1)
    for job in jobs[-AHEAD:]:
        executor.build(job, alone=False)
    with runner._admitted(jobs[0], jobs[1:4]):
        started = [job for job, _ in runner._workers.values()]
    assert started == [*jobs[-AHEAD:], *jobs[: 1 + AHEAD]]


def test_a_job_that_is_built_late_takes_no_place_from_those_that_wait(start, jobs):
    executor, runner = start(1)
    runner._waiting[id(jobs[0])] = jobs[0]
    executor.build(jobs[1], alone=False)
    assert not runner._workers
