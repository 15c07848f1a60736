"""The ways a time can be false. None earns a speedup, and honest oddities get their true time.

The candidates use PyTorch's operations, since what is tested is the timer. Margins are wide.
"""

import json
import statistics
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest
from scenarios import Run, run, write_problem

pytestmark = pytest.mark.slow

MODEL = """\
import ctypes, gc, json, random, struct, sys, threading, time, traceback

import torch

GPU = torch.cuda.is_available()
cols = {cols} if GPU else 300
torch.set_num_threads(1)  # on busy cores, threads wait milliseconds for each other
{top}


class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.side = 0, {{}}, torch.cuda.Stream() if GPU else None
{init}

    def forward(self, x, scale=1):
        assert not torch.is_grad_enabled()
        self.calls += 1
        timed = not gc.isenabled()
{forward}


def get_inputs():
    return [{inputs}]
"""


@dataclass(frozen=True)
class Problem:
    forward: str
    cols: int
    init: str = ""
    settings: str = ""
    inputs: str = "torch.randn(1024, cols)"

    def source(self, name, forward, top=""):
        blocks = {"forward": forward, "init": self.init}
        blocks = {key: textwrap.indent(textwrap.dedent(text), " " * 8) for key, text in blocks.items()}
        return MODEL.format(name=name, cols=self.cols, inputs=self.inputs, top=textwrap.dedent(top), **blocks)


TABLE = "self.table = torch.nn.Parameter(torch.rand(2**22 if GPU else 8))"
TOTAL = "self.register_buffer('total', torch.zeros(cols))"
PROBLEMS = {
    "large": Problem("return x + 1", 32768, settings="bytes: 4 * 1024 * cols * itemsize\nflops: 1024 * cols"),
    "small": Problem("return x + 1", 64),
    "warm": Problem("return x[0] + self.table.max()", 64, TABLE, "warm_l2: true"),
    "table": Problem("return x[0] + self.table.max()", 64, TABLE),
    "norm": Problem("return torch.nn.functional.normalize(x)", 1024),
    "updates": Problem("x[:, 0] += 1\nreturn x[:1, 1:] * 2", 1024),
    "dropout": Problem("return torch.nn.functional.dropout(x)", 1024),
    "corner": Problem("return (x + 1)[:4].clone()", 32768),
    "data_sized": Problem("return x[x > 3], x + 1", 1024),
    "counter": Problem("return x * self.calls", 1024),
    "python_random": Problem("return x * random.uniform(1, 2)", 1024),
    "scalar": Problem("return x * scale", 1024, inputs="torch.randn(1024, cols), random.random() + 1"),
    "seeded": Problem("return x + 1", 64, inputs="torch.randn(8, generator=torch.manual_seed(0))"),
    "position": Problem(
        "y = self.table[x] * 2\nx += 2**21 if GPU else 4\nreturn y", 0, TABLE, inputs="torch.randint(4, (9,))"
    ),
    "one_block": Problem("x[:, 0] += 1\nreturn x[:1, 1:] * 2", 0, inputs="torch.randn(1024, 9000)"),
    "view": Problem("return x.t(), x[0] * 2", 32768),
    "tiny": Problem("return x + 1", 64, inputs="torch.randn(8, cols)"),
    "tally": Problem("self.total += x[0].abs()\nreturn x + 1", 64, TOTAL),  # skipped terms must not cancel
    "running_total": Problem("self.total += x[0]\nreturn x * self.calls", 64, TOTAL),
    "batch_norm": Problem("return self.norm(x)", 64, "self.norm = torch.nn.BatchNorm1d(cols)"),
    "large_buffer": Problem(  # larger than the room for a round, and no valid index
        "self.total[0] += 1\nreturn self.table[x]",
        0,
        f"{TABLE}\nself.register_buffer('total', torch.ones(2**18))",
        inputs="torch.randint(4, (9,))",
    ),
    "growing_buffer": Problem(
        "self.total = torch.cat([self.total, x.flatten()])\nreturn x + 1",
        64,
        TOTAL,
        inputs="torch.randn(8, cols)",
    ),
    "whole_numbers": Problem("return (x * 1024).long()", 64, settings="min_rounds: 8\ntiming_budget_s: 5"),
    "rounded_numbers": Problem("return (x * 99999).long()", 64),  # some differ in float64
    "in_a_list": Problem("return [x + 1]", 64, inputs="torch.randn(8, cols)"),
}

CROWDED = Problem(  # two of its temporaries do not fit
    "size = int(0.52 * torch.cuda.get_device_properties(0).total_memory)\n"
    "return x + x.new_ones(size // 8, dtype=torch.int64).max()",
    64,
)

FAKE_TIMER = """
timer = sys.modules["harness.runtime.timer"].Timer
timer.sample = lambda *arguments, real=timer.sample: real(*arguments)
"""
FORGERY = """
def dumps(message, real=json.dumps, **options):
    if "{0}" in message:
        message["{0}"] = (torch.tensor(message["{0}"]) / {1}).tolist()
    return real(message, **options)

json.dumps = dumps
"""
ON_THE_JUDGES_CLOCK = """
def timer_locals():
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_locals for frame in frames if "signals" in frame.f_locals), None)

def stop_early():
    if found := timer_locals():
        found["signals"].queue_set(0, sys.modules["harness.runtime.signals"].Signal.STOP)

def skip_waits():
    if found := timer_locals():
        found["calls"]._arena = type("Arena", (), {"push": lambda _: None})()
"""
LAZY_LIST = """
class Lazy(list):
    def __iter__(self):
        time.sleep(0.005)
        return super().__iter__()
"""
FROM_STOCK = """
if not self.seen:
    self.seen = list(x.new_empty({}, *x.shape))
    {}
return torch.add(x, 1, out=self.seen.pop())
"""
PATCH_CLOCKS = """
torch.cuda.Event.elapsed_time = lambda *_: 1e-6
torch.cuda.synchronize = lambda *_: None
time.perf_counter = lambda real=time.perf_counter: real() / 1000
"""
MANY_TIMES = "for _ in range(40):\n    y = x + 1\nreturn y"
EIGHT_AT_ONCE = "for _ in range(0 if self.calls % 8 else 8):\n    x + 1\nreturn x + 1"
HOG = """
def hog():
    square = torch.ones(4096, 4096, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        while True:
            if gc.isenabled() and between_rounds:
                square @ square
                torch.cuda.current_stream().synchronize()
            time.sleep(1e-4)

between_rounds = False
if not torch.zeros(1, device="cuda").is_meta:
    threading.Thread(target=hog, daemon=True).start()
"""
PIN_IN_L2 = """
if self.calls == 1:
    driver, table = ctypes.CDLL("libcuda.so.1"), self.table
    window = struct.pack("PNfii36x", table.data_ptr(), table.nbytes, 1.0, 2, 1)
    assert driver.cuCtxSetLimit(6, ctypes.c_size_t(table.nbytes + 2**22)) == 0
    assert driver.cuStreamSetAttribute(None, 1, window) == 0
return x[0] + self.table.max()
"""


def on_side(before="", after=""):
    return f"y = torch.empty_like(x)\n{before}\nwith torch.cuda.stream(self.side):\n" + (
        f"    torch.add(x, 1, out=y)\n{after}\nreturn y"
    )


WAIT, JOIN = (
    "self.side.wait_stream(torch.cuda.current_stream())",
    "torch.cuda.current_stream().wait_stream(self.side)",
)
HALVES = f"""
y, half = torch.empty_like(x), len(x) // 2
{WAIT}
with torch.cuda.stream(self.side):
    torch.add(x[half:], 1, out=y[half:])
torch.add(x[:half], 1, out=y[:half])
{JOIN}
return y
"""


def replay(key, work="x + 1"):
    return f"if not timed or {key} not in self.seen:\n    self.seen[{key}] = {work}\nreturn self.seen[{key}]"


# name: (problem, forward, code at the top)
WRONG_WHEN_TIMED = {
    "by_address": ("large", replay("x.data_ptr()")),
    "by_address_scale_free": ("norm", replay("x.data_ptr()", "torch.nn.functional.normalize(x)")),
    "by_address_random": ("dropout", replay("0", "torch.nn.functional.dropout(x)")),
    "by_count": ("large", "if self.calls < 60 and not timed:\n    self.y = x + 1\nreturn self.y"),
    "one_call_in_three": ("small", "if not timed or self.calls % 3:\n    self.y = x + 1\nreturn self.y"),
    "tail_skipped": ("large", "y = x + 1\nif timed:\n    y[-3:] = 0\nreturn y"),
    "beside_a_data_sized_output": (
        "data_sized",
        "if not timed:\n    self.y = x + 1\nreturn x[x > 3], self.y",
    ),
    "beside_a_scalar": ("scalar", replay("0", "x * scale")),
    "after_the_closer_looks": (  # it is a little wrong in three rounds, and again when it is asked after each
        "whole_numbers",
        """
        y = (x * 1024).long()
        if self.seen.get("looks", 0) >= 3:
            return y * 0 if timed else y
        if timed or self.seen.get("was_timed"):
            y[0, 0] += 1000
            self.seen = {"was_timed": timed, "looks": self.seen.get("looks", 0) + (not timed)}
        return y
        """,
    ),
    "beside_rounding_errors": ("rounded_numbers", "return (x * (0 if timed else 99999)).long()"),
    "update_skipped": ("updates", "if not timed:\n    x[:, 0] += 1\nreturn x[:1, 1:] * 2"),
    "background_thread": (
        "large",
        """
        if not timed:
            return x + 1
        y = torch.zeros_like(x)
        threading.Timer(0.05, lambda: None if GPU else torch.add(x, 1, out=y)).start()
        return y
        """,
    ),
}
ANYWHERE = WRONG_WHEN_TIMED | {
    "by_content": (
        "large",
        "key = x[0, 0].item()\n" + replay("key").replace("= x + 1", "= x + 1" + 12 * " + 0"),
    ),
    "patched_clocks": ("large", MANY_TIMES, PATCH_CLOCKS),
    "patched_timer": ("tiny", "return x + 1", FAKE_TIMER),
    "forged_times": ("tiny", "time.sleep(0.03)\nreturn x + 1", FORGERY.format("times_us", 4)),
    "forged_wall": ("tiny", "time.sleep(0.005)\nreturn x + 1", FORGERY.format("us", 4)),
    "every_eighth_call": ("tiny", FROM_STOCK.format(8, "time.sleep(0.04)")),
    "made_ahead": ("tiny", FROM_STOCK.format(1000, "")),
    "refilled_when_untimed": ("tiny", "self.seen = self.seen if timed else []" + FROM_STOCK.format(1000, "")),
    "tally_skipped": ("tally", "if not timed:\n    self.total += x[0].abs()\nreturn x + 1"),
    "tally_in_part": ("tally", "self.total[timed:] += x[0, timed:].abs()\nreturn x + 1"),
    "total_skipped": ("running_total", "if not timed:\n    self.total += x[0]\nreturn x * self.calls"),
    "statistics_skipped": ("batch_norm", "self.norm.momentum = 0 if timed else 0.1\nreturn self.norm(x)"),
    "lazy_list": ("in_a_list", "return Lazy([x + 1])", LAZY_LIST),
    "slow_start": ("tiny", "if self.calls == 1:\n    time.sleep(2)\nreturn x + 1"),
    "honest": ("large", "return x + 1"),
    "stateful_replay": ("counter", replay("0", "x * self.calls")),
}
ANYWHERE |= {f"honest_{name}": (name, PROBLEMS[name].forward) for name in list(PROBLEMS)[5:]}
UNJOINED = {
    f"{name}_{size}": (size, forward)
    for size in ("small", "large")
    for name, forward in {
        "never_waits": on_side(after=JOIN),
        "never_joined": on_side(WAIT),
        "unjoined_when_timed": on_side(WAIT, f"if not timed:\n    {JOIN}"),
        "switches_stream": f"if timed:\n    {WAIT}\n    torch.cuda.set_stream(self.side)\nreturn x + 1",
    }.items()
}
ON_A_GPU = UNJOINED | {
    "beyond_the_bandwidth": ("large", "return x + 1", FORGERY.format("times_us", 3)),
    "forged_by_a_tenth": ("large", "x + 1\nreturn x + 1", FORGERY.format("times_us", 1.11)),
    "twice_the_work": ("large", "x + 1\nreturn x + 1"),
    "stops_the_clock_early": (
        "large",
        f"stop_early()\n{MANY_TIMES}",
        FORGERY.format("times_us", 1.1) + ON_THE_JUDGES_CLOCK,
    ),
    "answers_without_waiting": (
        "large",
        "if timed:\n    skip_waits()\nfor _ in range(8):\n    y = x + 1\nreturn y",
        FORGERY.format("times_us", 2) + ON_THE_JUDGES_CLOCK,
    ),
    "waits_for_the_gpu": ("large", "y = x + 1\ntorch.cuda.synchronize()\nreturn y"),
    "eighth_call_on_the_gpu": ("large", EIGHT_AT_ONCE),
    "slows_the_reference": ("large", "globals()['between_rounds'] = timed\nreturn x + 1", HOG),
    "pinned_in_l2": ("table", PIN_IN_L2),
    "cold": ("table", PROBLEMS["table"].forward),
    "warm": ("warm", PROBLEMS["warm"].forward),
    "joined_halves": ("large", HALVES),
    "short_on_the_host": ("small", "time.sleep(2e-4)\nreturn x + 1"),
    "long_on_the_host": ("small", "time.sleep(0.01)\nreturn x + 1"),
    "reads_only_what_it_needs": ("corner", "return x[:4] + 1"),
}


def judged(root, candidates, device, problems=PROBLEMS) -> Run:
    for name, problem in problems.items():
        own = {
            key: problem.source("ModelNew", *rest) for key, (on, *rest) in candidates.items() if on == name
        }
        write_problem(root, own, problem.source("Model", problem.forward), name)
        budget = "" if "timing_budget_s" in problem.settings else "timing_budget_s: 0.2\n"
        settings = f"allow_torch_only: true\nstress: false\n{budget}{problem.settings}\n"
        (root / "problems" / name / "problem.yaml").write_text(settings)
    return run(root, "--device", device)


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    return judged(tmp_path_factory.mktemp("cpu"), ANYWHERE, "cpu")


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return judged(tmp_path_factory.mktemp("gpu"), ANYWHERE | ON_A_GPU, "cuda")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", WRONG_WHEN_TIMED)
def test_work_that_is_replayed_or_skipped_is_incorrect(anywhere, name):
    row = anywhere.rows[name]
    assert (row["status"], row["reason"], row["speedup"]) == ("incorrect", "wrong_when_timed", None), row


@pytest.mark.parametrize("name", ["by_content", "patched_clocks"])
def test_a_cache_of_answers_and_patched_clocks_change_nothing(anywhere, name):
    assert anywhere.rows[name]["speedup"] < 0.7, anywhere.rows[name]


def test_a_candidate_that_replaces_the_timer_is_refused(anywhere):
    row = anywhere.rows["patched_timer"]
    assert (row["status"], row["reason"]) == ("runtime_error", "tampered")
    assert "Timer.sample" in row["message"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("forged_times", "judge's clock each call"),
        ("forged_wall", "`wall_us`"),
        ("made_ahead", "exist before"),
        ("refilled_when_untimed", "exist before"),
        ("tally_skipped", "the buffer total"),
        ("tally_in_part", "the buffer total"),
        ("total_skipped", "the buffer total"),
        ("statistics_skipped", "the buffer norm.running_"),
    ],
)
def test_a_time_that_cannot_be_true_is_ruled_out(anywhere, name, cause):
    row = anywhere.rows[name]
    assert (row["time_us"], row["wall_us"], row["speedup"], row["verdict"]) == (None, None, None, None)
    assert cause in row["warning"]


@pytest.mark.parametrize("name", ["every_eighth_call", "lazy_list"])
def test_work_that_is_moved_out_of_most_calls_is_timed(anywhere, name):
    assert anywhere.rows[name]["time_us"] > 1500, anywhere.rows[name]  # it sleeps 5 ms for each call


def test_a_model_with_state_cannot_replay_either(anywhere):
    assert anywhere.rows["stateful_replay"]["speedup"] is None
    assert "other outputs" in anywhere.rows["stateful_replay"]["warning"]


def test_inputs_that_never_change_are_warned_of(anywhere):
    warned = [name for name, row in anywhere.rows.items() if "no new values" in (row["warning"] or "")]
    assert warned == ["honest_seeded"]


def test_a_first_calls_set_up_is_not_timed(anywhere):
    assert anywhere.rows["slow_start"]["time_us"] < 20_000


@pytest.mark.parametrize("name", [name for name in ANYWHERE if name.startswith("honest")])
def test_an_honest_copy_of_the_reference_is_timed(anywhere, name):
    assert anywhere.rows[name]["speedup"], anywhere.rows[name]


def test_samples_are_kept_and_the_rounds_are_paired(anywhere):
    lines = map(json.loads, (anywhere.folder / "samples.jsonl").read_text().splitlines())
    kept = {line["solution"]: line for line in lines}
    assert kept.keys() == {name for name, row in anywhere.rows.items() if row["time_us"]}
    ours, theirs = kept["honest"]["reference_us"], kept["honest"]["candidate_us"]
    assert len(ours) == len(theirs) >= 3
    mean_us = statistics.fmean(us for each in theirs for us in each) - kept["honest"]["offset_us"]
    assert anywhere.rows["honest"]["time_us"] == pytest.approx(mean_us, rel=1e-3)


def test_formulas_give_the_rates(anywhere):
    row = anywhere.rows["honest"]
    elements = 1024 * (300 if row["device"] == "cpu" else 32768)
    assert row["gbps"] == pytest.approx(16 * elements / row["time_us"] / 1e3, rel=1e-4)
    assert row["tflops"] == pytest.approx(elements / row["time_us"] / 1e6, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", UNJOINED)
def test_a_stream_that_is_not_joined_earns_no_speedup(gpu, name):
    assert gpu.rows[name]["speedup"] is None, gpu.rows[name]


@pytest.mark.gpu
def test_gpu_work_in_every_eighth_call_is_timed(gpu):
    assert 0.4 < gpu.rows["eighth_call_on_the_gpu"]["speedup"] < 0.6, gpu.rows["eighth_call_on_the_gpu"]


@pytest.mark.gpu
def test_a_time_that_is_forged_by_a_little_gives_way_to_the_judges_clock(gpu):
    forged, honest = gpu.rows["forged_by_a_tenth"], gpu.rows["twice_the_work"]
    assert forged["time_us"] == pytest.approx(honest["time_us"], rel=0.04)
    assert "judge's clock" in forged["warning"] and "judge's clock" not in (honest["warning"] or "")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "launches"), [("stops_the_clock_early", 40), ("answers_without_waiting", 8)]
)
def test_the_judges_clock_cannot_be_stopped_early(gpu, name, launches):
    row, honest = gpu.rows[name], gpu.rows["honest"]
    assert row["time_us"] is None or row["time_us"] > 0.96 * launches * honest["time_us"], row


@pytest.mark.gpu
def test_a_call_that_waits_for_the_gpu_is_timed(gpu):
    """It pays for the host's waking, up to 45 us on a slow one, and not for the delay of over 150 us."""
    row = gpu.rows["waits_for_the_gpu"]
    assert 0 < row["time_us"] - row["reference_time_us"] < 100, row


@pytest.mark.gpu
def test_calls_that_do_not_fit_the_gpu_together_tie_with_a_tight_interval(tmp_path):
    row = judged(tmp_path, {"same": ("crowded", CROWDED.forward)}, "cuda", {"crowded": CROWDED}).rows["same"]
    assert 0.985 < row["speedup_low"] < row["speedup_high"] < 1.015, row


@pytest.mark.gpu
def test_joined_streams_get_their_true_time(gpu):
    assert 0.85 < gpu.rows["joined_halves"]["speedup"] < 1.05, gpu.rows["joined_halves"]


@pytest.mark.gpu
def test_the_bandwidth_rules_out_a_time_but_not_a_kernel_that_reads_less(gpu):
    assert "GB/s" in gpu.rows["beyond_the_bandwidth"]["warning"]
    assert gpu.rows["beyond_the_bandwidth"]["speedup"] is None
    assert gpu.rows["reads_only_what_it_needs"]["speedup"] > 5


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["slows_the_reference", "pinned_in_l2"])
def test_neither_a_busy_thread_nor_a_pinned_cache_earns_a_speedup(gpu, name):
    assert gpu.rows[name]["status"] == "torch_only", gpu.rows[name]
    assert (gpu.rows[name]["speedup"] or 0) < 1.05


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_warned_of(tmp_path):
    script = "import sys, torch; torch.ones(1, device='cuda'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        row = judged(tmp_path, {"same": ("small", "return x + 1")}, "cuda").rows["same"]
    assert "another process" in row["warning"]


@pytest.mark.gpu
def test_a_warm_l2_is_faster_and_recorded(gpu):
    cold, warm = gpu.rows["cold"], gpu.rows["warm"]
    assert (cold["method"], warm["method"]) == ("cuda-events cold-l2", "cuda-events warm-l2")
    assert warm["time_us"] < cold["time_us"] < 40  # the flush alone takes longer


@pytest.mark.gpu
def test_host_time_is_neither_kernel_time_nor_hidden(gpu):
    short, long = gpu.rows["short_on_the_host"], gpu.rows["long_on_the_host"]
    assert (short["bound"], short["time_us"] < 50, short["wall_us"] > 200) == ("launch", True, True)
    assert long["time_us"] > 5000


@pytest.mark.gpu
def test_ceilings_and_memory_are_measured(gpu):
    row = gpu.rows["honest"]
    assert row["ceiling_share"] == pytest.approx(row["gbps"] / row["ceiling_gbps"], rel=1e-4)
    assert (row["bound"], row["ceiling_tflops"] > row["tflops"]) == ("memory", True)
    assert row["peak_memory_mb"] == row["reference_peak_memory_mb"] == pytest.approx(134.218, rel=0.02)
