"""Gets the GPU alone for a candidate that times its own kernels, since an autotuner would choose badly."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.runtime.fake_gpu import patched

_Event = torch.cuda.Event  # bound before a candidate or a dry run can replace it


@contextlib.contextmanager
def before_timing(prepare: Callable[[], None]) -> Iterator[None]:
    """The autotuners of Triton, Inductor, Helion and TileLang all make such events just before they time."""
    make: Callable[..., Any] = _Event.__new__

    def make_event(cls: Any, enable_timing: bool = False, *args: Any, **kwargs: Any) -> Any:
        if enable_timing:
            prepare()
        return make(cls, enable_timing, *args, **kwargs)

    with patched(_Event, __new__=staticmethod(make_event)):
        yield
