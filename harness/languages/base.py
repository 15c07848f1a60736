"""What the harness needs to know of a kernel language. docs/extending.md shows how to add one."""

import contextlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from harness.core.profile import Launch
from harness.core.result import Finding


@dataclass(frozen=True)
class Language:
    """The supervisor reads this, so a language's own file imports neither torch nor the language."""

    name: str  # in a row's `backend`
    title: str
    modules: tuple[str, ...] = ()  # a file that imports one of these is written in it
    launchers: tuple[str, ...] = ()  # modules that launch their caller's kernels, if not just `modules`
    generators: tuple[str, ...] = ()  # modules that write kernels in it, and so use its cache
    packages: tuple[str, ...] = ()  # each of which has it; the first is the one to suggest
    variables: tuple[str, ...] = ()  # that reach a worker; a name may end in *
    cache_variables: tuple[str, ...] = ()  # that say where it writes, and are set for each worker
    keeps_cache: bool = False  # from run to run, which is right only if its keys cover all that it reads
    compile_errors: tuple[str, ...] = ()  # the full names of the exceptions with which it refuses a kernel
    compile_functions: tuple[str, ...] = ()  # as `module:function`; time in them counts as building
    hooks: str = ""  # `module:Class` of its Hooks, which are made in the fork server and the workers
    builds_ahead: bool = False  # its hooks compile for a GPU that is not there
    has_interpreter: bool = False  # its hooks run kernels on the CPU

    def version(self) -> str | None:
        """None if it is not installed."""
        for package in self.packages:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                return importlib.metadata.version(package)
        return None

    def owns(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{own}.") for own in self.modules)

    def fills_cache_for(self, module: str) -> bool:
        users = (*self.modules, *self.generators) if self.keeps_cache else ()
        return any(f"{module}.".startswith(f"{each}.") for each in users)

    def launches_through(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{each}.") for each in self.launchers or self.modules)

    def kernel_file(self, symbol: str, frames: Sequence[FrameType]) -> str | None:
        """Where a kernel that is being launched is written, for one that need not be its caller's."""
        return None

    def interpreted_launches(
        self, note: Callable[[str, str, float], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Inside, `note` gets the name, the file and the seconds of each kernel that runs on the CPU."""
        return contextlib.nullcontext()

    def cache_environment(self, kept: Path | None) -> dict[str, str]:
        """`kept` is the candidate's entry in the cache. `~` is a folder that goes with the process."""
        folder = str(kept) if kept and self.keeps_cache else os.path.join("~", self.name)
        return dict.fromkeys(self.cache_variables, folder)

    def is_index(self, name: str) -> bool:
        """Whether a file of its cache lists others, and so has to be written after them."""
        return False

    def relocate(self, name: str, data: bytes, folder: str) -> bytes:
        """A file of its cache, as it has to be once it has moved to `folder` on another machine."""
        return data

    def tools(self, env: Mapping[str, str]) -> list[str]:
        """Files and folders that its variables name, and that a worker has to read."""
        names = (name for name in self.variables if name.endswith(("_ROOT", "_PATH", "_HOME", "_DIR")))
        return [env[name] for name in names if name in env]


class Hooks:
    """What a language does inside a worker. Each method may be left as it is."""

    caught: Exception | None = None  # the first error of its compiler, which the candidate may have hidden

    def warm_up(self, on_gpu: bool, is_expected: bool) -> None:
        """Once, before any fork, to save every worker the time. It must not start CUDA."""

    def building_ahead(self, capability: tuple[int, int]) -> contextlib.AbstractContextManager[object]:
        """Inside, a launch on meta tensors only compiles. Entered once the language has been imported."""
        return contextlib.nullcontext()

    def compiled(self) -> int:
        """How many kernels `building_ahead` has made ready."""
        return 0

    def prepare(self, interpreted: bool) -> None:
        """Before the candidate is imported to be judged."""

    def explain(self, error: BaseException) -> Finding | None:
        """For an error that is its compiler's or its interpreter's, where a class's name does not tell."""
        return None

    def error_line(self, error: BaseException, path: str) -> int | None:
        """Where the traceback does not lead into the kernel."""
        return None

    @contextlib.contextmanager
    def launches(self) -> Iterator[dict[Any, tuple[int, ...]]]:
        """For `profile`: collects each kernel that is launched inside, with its grid."""
        yield {}

    def describe(self, kernel: Any, grid: tuple[int, ...], capability: tuple[int, int]) -> Launch:
        """The registers and memory of a kernel from `launches`."""
        raise NotImplementedError
