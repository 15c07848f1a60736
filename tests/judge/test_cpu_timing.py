"""On the CPU, neither side of a timing pays for new pages or for the other's threads."""

import hashlib
import json
import os
import subprocess
import sys
import threading

import pytest
from scenarios import PATIENCE_S, REFERENCE, eventually, run, torch_candidate, write_problem

from harness import Result
from harness.judge import contention

COUNTS_FAULTS = """
import resource, traceback

def faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(b"x") * 2**26
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

def checked(x):
    if any(frame.name == "_sample_cpu" for frame in traceback.extract_stack()):
        assert min(faults(), faults()) < 16, "a block that was just freed is made of new pages"
        print("counted")
    return x
"""


@pytest.mark.slow
def test_both_sides_keep_freed_memory_while_they_are_timed(tmp_path):
    reference = REFERENCE.replace("x + 1", "checked(x) + 1") + COUNTS_FAULTS
    write_problem(tmp_path, {"same": torch_candidate("checked(x) + 1") + COUNTS_FAULTS}, reference)
    (tmp_path / "few.yaml").write_text("{trials: 1, stress: false, min_rounds: 3, max_rounds: 3}")
    done = run(tmp_path, "--device", "cpu", "--config", "few.yaml")
    assert done.statuses == {"same": "torch_only"} and "counted" in done.log("same")


STALLS_ONCE = """
import gc, time

stalls = [0.5]

def stalled(x):
    if stalls and not gc.isenabled():  # as in timed calls
        time.sleep(stalls.pop())
    return x
"""


@pytest.mark.slow
def test_a_stall_earns_more_rounds_than_the_budget_and_still_counts(tmp_path):
    write_problem(tmp_path, {"stalls": torch_candidate("stalled(x) + 1") + STALLS_ONCE})
    settings = "{trials: 1, stress: false, timing_budget_s: 0, max_rounds: 4, allow_torch_only: true}"
    (tmp_path / "few.yaml").write_text(settings)
    done = run(tmp_path, "--device", "cpu", "--config", "few.yaml", OMP_NUM_THREADS="1")
    rounds = json.loads((done.folder / "samples.jsonl").read_text())["candidate_us"]
    assert len(rounds) == 4
    assert done.rows["stalls"]["time_us"] * sum(map(len, rounds)) > 500_000


@pytest.mark.slow
def test_a_time_is_ruled_out_if_the_references_threads_wait_for_a_core(tmp_path):
    busy = "x + 1 + 0 * torch.ones(2**21).cos().sum()"
    write_problem(tmp_path, {"same": torch_candidate("x + 1")}, REFERENCE.replace("x + 1", busy))
    settings = "{trials: 1, stress: false, min_rounds: 3, max_rounds: 3, allow_torch_only: true}"
    (tmp_path / "few.yaml").write_text(settings)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        threads = {"OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
        row = run(tmp_path, "--device", "cpu", "--config", "few.yaml", "--no-daemon", **threads).rows["same"]
    finally:
        os.sched_setaffinity(0, cores)
    assert row["speedup"] is None and "kept the cores busy" in row["warning"]
    assert (row["reason"], row["ruled_out"]) == ("allowed", "busy")
    assert Result.from_dict(row | {"warning": "in other words"}).was_disturbed


def test_a_thread_that_spins_is_seen_and_waited_for(monkeypatch):
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)  # which lets go of the interpreter's lock

    (thread := threading.Thread(target=spin)).start()
    try:
        assert eventually(contention._other_threads_run)
    finally:
        stop.set()
        thread.join()
    assert eventually(lambda: not contention._other_threads_run())

    answers = [True, True, False]
    monkeypatch.setattr(contention, "_other_threads_run", lambda: answers.pop(0))
    monkeypatch.setattr(contention, "_THREADS_PATIENCE_S", PATIENCE_S)
    contention.Contention().await_own_threads()
    assert not answers


def test_a_call_finds_its_pages_though_other_tensors_took_what_it_freed():
    script = """
import resource
from harness.runtime import heap
from harness.runtime.timer import Timer

def faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(b"x") * 2**27
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

heap.keep_freed_memory()
timer = Timer(faults, [], "cpu", warm_l2=True)
timer.warm_up(False, 2)
inputs = bytearray(b"x") * 2**26
timer.take_memory_back(reused=True)
print(faults())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE_S)
    assert int(done.stdout) < 1000, done.stderr  # 16,384 without


def test_neither_gaps_in_the_heap_nor_its_creeping_cost_new_pages():
    script = """
import os, resource
import numpy as np
from harness.runtime import heap

def faults(count):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    blocks = [np.ones(2**16, np.uint8) for _ in range(count)]
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

kept = [np.ones(2**16, np.uint8) for _ in range(200)][::2]
if not os.fork():
    heap.keep_freed_memory()
    heap.have_pages_ready(0)
    print(faults(300))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE_S)
    assert int(done.stdout) < 400, done.stderr  # 4,800 without
