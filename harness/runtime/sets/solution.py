"""Unpacks a solution.json into the worker's own folder, and imports or builds it."""

import importlib
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils import cpp_extension

from harness.core.result import Finding, Status
from harness.runtime.sets import tvm_binding
from harness.runtime.sets.convention import Function

_PACKAGE = "kernelgauge_solution"
_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
_LACKS_CUTLASS = re.compile(r"error: '?(cutlass|cute)/\S+ (No such file|file not found)")


@dataclass(frozen=True)
class EntryPoint:
    function: Function
    takes_destinations: bool

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def load(
    origin: str,
    sources: Mapping[str, str],
    entry_point: str,
    takes_destinations: bool,
    flags: Mapping[str, list[str]],
    for_torch: bool,
) -> EntryPoint:
    """The format has checked the paths. `flags` are keyword arguments of torch's `load`.

    An empty source is read from beside the JSON at `origin`. That is done here, where confinement applies.
    """
    folder = Path(tempfile.mkdtemp())
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not text and (beside := Path(origin).parent / name).is_file():
            shutil.copyfile(beside, folder / name)
        else:
            (folder / name).write_text(text, encoding="utf-8")
    file, function = entry_point.split("::")
    if file.endswith(".py"):
        return EntryPoint(getattr(_import(folder, file), function), takes_destinations)
    return EntryPoint(_build(folder, list(sources), function, flags, for_torch), takes_destinations)


def place_in_sources(error: BaseException) -> str | None:
    """The innermost line of a solution's unpacked files that an exception passed through."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno or 0))
    for folder in getattr(sys.modules.get(_PACKAGE), "__path__", ()):
        for file, line in reversed(places):
            if Path(file).is_relative_to(folder):
                return f"{Path(file).relative_to(folder)}:{line}"
    return None


def _import(folder: Path, file: str) -> ModuleType:
    """Its files find each other by absolute and by relative imports."""
    sys.path.insert(0, str(folder))
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [str(folder)]
    return importlib.import_module(".".join([_PACKAGE, *Path(file).with_suffix("").parts]))


def _build(folder: Path, names: list[str], function: str, flags: Mapping[str, Any], for_torch: bool) -> Any:
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    folders = (folder, cutlass / "include", cutlass / "tools/util/include")
    headers = [str(path) for path in folders if path.is_dir()]
    sources = [str(folder / name) for name in names if name.endswith(_COMPILED)]
    try:
        if not for_torch:
            return tvm_binding.build(sources, headers, function, flags)
        module = cpp_extension.load("benchmark_kernel", sources, extra_include_paths=headers, **flags)
        return getattr(module, function)
    except RuntimeError as error:
        if (cutlass / "include").is_dir() or not _LACKS_CUTLASS.search(str(error)):
            raise
        message = f"it needs CUTLASS, which is not in {cutlass}; set CUTLASS_DIR to a checkout"
        raise Finding(Status.SKIPPED, "unmet_need", message) from None
