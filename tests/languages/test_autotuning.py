"""In a worker, Triton's autotuner makes few calls, and still finds the faster configuration."""

import pytest
from scenarios import run, triton_candidate, write_problem

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TUNED = """
calls = []
configs = [triton.Config({{"WASTE": each}}, pre_hook=calls.append) for each in (300, 0, 200)]
@triton.autotune(configs, key=[], {options})
@triton.jit
def add_one(x, y, width, WASTE: tl.constexpr,"""
WASTE = "for _ in range(WASTE):\n    at += tl.atomic_add(y, 0.0).to(tl.int32) // 1000000"
TELLS = """
if not x.is_meta and calls:
    print("chose", add_one.best_config.kwargs["WASTE"], "in", len(calls), "calls")
"""


def first_choice(log):
    words = next(line for line in log.splitlines() if line.startswith("chose")).split()
    return int(words[1]), int(words[3])


def test_only_the_default_benchmark_is_shortened(tmp_path):
    plain, old = triton_candidate(WASTE, TELLS), "@triton.jit\ndef add_one(x, y, width,"
    options = {"default": "", "own": "do_bench=triton.testing.do_bench"}
    sources = {name: plain.replace(old, TUNED.format(options=each)) for name, each in options.items()}
    write_problem(tmp_path, sources)
    done = run(tmp_path, "--device", "cuda")
    assert done.statuses == {"default": "pass", "own": "pass"}
    (chosen, calls), (chosen_by_own, own_calls) = (first_choice(done.log(name)) for name in options)
    assert chosen == chosen_by_own == 0
    assert calls < own_calls / 2
