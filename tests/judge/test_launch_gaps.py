import pytest
import torch
from scenarios import REFERENCE, run, torch_candidate, write_problem

from harness.judge.launch_gaps import allow_for_launches
from harness.judge.timing import ruled_out
from harness.runtime.work import count_work


def timed(speedup, time_us):
    interval = {"speedup_low": speedup / 1.003, "speedup_high": speedup * 1.003}
    return interval | {"speedup": speedup, "time_us": time_us, "reference_time_us": speedup * time_us}


@pytest.mark.parametrize(
    ("speedup", "time_us", "launches", "of_reference", "width", "verdict"),
    [
        # Three references against themselves on an H200.
        (1.036, 412, 102, 90, 0.049, "tie"),
        (1.022, 39.3, 7, 5, 0.031, "tie"),
        (0.987, 43, 5, 5, 0.019, "tie"),
        (1.08, 412, 102, 90, 0.049, "faster"),
        (1.02, 4000, 102, 90, 0.006, "faster"),
        (1.02, 4, 1, 1, 0.003, "faster"),
        (1.03, 100, 1, 30, 0.056, "tie"),
        (3, 100, 1, 30, 0.003, "faster"),
        (0.8, 100, 2**60, 1, 0.15, "slower"),
    ],
)
def test_a_difference_that_the_gaps_explain_is_a_tie(
    speedup, time_us, launches, of_reference, width, verdict
):
    fields = allow_for_launches(timed(speedup, time_us), launches, lambda: of_reference, 1)
    assert (fields["speedup"], fields["time_us"], fields["verdict"]) == (speedup, time_us, verdict)
    assert fields["speedup_high"] / speedup - 1 == pytest.approx(width, abs=0.001)


def test_a_time_that_is_ruled_out_gets_no_interval():
    assert allow_for_launches(fields := ruled_out(5, "why"), 9, lambda: 9, 1) == fields


def test_views_and_empty_tensors_are_no_launches():
    assert count_work(lambda x: (x.t() + 1).mul_(2).add(x.new_empty(3))[0], torch.ones(3, 3)).operators == 3
    assert count_work(torch.matmul, torch.ones(2, 3, 3), torch.ones(3, 3)).operators == 1


@pytest.mark.gpu
def test_solutions_and_baselines_of_many_small_kernels_tie_with_their_reference(tmp_path):
    chain = "x" + " + 1" * 40
    write_problem(tmp_path, {"same": torch_candidate(chain)}, REFERENCE.replace("x + 1", chain))
    [problem] = (tmp_path / "problems").iterdir()
    (problem / "baselines").mkdir()
    (problem / "baselines" / "eager.py").write_text(torch_candidate(chain))
    (tmp_path / "config.yaml").write_text("baselines: [eager]")
    rows = run(tmp_path, "--device", "cuda", "--config", "config.yaml").rows.values()
    assert [(row["verdict"], row["speedup_high"] > 1.05 * row["speedup"]) for row in rows] == [
        ("tie", True)
    ] * 2
