from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from scenarios import REFERENCE, run, torch_candidate, write_problem

from harness.judge import scratch
from harness.stats import Ratio

# Every other place that it is timed in is slow.
BY_PLACE = """\
import gc, torch

class ModelNew(torch.nn.Module):
    places = {}

    def forward(self, x):
        scratch = x.new_empty(2**23)
        place = 0 if gc.isenabled() else self.places.setdefault(scratch.data_ptr(), len(self.places))
        torch.cuda._sleep(600_000 if place % 2 else 400_000)
        return x + 1
"""


@pytest.mark.parametrize(
    ("times", "share"),
    [([293, 343, 291], 52 / 291), ([43.7, 45.1], 0), ([13.2, 14.4], 0), ([], 0), ([1e-300, 1e300], 0.35)],
)
def test_only_a_spread_beyond_the_noise_counts(times, share):
    assert scratch.spread(times) == pytest.approx(share)


MIB = 2**20
OF_REFERENCE, OF_SOLUTION = 0.3, 0.1


@pytest.mark.parametrize(
    ("peaks", "time_us", "speedup", "free", "share"),
    [
        ((32, 32), 100, 1, 4096, OF_REFERENCE),
        ((32, 1), 100, 1.3, 4096, OF_REFERENCE),
        ((32, 8192), 100, 1, 4096, OF_REFERENCE),
        ((1, 32), 4000, 1, 4096, OF_SOLUTION),
        ((32, 32), 100, 2, 4096, OF_SOLUTION),
        ((1, 2), 100, 1, 4096, 0),
        ((8192, 8192), 4000, 1, 99_999, 0),
        ((32, 32), 4000, 2, 4096, 0),
        ((32, 32), 30_000, 1, 4096, 0),
        ((32, 32), 100, 1, 100, 0),
    ],
)
def test_each_side_is_moved_or_left_by_itself(monkeypatch, peaks, time_us, speedup, free, share):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * MIB, 0))
    monkeypatch.setattr(scratch, "times_by_place", lambda *_: [100, 130])
    exchange = SimpleNamespace(
        reference=SimpleNamespace(output_bytes=MIB, blamed=nullcontext),
        link=SimpleNamespace(ask=lambda *_: SimpleNamespace(times_us=[110, 100])),
        worker_paused=nullcontext,
    )
    peaks, ratio = [each * MIB for each in peaks], Ratio(speedup, speedup, speedup)
    assert scratch.scratch_share(exchange, None, peaks, time_us, ratio, 100) == pytest.approx(share)


@pytest.mark.gpu
def test_a_time_that_depends_on_the_place_of_its_scratch_gets_a_wide_interval(tmp_path):
    steady = torch_candidate("(x.new_empty(2**23), torch.cuda._sleep(400_000), x + 1)[2]")
    write_problem(tmp_path, {"by_place": BY_PLACE, "steady": steady}, REFERENCE)
    rows = run(tmp_path, "--device", "cuda").rows
    found = {
        name: (row["speedup_high"] > 1.3 * row["speedup"], "temporary memory" in (row["warning"] or ""))
        for name, row in rows.items()
    }
    assert found == {"by_place": (True, True), "steady": (False, False)}
