"""Torch's process-wide switches, which a reference or a candidate may move."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

# Each comes before those that setting it would overwrite.
PRECISION = (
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
_SETTERS = {
    "is_grad_enabled": "set_grad_enabled",
    **{
        f"backends.cuda.{kind}_sdp_enabled": f"backends.cuda.enable_{kind}_sdp"
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}
ALL = (
    *PRECISION,
    *_SETTERS,
    "get_default_dtype",
    "get_default_device",
    "get_num_threads",
    "get_deterministic_debug_mode",
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.mkldnn.enabled",
)


def read(names: Iterable[str] = ALL) -> dict[str, object]:
    values = {}
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            # A legacy switch refuses to be read once the new API has contradicted it.
            with contextlib.suppress(AttributeError, RuntimeError):
                value = _find(name.split("."))
                values[name] = value() if callable(value) else value
    return values


def write(values: Mapping[str, object]) -> None:
    """Sets only those that differ, since setting one has effects of its own."""
    for name, value in values.items():
        if read([name]) != {name: value}:
            *path, last = setter_of(name).split(".")
            if name == setter_of(name):
                setattr(_find(path), last, value)
            else:  # naming the CPU as the default would leave a mode that slows every call
                _find([*path, last])(None if value == torch.device("cpu") else value)


def setter_of(name: str) -> str:
    return _SETTERS.get(name, name.replace("get_", "set_"))


def _find(path: Iterable[str]) -> Any:
    return functools.reduce(getattr, path, torch)
