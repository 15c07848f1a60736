"""What counts towards a time, and what the judge's own clock allows."""

from types import SimpleNamespace

import pytest

from harness.judge import timing
from harness.judge.confirmation import Confirmation
from harness.judge.estimate import estimate
from harness.judge.false_times import beyond_the_clock, wall_beyond_the_clock
from harness.judge.rounds import Round, Side
from harness.runtime.timer import Samples
from harness.stats import Ratio


def rounds_of(times, late=()):
    flags = [index in late for index in range(len(times))]
    return [Samples(times[at : at + 15], flags[at : at + 15]) for at in range(0, len(times), 15)]


STEADY = rounds_of([100.0] * 300)


@pytest.mark.parametrize("period", [2, 5, 20, 60, 100])
@pytest.mark.parametrize("is_late", [False, True])
def test_work_that_is_gathered_in_some_calls_earns_nothing(period, is_late):
    slow = range(0, 300, period)
    times = [10 + 90.0 * period if index in slow else 10.0 for index in range(300)]
    found = estimate(STEADY, rounds_of(times, slow if is_late else ()), 0)
    assert (found.time_us, found.speedup.value) == pytest.approx((100, 1))


def test_a_disturbance_is_left_out_only_after_a_long_run_without_one():
    times = [100.0] * 20 + [5000.0] + [100.0] * 279
    assert estimate(STEADY, rounds_of(times), 0).time_us == 100
    assert estimate(STEADY[:10], rounds_of(times[:150]), 0).time_us == pytest.approx(100 + 4900 / 150)


def test_the_usual_time_is_known_beside_the_mean():
    found = estimate(STEADY, rounds_of([100.0, 100.0, 3100.0] * 100), 0)
    assert (found.undisturbed_us, found.time_us) == (100, 1100)


def test_a_disturbed_reference_gives_no_speedup():
    found = estimate(rounds_of([100.0, 100.0, 3000.0] * 100), STEADY, 0)
    assert (found.reference_time_us, found.speedup.verdict(1)) == (100, "tie")


def test_a_kernel_ties_with_itself_when_both_sides_are_disturbed():
    busy = rounds_of([100.0, 100.0, 3000.0] * 100)
    assert estimate(busy, busy, 0).speedup.verdict(1) == "tie"


def test_a_disturbed_reference_does_not_hide_a_small_loss():
    once_disturbed = rounds_of([97.0] * 20 + [3000.0] + [97.0] * 279)
    assert estimate(once_disturbed, STEADY, 0).speedup.verdict(1) == "slower"


def played(reference_overhead_us, candidate_overhead_us):
    samples = Samples([1000.0] * 10, [False] * 10)
    return Round(
        Side(samples, 10_000 + reference_overhead_us), Side(samples, 10_000 + candidate_overhead_us), 200
    )


def test_one_round_on_time_clears_a_candidate():
    assert beyond_the_clock([played(2000, 9000)] * 14 + [played(2000, 3000)], 1000, 0) is None


def test_a_round_in_which_the_reference_was_held_up_does_not():
    assert "700 us longer" in beyond_the_clock([played(2000, 9000)] * 14 + [played(50_000, 9000)], 1000, 0)


def test_nor_does_an_honest_round_among_forged_ones():
    assert "500 us longer" in beyond_the_clock([played(2000, 2000)] * 15, 500, 0)


@pytest.mark.parametrize(("is_late", "verdict"), [(True, "tie"), (False, "slower")])
def test_a_call_that_waits_is_not_called_slower_for_the_judges_own_overhead(is_late, verdict):
    speedup = Confirmation(62, 5, is_late=is_late).corrected(Ratio(50 / 36, 1.37, 1.41), 36)
    assert (speedup.value, speedup.verdict(1)) == (pytest.approx(50 / 62), verdict)
    assert speedup.low < speedup.value


def test_work_that_a_worker_puts_off_until_its_next_message_is_not_called_a_forgery(monkeypatch):
    worker = SimpleNamespace(now=0.0, put_off=0.0)

    def ask(phase, request):
        seconds = 14e-6 * getattr(request, "count", 0)
        worker.now, worker.put_off = worker.now + 1e-3 + worker.put_off + seconds, seconds / 8
        return SimpleNamespace(us=14.0)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: worker.now))
    monkeypatch.setattr(timing, "_can_repeat", lambda *_: True)
    exchange, start = (
        SimpleNamespace(link=SimpleNamespace(ask=ask)),
        SimpleNamespace(theirs=SimpleNamespace(call_us=14)),
    )
    assert timing._wall_time(exchange, start, []) == (14, None)


def test_a_wall_time_must_explain_the_judges():
    assert wall_beyond_the_clock(100, 200, 20_900) is None
    assert "is 125, not 100" in wall_beyond_the_clock(100, 200, 25_000)
