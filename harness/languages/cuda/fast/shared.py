"""What all fast builds share, made once for each torch and toolchain: the runtime and the list of names."""

import glob
import json
import os
import re
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from harness.core.errors import MachineError
from harness.core.records import digest
from harness.core.result import Finding
from harness.languages.cuda.diagnose import compile_error
from harness.languages.cuda.entries import Entries, Order
from harness.languages.cuda.fast.known_names import (
    INCLUDE,
    PARTS_FILE,
    Headers,
    KnownNames,
    entry_headers,
    optional_parts,
)
from harness.languages.cuda.fast.ops import operator_headers
from harness.languages.cuda.fast.source import NeedsStock
from harness.languages.cuda.inputs import Software
from harness.languages.cuda.key import build_key
from harness.languages.cuda.recipe import Command, Recipe, compile_command, link_command, torch_libraries
from harness.languages.cuda.request import Request, Source
from harness.languages.cuda.symbols import read_symbols
from harness.system.guarded_reads import only
from harness.system.installed import folders_in
from harness.system.processes import python_command
from harness.system.readable import Readable
from harness.system.toolchain import INCLUDE_VARIABLES, NO_CXX, Toolchain

_HERE = INCLUDE.parent
_TIMEOUT_S = 1800
_RUNTIME = "libkernelgauge_runtime"
_OPERATORS = "operators.json"
_TRY_LOADING = "import ctypes, os, sys, torch; ctypes.CDLL(os.path.abspath(sys.argv[1]), os.RTLD_NOW)"
# What torch's headers include from outside torch, and a machine may keep in a folder of its own.
_MAY_BE_NEEDED = re.compile(r"(Python|pyconfig|stdio|cu(da|blas|sparse|solver|dss)\w*)\.h|crt|nv|vector")


class Shared:
    """The finished entries. `version` changes with anything that could change a fast build's outcome."""

    def __init__(self, runtime: Path, real: Path, ours: Path, torch_folders: list[str]) -> None:
        self.runtime = runtime / f"{_RUNTIME}.so"
        self.entries = (runtime, real, ours)
        self.version = digest([entry.parent.name for entry in self.entries], _texts(_HERE.glob("*.py")))
        self.exported = read_symbols(self.runtime, only(runtime)).defined
        self.operators: dict[str, Any] = msgspec.json.decode((real / _OPERATORS).read_bytes())
        self._known_names = {
            scan.stem: KnownNames(Headers(scan), Headers(ours / scan.name), torch_folders)
            for scan in (real / "cpp.json", real / "cu.json")
            if scan.exists()
        }

    def known_names(self, for_nvcc: bool) -> KnownNames:
        return self._known_names["cu" if for_nvcc else "cpp"]


class SharedBuilder:
    """Thread-safe. The three entries have keys of their own, so that an edit remakes only what it touches."""

    def __init__(
        self,
        toolchain: Toolchain,
        torch: dict[str, Any],
        entries: Entries,
        system: Readable,
    ) -> None:
        self._toolchain = toolchain
        self._torch = torch
        self._entries = entries
        self._system = system
        self._lock = threading.Lock()
        self._shared: Shared | None = None
        self._failure: str | None = None

    def get(self) -> Shared:
        """Blocks until they are made. Raises NeedsStock, now and later, if they cannot be."""
        with self._lock:
            if not self._failure and not self.mark_used():
                try:
                    self._shared = self._make()
                except (NeedsStock, Finding, MachineError, OSError, ValueError) as error:
                    self._shared, self._failure = None, f"the fast path cannot be set up: {error}"
            if not self._shared:
                raise NeedsStock(self._failure)
            return self._shared

    def mark_used(self) -> bool:
        """Called after each fast build too, so the runtime is never older than an entry that links it."""
        shared = self._shared
        return bool(shared and all(map(self._entries.use, shared.entries)))

    def _make(self) -> Shared:
        if not self._toolchain.cxx:
            raise NeedsStock(NO_CXX)
        with ThreadPoolExecutor(1) as pool:
            runtime = pool.submit(self._obtain, self._runtime_recipe(), [])
            real = self._obtain(self._real_recipe(), _texts([_HERE / "ops.py"]))
            ours = self._obtain(self._stand_in_recipe(real), _texts(INCLUDE.rglob("*")))
            return Shared(runtime.result(), real, ours, self._torch["include_paths"])

    def _obtain(self, recipe: Recipe, sources: list[str]) -> Path:
        if recipe.path != "runtime":
            sources = sources + _texts([_HERE / "scan.py", _HERE / "declarations.py"])
        recipe = replace(recipe, env=self._include_variables())
        key = digest(build_key(recipe, self._toolchain, self._torch), sources)
        obtained = self._entries.obtain(Order(f"{recipe.path}-{key}", recipe, _TIMEOUT_S, self._system))
        if obtained.outcome.errors is not None:
            raise NeedsStock(
                f"its {recipe.path} step failed: {compile_error(obtained.outcome.errors, {}, '').message}"
            )
        assert obtained.entry
        return obtained.entry

    def _include_variables(self) -> dict[str, str]:
        """CPATH and its like, without the folders that can neither replace a header nor supply one."""
        software = Software.of(self._toolchain, self._torch).include_folders
        taken = {name for folder in (*software, str(INCLUDE)) for name in _names_in(folder)}

        def matters(folder: str) -> bool:
            return any(name in taken or _MAY_BE_NEEDED.fullmatch(name) for name in _names_in(folder))

        return {
            name: os.pathsep.join(filter(matters, folders_in(os.environ, [name])))
            for name in INCLUDE_VARIABLES
            if name in os.environ
        }

    def _runtime_recipe(self) -> Recipe:
        with_cuda = bool(self._torch["cuda"] and self._toolchain.nvcc)
        paths = [path for path in _HERE.glob("runtime/*.cpp") if with_cuda or "cuda" not in path.name]
        # One line each, so that the objects land in the build folder. The slowest start first.
        paths.sort(key=lambda path: (-path.stat().st_size, path))
        sources = tuple(Source(path.name, f'#include "runtime/{path.name}"\n') for path in paths)
        flags = ("-O1", "-fvisibility-inlines-hidden")
        linking = ("-Wl,--no-as-needed", "-Wl,-Bsymbolic", f"-Wl,-soname,{_RUNTIME}.so")
        request = Request(_RUNTIME, sources, cflags=flags, ldflags=linking, with_cuda=with_cuda)
        compiles = tuple(compile_command(source, request, self._toolchain, self._torch) for source in sources)
        link = link_command(request, self._toolchain, self._torch, torch_libraries(with_cuda))
        load = (sys.executable, "-P", "-c", _TRY_LOADING, link[-1])
        files = {source.name: source.text for source in sources} | _runtime_files()
        return Recipe("runtime", files, (compiles, (link,), (load,)), (link[-1],))

    def _real_recipe(self) -> Recipe:
        scans = self._scans([], entry_headers())
        reading = python_command("harness.languages.cuda.fast.scan:write_operators")
        commands = (*scans.values(), (*reading, _OPERATORS, self._torch["include_paths"][0]))
        return Recipe("names", {}, (commands,), (*scans, _OPERATORS))

    def _stand_in_recipe(self, real: Path) -> Recipe:
        generated = operator_headers(json.loads((real / _OPERATORS).read_bytes()), set()) | {PARTS_FILE: ""}
        scans = self._scans(["generated", str(INCLUDE)], entry_headers() + optional_parts())
        files = {f"generated/{name}": text for name, text in generated.items()}
        return Recipe("stand-in", files, (tuple(scans.values()),), tuple(scans))

    def _scans(self, first: list[str], headers: list[str]) -> dict[str, Command]:
        """One for each compiler, since torch's headers include much more under nvcc."""
        with_cuda = bool(self._toolchain.nvcc)
        request = Request("extension", (), nvcc_flags=tuple(self._torch["nvcc_flags"]), with_cuda=with_cuda)
        headers = [header for header in headers if with_cuda or "cuda" not in header.lower()]
        optional = [
            header for header in headers if header.startswith("ATen/cuda/")
        ]  # they need cuBLAS's headers
        folders = [os.path.realpath(folder) for folder in (*self._torch["include_paths"], *first[1:])]
        job = {
            "headers": [name for name in headers if name not in optional],
            "optional": optional,
            "folders": folders,
        }
        modes = {"cpp": ["-dD", "-dI"]} | ({"cu": ["-x", "cu", "-Xcompiler", "-dD,-dI"]} if with_cuda else {})
        commands = {}
        for kind, flags in modes.items():
            start = compile_command(Source(f"a.{kind}", ""), request, self._toolchain, self._torch, first)[
                :-4
            ]
            scan = (*python_command("harness.languages.cuda.fast.scan:main"), f"{kind}.json", json.dumps(job))
            commands[f"{kind}.json"] = (*scan, *start, "-E", *flags)
        return commands


def _runtime_files() -> dict[str, str]:
    """Copies are compiled, so that the key does not depend on where this package lies."""
    paths = sorted(path for path in _HERE.glob("runtime/*") if path.is_file())
    own = {f"runtime/{path.name}": path.read_text() for path in paths}
    used = sorted(set(re.findall(r'#include "\.\./(include/.*)"', "".join(own.values()))))
    return own | {name: (_HERE / name).read_text() for name in used}


def _names_in(folder: str) -> list[str]:
    return glob.glob("*", root_dir=folder)


def _texts(paths: Iterable[Path]) -> list[str]:
    return [f"{path.name}\n{path.read_text()}" for path in sorted(paths) if path.is_file()]
