"""Notes which code launches each GPU kernel: in a traced call, and while a CUDA graph is captured."""

import bisect
import contextlib
import ctypes
import functools
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.languages import LANGUAGES
from harness.worker import cupti

_MOST_NATIVE_FRAMES = 64
_MOST_LAUNCHES = 16  # of one kernel that are looked at, so that a long loop stays fast
# Our own frames inside a launch, which would pass for the user's.
_OBSERVERS = (
    __name__,
    cupti.__name__,
    "harness.languages.",
    "harness.worker.host_kernels",
    "harness.worker.gpu_flow",
    "harness.worker.skipping",
)
_backtrace = ctypes.CDLL(None).backtrace


class Site(NamedTuple):
    """The stack at one launch, innermost first."""

    addresses: tuple[int, ...]
    frames: tuple[tuple[str, str], ...]  # each Python frame's module and file
    written_in: str | None  # the kernel's file, if a language knows it


sites: defaultdict[str, set[Site]] = defaultdict(set)  # by the kernel's mangled name
_launches: Counter[str] = Counter()
_capture = contextlib.ExitStack()
_may_watch = True


@functools.cache
def install() -> None:
    """Replaying a graph does not show where its kernels came from, so its capture is watched."""
    graph: Any = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(cupti.Unavailable):  # the trace will say so
                stack.enter_context(watching())
            begin(*args, **kwargs)
            _capture.push(stack.pop_all())

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> None:
        with _capture:
            end(*args, **kwargs)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end


@contextlib.contextmanager
def not_watching() -> Iterator[None]:
    """For timed calls, which may capture graphs too."""
    global _may_watch
    before, _may_watch = _may_watch, False
    try:
        yield
    finally:
        _may_watch = before


@contextlib.contextmanager
def watching(at_launch: cupti.AtLaunch | None = None) -> Iterator[None]:
    """`at_launch` takes the place of `note`."""
    if not _may_watch:
        yield
        return
    _launches.clear()
    with cupti.recorder().calling_at_launches(at_launch or note), not_watching():  # it takes one subscriber
        yield


def note(symbol: str) -> None:
    """Runs inside the launch, and so leaves all that is slow for later."""
    _launches[symbol] += 1
    if _launches[symbol] > _MOST_LAUNCHES:
        return
    addresses = (ctypes.c_size_t * _MOST_NATIVE_FRAMES)()
    count = _backtrace(addresses, _MOST_NATIVE_FRAMES)
    sites[symbol].add(current_site(symbol, tuple(addresses[:count])))


def current_site(symbol: str, addresses: tuple[int, ...] = ()) -> Site:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frames = [frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith(_OBSERVERS)]
    # A language that generates another's code is listed after it, and knows better where a kernel is from.
    files = (language.kernel_file(symbol, frames) for language in reversed(LANGUAGES))
    places = tuple((str(frame.f_globals.get("__name__")), frame.f_code.co_filename) for frame in frames)
    return Site(addresses, places, next(filter(None, files), None))


class Binaries:
    """The files that this process runs code from."""

    def __init__(self) -> None:
        text = Path("/proc/self/maps").read_text(errors="surrogateescape")
        rows = [row for line in text.splitlines() if "x" in (row := line.split(maxsplit=5))[1]]
        self._starts = [int(row[0].partition("-")[0], 16) for row in rows]
        self.files = [row[5].removesuffix(" (deleted)") if row[4] != "0" else "" for row in rows]

    def at(self, address: int) -> str:
        """Empty for code that was compiled into memory."""
        return self.files[bisect.bisect(self._starts, address) - 1]
