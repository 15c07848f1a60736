"""Plans a fast build: whether each source is eligible, the recipe, and the review of what came of it."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.languages.cuda.fast.eligibility import Admission, check_headers, check_macros, is_torch_header
from harness.languages.cuda.fast.error_origin import doubt_error
from harness.languages.cuda.fast.flags import check_link_flags, check_removed_flags, macros_from_flags
from harness.languages.cuda.fast.known_names import INCLUDE, PARTS_FILE
from harness.languages.cuda.fast.shared import Shared, SharedBuilder
from harness.languages.cuda.fast.source import NeedsStock, Unit, read_unit
from harness.languages.cuda.inputs import Software
from harness.languages.cuda.listing import Listed
from harness.languages.cuda.recipe import Recipe, can_link, compile_command, link_command
from harness.languages.cuda.request import Request, Source
from harness.languages.cuda.runner import Failure
from harness.languages.cuda.search import added_nvcc_flags, include_folders, library_paths
from harness.languages.cuda.symbols import read_symbols
from harness.system.guarded_reads import only
from harness.system.readable import Readable
from harness.system.toolchain import Toolchain

_OUR_SYMBOL = re.compile(r"_Z(T[VIS]|GV)?NK?[RO]?(2kg|2at|3c10|5torch|6caffe2|8pybind11)")
# torch too defines data_ptr<T> for its own element types alone, so data_ptr<half> loads in neither build.
_NOT_IN_TORCH_EITHER = re.compile(
    r"_ZNK2at10TensorBase\d+\w*?data_ptrI(6__half|7__half2|13__nv_bfloat16|6float\d|x)E"
)
OWN_LINK_ERROR = re.compile(r"cannot find -l|multiple definition of .(?!(kg|at|c10|torch|pybind11)::)")
_SYSTEM_LIBRARIES = ("/usr/lib/", "/lib/", "/usr/lib64/")


@dataclass(frozen=True)
class FastPlan:
    recipe: Recipe
    shared: Shared
    admissions: dict[str, Admission]
    own_folders: tuple[str, ...]

    def find_gap(self, failure: Failure | None, folder: Path, listed: Listed) -> str | None:
        """Why the stock build might end differently, or None."""
        for name, admission in self.admissions.items():
            for path in (path for path in listed.headers[name] if not path.startswith(f"{INCLUDE}/")):
                if (
                    path.startswith(self.own_folders)
                    and os.path.realpath(path) not in admission.unit.own_files
                ):
                    return f"{os.path.basename(path)} takes the place of a header of the fast path's"
            if header := admission.find_unread(listed.headers[name]):
                return f"{name} includes <{header}> in code that is switched off"
        if failure is None:
            for library in (folder / name for name in self.recipe.products if (folder / name).is_file()):
                if symbol := min(needed_from_torch(library) - self.shared.exported, default=None):
                    return f"the stand-in's runtime lacks the symbol {symbol}"
            return None
        if failure.command[-4] != "-c":
            return None if OWN_LINK_ERROR.search(failure.output) else "linking with the stand-in failed"
        name = failure.command[-3]
        if name not in self.admissions:
            return None  # it reads no torch header, so the stock build runs the same command
        return doubt_error(failure.output, self.admissions[name], self.recipe.files[name])


def plan_fast_build(
    request: Request,
    toolchain: Toolchain,
    torch: dict[str, Any],
    shared_builder: SharedBuilder,
    software: Software,
    readable: Readable,
) -> FastPlan:
    """Raises NeedsStock. What needs no list of names is checked first, so that it does not wait for one."""
    torch_folders = torch["include_paths"]
    units = {
        source: read_unit(source, _own_folders(source, request, software), readable)
        for source in request.sources
    }
    units = {
        source: unit
        for source, unit in units.items()
        if any(is_torch_header(header, torch_folders) for header in unit.headers)
    }
    if not units:
        raise NeedsStock("it includes none of torch's headers")
    _check_request(request, toolchain, torch)
    macros = {
        source: macros_from_flags(source_flags(source, request), torch["cxx_standard"])
        for source in request.sources
    }
    shared = shared_builder.get()
    files = {source.name: source.text for source in request.sources}
    admissions: dict[str, Admission] = {}
    compiles = []
    for source in request.sources:
        if source not in units:
            compiles.append(compile_command(source, request, toolchain, torch))
            continue
        admission = _admit(units[source], by_nvcc(source, request), macros[source], shared, torch_folders)
        parts = "".join(f"#include <{part}>\n" for part in admission.parts)
        generated = admission.generated | {PARTS_FILE: f"// {shared.version}\n{parts}"}
        folder = f"kg{len(admissions)}"
        files |= {f"{folder}/{name}": text for name, text in generated.items()}
        admissions[source.name] = admission
        compiles.append(compile_command(source, _isolated(request), toolchain, torch, [folder, str(INCLUDE)]))
    # A folder such as /usr holds the system's headers too, which are not the eligibility check's to read.
    own = tuple(
        os.path.join(name, "")
        for name in include_folders(request)
        if not software.holds(name) and not software.lies_in(name)
    )
    if not can_link(request, torch):
        return FastPlan(Recipe("fast", files, (tuple(compiles),), ()), shared, admissions, own)
    runtime = ["-Wl,-Bsymbolic", str(shared.runtime), "-Xlinker", f"-rpath={shared.runtime.parent}"]
    link = link_command(request, toolchain, torch, runtime)
    needs = (os.path.realpath(shared.runtime.parent),)
    return FastPlan(
        Recipe("fast", files, (tuple(compiles), (link,)), (link[-1],), needs), shared, admissions, own
    )


def needed_from_torch(library: Path) -> set[str]:
    """The symbols in torch's namespaces, or the stand-in's, that it needs and that either could define."""
    needed = read_symbols(library, only(library.parent)).needed
    return {
        symbol for symbol in needed if _OUR_SYMBOL.match(symbol) and not _NOT_IN_TORCH_EITHER.match(symbol)
    }


def _admit(
    unit: Unit,
    for_nvcc: bool,
    macros: list[str],
    shared: Shared,
    folders: list[str],
) -> Admission:
    known_names = shared.known_names(for_nvcc)
    check_macros(macros, known_names, "set by a flag")
    check_headers(unit, known_names, folders)
    return Admission(unit, known_names, ["cuda_runtime.h"] if for_nvcc else [], shared.operators)


def _check_request(request: Request, toolchain: Toolchain, torch: dict[str, Any]) -> None:
    if not request.is_python_module:
        raise NeedsStock("is_python_module=False registers operators, which takes the real headers")
    if other := next(
        (s.name for s in request.sources if not s.name.endswith((".cpp", ".cc", ".cxx", ".cu"))), None
    ):
        raise NeedsStock(f"{other} is neither C++ nor CUDA")
    check_link_flags(request.ldflags)
    if request.with_cuda:
        check_removed_flags(set(torch["nvcc_flags"]) - {*request.nvcc_flags, *request.cuda_cflags})
    known = (*_SYSTEM_LIBRARIES, f"{toolchain.cuda_home}/", *torch["cuda_library_paths"])
    for path in filter(os.path.exists, library_paths(request)):
        if not os.path.realpath(path).startswith(known):
            raise NeedsStock(f"{path} may expect torch's own types")


def _own_folders(source: Source, request: Request, software: Software) -> list[str]:
    """Where the user's headers are, leaving out folders that the build searches anyway."""
    beside = [source.folder] if source.folder and by_nvcc(source, request) else []
    folders = beside + include_folders(request, source_flags(source, request))
    return [folder for folder in folders if os.path.realpath(folder) not in software.include_folders]


def source_flags(source: Source, request: Request) -> list[str]:
    if by_nvcc(source, request):
        return [*request.nvcc_flags, *request.cuda_cflags, *added_nvcc_flags()]
    return list(request.cflags)


def by_nvcc(source: Source, request: Request) -> bool:
    return source.is_cuda and request.with_cuda


def _isolated(request: Request) -> Request:
    """A unique symbol would be shared with libtorch's of the same name, whatever -Bsymbolic says."""
    flag = "-fno-gnu-unique"
    return replace(
        request, cflags=(flag, *request.cflags), cuda_cflags=("-Xcompiler", flag, *request.cuda_cflags)
    )
