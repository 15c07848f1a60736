from harness.worker.cupti import Activity
from harness.worker.kernels import Trace

NOW = 1_798_695_004_388_790_009  # CUPTI's nanoseconds, which a float cannot hold


def test_a_trace_is_as_long_as_its_busiest_stream_and_overlaps_count_once():
    spans = [(7, 9000, 1001), (7, 0, 3000), (7, 2000, 3000), (8, 0, 4000)]
    activities = [Activity("kernel", length, NOW + start, stream) for stream, start, length in spans]
    assert Trace(activities=activities).busy_us == 6.001
    assert Trace().busy_us == 0
