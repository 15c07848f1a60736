"""Runs references and solutions in the user's own process, and leaves that as it was."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.core.settings import Settings
from harness.evaluator.session import Session
from harness.languages.cuda.extensions import Extensions
from harness.live.whose import users_module
from harness.protocol.builds import BuildReply, BuildRequest
from harness.worker.installed_code import installed_as

_ARCHITECTURES = "TORCH_CUDA_ARCH_LIST"


@contextlib.contextmanager
def importing_from(*folders: Path) -> Iterator[None]:
    """Inside, imports find what a worker's did: installed packages, and then these folders' files.

    The process may hold other modules of those names, or older texts of them. It has them back afterwards.
    """
    names = {path.name.partition(".")[0] for folder in folders for path in folder.iterdir()} - {"__main__"}

    def take_out() -> dict[str, ModuleType]:
        found = [name for name in list(sys.modules) if name.partition(".")[0] in names and users_module(name)]
        return {name: sys.modules.pop(name) for name in found}

    path, hidden = list(sys.path), take_out()
    installed = [each for each in path if installed_as(os.path.join(os.path.abspath(each), "module"))]
    sys.path[:0] = [*installed, *map(str, folders)]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = path
        take_out()
        sys.modules.update(hidden)


class _Builds:
    """There is one, since it has to know every extension that this process has loaded."""

    def __init__(self) -> None:
        self.extensions = Extensions(lambda request: self.ask(request), runnable=True)
        self.ask: Any = None


_builds = functools.cache(_Builds)


@contextlib.contextmanager
def cached_builds(settings: Settings) -> Iterator[None]:
    """Inside, load_inline takes the judged library from the build cache, or builds it as a run does."""
    with contextlib.ExitStack() as exits:
        session = functools.cache(lambda: exits.enter_context(Session(settings)))

        def ask(request: BuildRequest) -> BuildReply:
            return session().builder.build(request, "").reply

        if _ARCHITECTURES not in os.environ and torch.cuda.is_initialized():  # as a worker has it
            os.environ[_ARCHITECTURES] = "{}.{}+PTX".format(*torch.cuda.get_device_capability())
            exits.callback(os.environ.pop, _ARCHITECTURES, None)
        exits.callback(vars(cpp_extension).update, dict(vars(cpp_extension)))
        _builds().ask = ask
        _builds().extensions.install()
        yield
