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
            place, is_new, is_compiling = _look(sys._current_frames()[watched])
            has_moved = last != (last := place) or is_new
            if is_compiling or has_moved:
                beat(is_compiling)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _look(frame: FrameType) -> tuple[tuple[int, int], bool, bool]:
    """Where it is, whether this call has not been seen before, and whether it compiles.

    To keep the frame would keep its tensors, which a CUDA graph's pool refuses. A later frame can get the
    same address, so each is marked, by a flag that only a debugger reads.
    """
    is_new, frame.f_trace_lines = frame.f_trace_lines, False
    return (id(frame), frame.f_lasti), is_new, _is_compiling(frame)


def _is_compiling(innermost: FrameType) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return any(f"{each.f_globals.get('__name__')}:{each.f_code.co_name}" in _COMPILERS for each in frames)
