"""The cache key: everything that can change what a build makes, and nothing that differs between runs."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.build.recipe import Recipe
from harness.build.request import Request
from harness.core.records import digest
from harness.system.toolchain import Toolchain

_LAYOUT_VERSION = 2
_COMPILER_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "NVCC_APPEND_FLAGS",
    "NVCC_PREPEND_FLAGS",
)
_MAX_HEADER_BYTES = 64 * 2**20
# A #define counts because `#include SOME_MACRO` may name a file through it.
_DIRECTIVE = re.compile(r'#[ \t]*(?:include(?:_next)?|define[ \t]+\w+)[ \t]*["<]([^">\n\0]{1,1000})[">]')


def build_key(request: Request, recipe: Recipe, toolchain: Toolchain, torch: dict[str, Any]) -> str:
    arguments = [argument for stage in recipe.stages for command in stage for argument in command]
    return digest(
        _LAYOUT_VERSION,
        recipe.files,
        [_portable(argument, request) for argument in arguments],
        list(_local_headers(request)),
        list(linked_files(request)),
        asdict(toolchain),
        [torch["version"], torch["git_version"], torch["python"]],
        [os.environ.get(name) for name in _COMPILER_VARIABLES],
        _cpu_features() if any(argument.endswith("=native") for argument in arguments) else None,
    )


def travel_key(request: Request, roots: Sequence[str]) -> str | None:
    """The same for one request on two nodes with the same software, where its files lie under `roots`.

    None if what it builds depends on the machine that builds it.
    """
    flags = (request.cflags, request.cuda_cflags, request.ldflags, request.arch_flags)
    added = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    if any(re.search(r"\bnative\b", flag) for group in (*flags, added) for flag in group):
        return None
    sources = [(source.name, source.text) for source in request.sources]
    headers = list(_local_headers(request))
    text = json.dumps(
        [request.name, sources, flags, added, headers, request.with_cuda, request.is_python_module],
        ensure_ascii=False,
    )
    for root in roots:
        text = text.replace(root, "")
    return digest(
        re.sub(rf"{re.escape(request.temp_folder)}(/tmp\w{{8}})?", "", text) if request.temp_folder else text
    )


def _portable(argument: str, request: Request) -> str:
    """Leaves out folders that move between runs or copies. The headers found in them stand for them."""
    if found := re.fullmatch(r"(-I|-iquote)(.+)", argument):
        temporary = request.temp_folder and f"{found[2]}/".startswith(f"{request.temp_folder}/")
        if temporary or any(found[2] == source.folder for source in request.sources):
            return found[1]
    return argument


def _local_headers(request: Request) -> Iterator[tuple[str, str]]:
    """Name and hash of each of the user's files that may be included. Ignoring #if errs on the safe side."""
    flags = request.cflags + request.cuda_cflags
    folders = [source.folder for source in request.sources if source.folder]
    folders += [*request.include_paths, *option_values(flags, "-I", "-isystem", "-iquote", "--include-path")]
    named = option_values(flags, "-include", "--pre-include")
    named += [value.partition("=")[2].strip('"<>') for value in option_values(flags, "-D")]
    named += [name for source in request.sources for name in _DIRECTIVE.findall(source.text)]
    pending, seen = [(name, "/") for name in named], set()
    while pending:
        name, beside = pending.pop()
        for folder in dict.fromkeys([beside, *folders]):
            path = os.path.join(folder, name)
            if not os.path.isfile(path) or (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            with contextlib.suppress(OSError), open(path, "rb") as file:
                data = file.read(_MAX_HEADER_BYTES)
                yield name, hashlib.sha256(data).hexdigest()
                included = _DIRECTIVE.findall(data.decode(errors="surrogateescape"))
                pending += [(other, os.path.dirname(path)) for other in included]


def linked_files(request: Request) -> Iterator[tuple[str, int, int]]:
    """Size and time of the user's own objects and libraries."""
    flags = request.ldflags
    names = [f"lib{name}{end}" for name in option_values(flags, "-l") for end in (".a", ".so")]
    in_folders = [f"{folder}/{name}" for folder in option_values(flags, "-L") for name in names]
    for path in filter(os.path.isabs, [*flags, *in_folders]):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            yield path, status.st_size, status.st_mtime_ns


def option_values(flags: Sequence[str], *options: str) -> list[str]:
    """The values of options written as `-Ix`, `-I=x` or `-I x`."""
    return [
        flag.removeprefix(option).removeprefix("=") or following
        for flag, following in zip(flags, [*flags[1:], ""], strict=False)
        for option in options
        if flag.startswith(option)
    ]


def _cpu_features() -> str:
    found = re.search(r"^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M)
    return found[0] if found else ""
