"""Whose code ran in a call, the candidate's or torch's."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from harness.core.profile import covered
from harness.runtime.timer import delay
from harness.worker import cupti, gpu_kernels, host_kernels, launch_sites

_HEAD_START_US = 1000
_CLOCK_SLACK_NS = 500


@dataclass
class Trace:
    """Filled in when the `with` block ends. An empty `own` proves nothing if `unavailable` is set."""

    own: list[str] = field(default_factory=list)  # longest first
    own_share: float | None = None
    unavailable: str | None = None
    unjoined: bool = False  # work on another stream went on after the call's own stream had finished
    languages: list[str] = field(default_factory=list)  # that made the own kernels
    activities: list[cupti.Activity] = field(default_factory=list, compare=False)

    @property
    def busy_us(self) -> float:
        """Of the busiest stream, which no call can take less than. Its kernels may overlap."""
        streams = defaultdict(list)
        for each in self.activities:
            streams[each.stream].append((each.start, each.start + each.nanoseconds))
        return max(map(covered, streams.values()), default=0) / 1e3


def install(device: str) -> None:
    """Call it before the candidate is imported."""
    if device == "cpu":
        host_kernels.install()
    else:
        launch_sites.install()


def trace(device: str, libraries: list[str]) -> contextlib.AbstractContextManager[Trace]:
    """`libraries` may grow inside the block. On a GPU, both ends of the block wait for all streams."""
    return _trace_host() if device == "cpu" else _trace_gpu(libraries)


@contextlib.contextmanager
def _trace_host() -> Iterator[Trace]:
    found, recording = Trace(), host_kernels.Recording()
    with recording.running():
        yield found
    seconds = recording.seconds
    if recording.doubt and not seconds:
        found.unavailable = recording.doubt
    else:
        found.own = sorted(seconds, key=seconds.__getitem__, reverse=True)
        found.own_share = min(sum(seconds.values()) / recording.total_seconds, 1.0)
        found.languages = sorted(recording.languages)


@contextlib.contextmanager
def _trace_gpu(libraries: list[str]) -> Iterator[Trace]:
    found = Trace()
    with contextlib.ExitStack() as stack:
        try:
            recorder = cupti.recorder()
            stack.enter_context(launch_sites.watching())
            recorder.start()
        except cupti.Unavailable as error:
            found.unavailable = str(error)
        if found.unavailable:
            yield found
            return
        stack.callback(recorder.stop)
        stream = torch.cuda.current_stream()
        delay(_HEAD_START_US)
        yield found
        with torch.cuda.stream(stream):
            delay(0)
        try:
            found.activities, found.unjoined = between_markers(recorder.collect())
            found.own, found.own_share, found.languages = gpu_kernels.attribute(found.activities, libraries)
        except cupti.Unavailable as error:
            found.unavailable = str(error)


def between_markers(activities: list[cupti.Activity]) -> tuple[list[cupti.Activity], bool]:
    """The call's own activities, without the delay on either side of it; and whether any is unjoined."""
    delays = [each for each in activities if "spin_kernel" in (each.kernel or "")]
    first = min(delays, key=lambda each: each.start, default=None)
    if first is None:
        raise cupti.Unavailable("CUPTI lost the kernels that mark the call")
    last = max((each for each in delays if each.stream == first.stream), key=lambda each: each.start)
    inside = [each for each in activities if each is not first and each is not last]
    ends = (each.start + each.nanoseconds for each in inside if each.stream != last.stream)
    return inside, max(ends, default=0) > last.start + _CLOCK_SLACK_NS
