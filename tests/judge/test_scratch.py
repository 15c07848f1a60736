from types import SimpleNamespace

import pytest
from scenarios import REFERENCE, run, torch_candidate, write_problem

from harness.judge.scratch import scratch_shares, spread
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
    [([293, 343, 291], 52 / 291), ([43.7, 45.1], 0), ([13.2, 14.4], 0), ([], 0), ([1e-300, 1e300], 1)],
)
def test_only_a_spread_beyond_the_noise_counts(times, share):
    assert spread(times) == pytest.approx(share)


@pytest.mark.parametrize(
    ("peaks", "time_us", "speedup"),
    [
        ((2**20, 2**21), 100, 1),
        ((2**33, 2**33), 4000, 1),
        ((2**25, 2**20), 100, 2),
        ((2**25, 2**25), 4000, 2),
        ((2**25, 2**25), 30_000, 1),
    ],
)
def test_some_calls_are_not_moved(peaks, time_us, speedup):
    with_no_worker = SimpleNamespace(reference=SimpleNamespace(output_bytes=2**20))
    assert scratch_shares(with_no_worker, None, peaks, time_us, Ratio(speedup, speedup, speedup), 100) == []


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
