"""How a set calls its functions."""

import re
from collections.abc import Callable
from typing import Any

import torch

from harness.core.result import Finding, Status

Function = Callable[..., Any]

# What cuBLAS, cuDNN and torch say to a format such as NVFP4 on a GPU that lacks it.
_UNSUPPORTED = re.compile("_STATUS_(NOT_SUPPORTED|ARCH_MISMATCH)|compute capability|no kernel image")


class Convention:
    """Where get_init_inputs() gives one, a candidate that is a plain function is called through it."""

    def bind(self, function: Function) -> Function:
        raise NotImplementedError


class SetModel(torch.nn.Module):
    """What a set's reference function is wrapped in."""

    def __init__(self, convention: Convention) -> None:
        super().__init__()

    def __prepare_scriptable__(self) -> None:
        raise Finding(Status.SKIPPED, "unmet_need", "TorchScript cannot take the references of this set")


def run_reference(function: Function, device: str, *arguments: Any) -> Any:
    """These sets are written for one GPU, so what torch refuses elsewhere is not known to be their fault."""
    try:
        return function(*arguments)
    except (RuntimeError, AssertionError, ValueError) as error:
        if device != "cpu":
            if not _UNSUPPORTED.search(str(error)):
                raise
            message = f"its reference needs another GPU, or other libraries for this one: {error}"
            raise Finding(Status.SKIPPED, "unmet_need", message, phase="reference") from error
        message = f"its reference may need a GPU, and none is in use; without: {error}"
        raise Finding(Status.SKIPPED, "no_gpu", message, phase="reference") from error
