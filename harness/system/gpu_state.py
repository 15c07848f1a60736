"""What this process's GPU is doing now, by NVML. A figure that the driver does not give is None."""

import functools
import os
from collections.abc import Callable
from typing import Any

import pynvml


def busy_percent() -> int | None:
    """The share of the last moments in which some kernel ran, whoever launched it."""
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates)
    return None if rates is None else int(rates.gpu)


def _ask(question: Callable[[Any], Any]) -> Any:
    try:
        return question(_handle())
    except pynvml.NVMLError:
        return None


@functools.cache
def _handle() -> Any:
    """The supervisor names a child's one GPU by its UUID."""
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(os.environ["CUDA_VISIBLE_DEVICES"])
