"""Decides whose a kernel is, from the code that launched it. docs/languages.md states the rule."""

import functools
import mmap
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from harness.languages import LANGUAGES, cuda, language_of
from harness.protocol.worker import SKIPPED_KERNEL
from harness.worker import launch_sites
from harness.worker.cupti import Unavailable
from harness.worker.installed_code import installed_as, is_inductors
from harness.worker.launch_sites import Binaries, Site

_DRIVER = re.compile(r"lib(cuda|cudart|cupti)[.-]")
_INTERPRETER = re.compile(r"(lib)?python[\d.]|python$|libffi|_ctypes\.|_cffi_backend\.")
# They launch only their own kernels, some of which they compile at run time.
_VENDOR = re.compile(
    r"lib(torch_|cublas|cudnn|cufft|curand|cusolver|cusparse|cutensor|nccl|nvshmem|npp|magma)"
)


def own_kernels(symbols: Collection[str], libraries: list[str]) -> dict[str, str]:
    """The candidate's among `symbols`, each with its language. `libraries` were built for the candidate.

    Raises Unavailable if none is known to be the candidate's, and yet one may be.
    """
    binaries, own, doubts = Binaries(), {}, []
    built = [os.path.realpath(library) for library in libraries]
    for symbol in symbols:
        if symbol == SKIPPED_KERNEL:
            own[symbol] = cuda.LANGUAGE.name
            continue
        for site in launch_sites.sites.get(symbol) or [None]:
            try:
                if site:
                    language = _language_if_own(symbol, site, _callers(site, binaries), built)
                else:
                    language = _language_if_unseen(symbol, [*built, *filter(None, binaries.files)])
            except Unavailable as doubt:
                doubts.append(doubt)
            else:
                if language:
                    own[symbol] = language
    if doubts and not own:
        raise doubts[0]
    return own


def interpreted_language(site: Site, file: str) -> str | None:
    """Of a kernel from `file` that an interpreter has run. None if it is not the candidate's."""
    return _language(site, "") if _is_users(site.written_in or file, site) else None


def _callers(site: Site, binaries: Binaries) -> list[str]:
    """The binaries on the stack, from the one that called CUDA outwards."""
    files = [binaries.at(address) for address in site.addresses]
    # A preloaded library, such as one that shares out a GPU, stands between CUDA and all its callers.
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    between = {os.path.basename(os.path.realpath(each)) for each in preloaded}
    has_met_cuda = False
    for at, name in enumerate(map(os.path.basename, files)):
        if _DRIVER.match(name):
            has_met_cuda = True
        elif has_met_cuda and name not in between:
            return files[at:]
    raise Unavailable("the stack of a launch cannot be read")


def _language_if_own(symbol: str, site: Site, callers: list[str], built: list[str]) -> str | None:
    caller = callers[0]
    if site.written_in:
        is_own = _is_users(site.written_in, site)
    elif caller in built:
        return cuda.LANGUAGE.name
    elif _only_passes_on(caller):
        # CuPy's array operations use the same launcher as a RawKernel, and have no Python frame.
        names = filter(None, map(installed_as, callers))
        is_operation = any(language_of(name) and not _is_launcher(name) for name in names)
        is_own = not is_operation and _user_asked(site.frames)
    elif _VENDOR.match(os.path.basename(caller)) or is_inductors(caller):
        return None
    elif not installed_as(caller):
        is_own = _is_users(caller, site)
    elif _holds(caller, symbol):
        return None
    else:
        raise Unavailable(f"{installed_as(caller)} launched a kernel that may be its own or the candidate's")
    return _language(site, caller) if is_own else None


def _language_if_unseen(symbol: str, binaries: list[str]) -> str | None:
    """For a graph that was made without torch. Host code registers each kernel that it holds by name."""
    if any(_holds(file, symbol) for file in binaries if not (_is_a_library(file) or _only_passes_on(file))):
        return cuda.LANGUAGE.name
    # A short name may be in any library by chance. In a graph, the driver copies with kernels of its own.
    for file in filter(_is_a_library, binaries):
        is_telling = symbol.startswith("_Z") or (symbol.startswith("mem") and _DRIVER.match(Path(file).name))
        if is_telling and _holds(file, symbol):
            return None
    raise Unavailable(f"the launch of {symbol[:80]} was not seen; capture its graph with torch.cuda.graph")


def _is_a_library(binary: str) -> bool:
    name = os.path.basename(binary)
    return bool(installed_as(binary) or is_inductors(binary) or _VENDOR.match(name) or _DRIVER.match(name))


def _only_passes_on(binary: str) -> bool:
    """Whether it launches whatever kernel it is given."""
    is_python = binary == os.path.realpath(sys.executable) or _INTERPRETER.match(os.path.basename(binary))
    return not binary or bool(is_python) or _is_launcher(installed_as(binary) or "")


def _is_launcher(module: str) -> bool:
    return any(language.launches_through(module) for language in LANGUAGES)


def _is_users(file: str, site: Site) -> bool:
    """Code that was generated in this process belongs to whoever calls it, through torch or directly."""
    if not _is_generated(file):
        return not installed_as(file)
    return _user_asked(frame for frame in site.frames if frame[0].partition(".")[0] != "torch")


def _user_asked(frames: Iterable[tuple[str, str]]) -> bool:
    for module, file in frames:
        is_standard = module.partition(".")[0] in sys.stdlib_module_names and installed_as(file)
        if not (is_standard or _is_launcher(module) or _is_generated(file)):
            return not installed_as(file)
    return True


def _is_generated(file: str) -> bool:
    if file.startswith("<") or is_inductors(file):
        return True
    caches = (os.environ.get(name) for language in LANGUAGES for name in language.cache_variables)
    folders = [tempfile.gettempdir(), os.path.expanduser("~/.cache"), *caches]
    path = Path(os.path.realpath(file))
    is_inside = any(path.is_relative_to(os.path.realpath(folder)) for folder in folders if folder)
    return is_inside and not installed_as(file)


def _language(site: Site, caller: str) -> str:
    """The outermost one, since a language may launch through another."""
    found = None
    for module, file in site.frames:
        if language := next((each for each in LANGUAGES if each.launches_through(module)), None):
            found = language
        elif not (installed_as(file) or _is_generated(file)):
            break
    by_binary = (each for each in LANGUAGES if each.launches_through(installed_as(caller) or ""))
    return (found or next(by_binary, cuda.LANGUAGE)).name


@functools.cache
def _holds(binary: str, symbol: str) -> bool:
    try:
        with open(binary, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data.find(symbol.encode() + b"\0") >= 0
    except (OSError, ValueError):  # it has been deleted, or is no ordinary file
        return False
