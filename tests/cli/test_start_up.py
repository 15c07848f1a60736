"""A command that runs for long collects its garbage as usual."""

import gc
import time

from harness.cli.start_up import seldom_collecting


def test_collecting_is_put_off_only_at_first():
    before = gc.get_threshold()
    gc.set_threshold(701)
    try:
        with seldom_collecting(60):
            assert gc.get_threshold()[0] > 701
        assert gc.get_threshold()[0] == 701
        with seldom_collecting(0):
            deadline = time.monotonic() + 30
            while gc.get_threshold()[0] != 701:
                assert time.monotonic() < deadline
                time.sleep(0.01)
    finally:
        gc.set_threshold(*before)
