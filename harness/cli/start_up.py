"""Spares a command's start the garbage collector's passes."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_ALLOCATIONS_A_COLLECTION = 20_000  # at the usual 700, collecting is a tenth of a warm `check`


@contextlib.contextmanager
def seldom_collecting(seconds: float = 3) -> Iterator[None]:
    """Only at first, since a long run or a service would hold tens of megabytes of finished jobs."""
    usual = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    timer = threading.Timer(seconds, gc.set_threshold, usual)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        gc.set_threshold(*usual)
