"""The heartbeat looks at a running call without changing it."""

import threading
import time
import weakref

from harness.worker.heartbeat import heartbeat


class Buffer:
    pass


def test_it_keeps_nothing_of_a_call_that_has_ended():
    has_beaten = threading.Event()

    def tune():
        buffer = Buffer()
        while not has_beaten.is_set():
            time.sleep(0.01)
        return weakref.ref(buffer)

    with heartbeat(lambda _: has_beaten.set()):
        assert tune()() is None


def test_calls_that_wait_at_one_place_are_progress_and_a_single_one_is_not():
    def beats(calls):
        def wait():
            time.sleep(1.5 / calls)

        heard = []
        with heartbeat(heard.append):
            for _ in range(calls):
                wait()
        return len(heard)

    assert beats(1) <= 2 < beats(15)
