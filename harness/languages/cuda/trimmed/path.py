"""Plans a trimmed build: the stock recipe, with each compiler in compile.py's hands, and its review."""

import functools
import json
import os
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.records import digest
from harness.languages.cuda.fast.flags import check_removed_flags, macros_from_flags
from harness.languages.cuda.fast.known_names import entry_headers
from harness.languages.cuda.fast.path import OWN_LINK_ERROR, by_nvcc, needed_from_torch, source_flags
from harness.languages.cuda.fast.source import NeedsStock
from harness.languages.cuda.listing import Listed
from harness.languages.cuda.recipe import Recipe, torch_libraries
from harness.languages.cuda.request import Request, Source
from harness.languages.cuda.runner import Failure
from harness.languages.cuda.symbols import read_exports
from harness.languages.cuda.trimmed.errors import are_own
from harness.languages.cuda.trimmed.task import Task, Terms
from harness.system.processes import python_command

_HERE = Path(__file__).resolve().parent
# An include that may lead to torch's headers: one of them, a header of the user's own, or a macro.
_MAY_REACH_TORCH = re.compile(r"#\s*include\s*(?:<(?:torch|ATen|c10|pybind11)/|[^<\s])")
_ONLY_FOR_NVCC = re.compile(r"<<<|\b__global__\b")
# A std::string under -D_GLIBCXX_USE_CXX11_ABI=0, with which neither build loads.
_OLD_STRING = "RKSs"
_TORCH_NAME = re.compile(r"\b(at|c10|torch|caffe2|pybind11)::")


@dataclass(frozen=True)
class TrimmedPlan:
    """`version` changes with the code that trims."""

    recipe: Recipe
    version: str
    library_folder: str

    def find_gap(self, failure: Failure | None, folder: Path, listed: Listed) -> str | None:
        """Why the whole headers might end differently. compile.py has reviewed a compiler's error."""
        if failure:
            is_torch = failure.command[-4] != "-c" and _TORCH_NAME.search(failure.output)
            is_in_doubt = is_torch and not OWN_LINK_ERROR.search(failure.output)
            return "linking failed on a name of torch's" if is_in_doubt else None
        for library in (folder / name for name in self.recipe.products if (folder / name).is_file()):
            needed = needed_from_torch(library)
            missing = needed and needed - _exported(self.library_folder)
            if missing and not any(_OLD_STRING in symbol for symbol in missing):
                return f"torch's libraries lack the symbol {min(missing)}"
        return None


def plan_trimmed_build(
    request: Request, stock: Recipe, torch: dict[str, Any], in_parallel: bool, fast_errors: str
) -> TrimmedPlan | None:
    """None if no source gains by it. `fast_errors` are those that the fast path has met, if any."""
    wrappers = {}
    for source in request.sources:
        if not _MAY_REACH_TORCH.search(source.text):
            continue
        if terms := _terms(source, request, torch):
            trimmer = [*python_command(f"{__package__}.compile:trim_file"), json.dumps(asdict(terms))]
            expects_doubt = source.name in fast_errors and not are_own(fast_errors, source.name, set())
            expects_doubt |= not by_nvcc(source, request) and bool(_ONLY_FOR_NVCC.search(source.text))
            task = Task(trimmer, by_nvcc(source, request), in_parallel, expects_doubt)
            wrappers[source.name] = (*python_command(f"{__package__}.compile:main"), task.argument())
        elif by_nvcc(source, request) and in_parallel:
            wrappers[source.name] = tuple(python_command("harness.languages.cuda.overlap:main"))
    if not wrappers:
        return None
    return TrimmedPlan(replace(stock, wrappers=wrappers), _version(), torch["library_path"])


def _terms(source: Source, request: Request, torch: dict[str, Any]) -> Terms | None:
    """None if its flags may cause an error in torch's headers, which trimming could hide."""
    if not by_nvcc(source, request) and not source.name.endswith((".cpp", ".cc", ".cxx")):
        return None
    try:
        macros = macros_from_flags(source_flags(source, request), torch["cxx_standard"])
        if by_nvcc(source, request):
            check_removed_flags(set(torch["nvcc_flags"]) - {*request.nvcc_flags, *request.cuda_cflags})
    except NeedsStock:
        return None
    folders = [os.path.realpath(folder) for folder in torch["include_paths"]]
    entries = [f"{folder}/{header}" for folder in folders for header in entry_headers()]
    return Terms(f"{folders[0]}/", list(filter(os.path.exists, entries)), macros)


@functools.cache
def _version() -> str:
    paths = [*sorted(_HERE.glob("*.py")), _HERE.parent / "fast" / "declarations.py"]
    return digest([path.read_text() for path in paths])


@functools.cache
def _exported(folder: str) -> frozenset[str]:
    paths = (Path(folder, f"lib{flag[2:]}.so") for flag in torch_libraries(with_cuda=True))
    return frozenset().union(*map(read_exports, filter(Path.exists, paths)))
