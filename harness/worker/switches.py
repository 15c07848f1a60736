"""Torch's process-wide precision switches. A row says which of them its candidate has moved.

Moving one is no fault: the candidate is judged by its error, and the reference runs in another process.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

_SWITCHES = (
    "get_float32_matmul_precision",
    "backends.cuda.matmul.allow_tf32",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cudnn.allow_tf32",
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
)


def moved() -> list[str]:
    """Since this module was imported, by the names that set them."""
    changed = (name for name, value in _read().items() if value != _AT_IMPORT.get(name, value))
    return [f"torch.{name.replace('get_', 'set_')}" for name in changed]


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Afterwards they are as they were. The legacy ones come first, since they move the others."""
    before: dict[str, Any] = _read()
    try:
        yield
    finally:
        for name, value in before.items():
            if _read().get(name) == value:
                continue
            if name == "get_float32_matmul_precision":
                torch.set_float32_matmul_precision(value)
            else:
                *owners, switch = name.split(".")
                setattr(functools.reduce(getattr, owners, torch), switch, value)


def _read() -> dict[str, object]:
    values = {}
    with warnings.catch_warnings(action="ignore"):
        for name in _SWITCHES:
            # A legacy switch refuses to be read once the new API has contradicted it.
            with contextlib.suppress(AttributeError, RuntimeError):
                value: object = functools.reduce(getattr, name.split("."), torch)
                values[name] = value() if callable(value) else value
    return values


_AT_IMPORT = _read()
