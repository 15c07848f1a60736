"""Tells the judge that a long call still moves: one that tunes itself does, an endless kernel does not."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from harness.languages import LANGUAGES

_EVERY_S = 0.25
_COMPILERS = {name for language in LANGUAGES for name in language.compile_functions}


@contextlib.contextmanager
def heartbeat(beat: Callable[[bool], None]) -> Iterator[None]:
    """Beats whenever this thread's Python has moved on since the last look, and says if it is compiling."""
    watched, has_ended = threading.get_ident(), threading.Event()

    def watch() -> None:
        last = None
        while not has_ended.wait(_EVERY_S):
            frame = sys._current_frames()[watched]
            has_moved = last != (last := (frame, frame.f_lasti))
            if (is_compiling := _is_compiling(frame)) or has_moved:
                beat(is_compiling)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _is_compiling(innermost: FrameType) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return any(f"{each.f_globals.get('__name__')}:{each.f_code.co_name}" in _COMPILERS for each in frames)
