"""Puts together what each child of a run may read."""

import contextlib
import os
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path

from harness.core.records import Candidate, Problem
from harness.core.settings import Settings
from harness.evaluator.access import beside, contents, modules_of
from harness.languages import LANGUAGES
from harness.protocol.processes import Interpreter
from harness.system import installed
from harness.system.paths import cache_root
from harness.system.readable import Readable, is_below, private_paths
from harness.system.toolchain import Toolchain

_MOST_WATCHED_FOLDERS = 1000


class Permissions:
    """Thread-safe. `env` is the children's."""

    def __init__(
        self,
        settings: Settings,
        interpreter: Interpreter,
        toolchain: Toolchain,
        env: Mapping[str, str],
        scratch: Path,
    ) -> None:
        programs = [compiler.path for compiler in (toolchain.cxx, toolchain.nvcc) if compiler]
        programs += filter(os.path.isabs, [toolchain.cuda_host_compiler or ""])
        tools = [path for language in LANGUAGES for path in language.tools(env) if os.path.isabs(path)]
        self._software = installed.software(interpreter, programs, env).union(map(os.path.realpath, tools))
        private = [*installed.NOT_SOFTWARE, *private_paths(), cache_root(), Path.home(), scratch]
        self._private = frozenset(os.path.realpath(str(path)) for path in private)
        searched = [*interpreter.searched, *installed.folders_in(env, installed.HEADER_PATHS)]
        self._searched = {folder: self._packages_in(folder) for folder in self._not_installed(searched)}
        self._extra = _granted_by_setting(settings.readable) | Readable(everything=not settings.confine)
        for folder in self._not_installed(installed.folders_in(env, installed.BINARY_PATHS)):
            programs_there = contents(folder, follow_links=True, is_deep=False)
            self._extra |= Readable(installed=programs_there.own)  # not listed: the whole machine opens these
        if bytecode := env.get("PYTHONPYCACHEPREFIX"):
            self._extra |= Readable(installed=(os.path.realpath(bytecode),))
        self.system = self._with_folders([])

    def of_problem(self, problem: Problem) -> Readable:
        files = Readable(own=tuple(map(os.path.realpath, (problem.reference, *problem.data))))
        return self._with_folders([problem.reference]) | files | modules_of(problem.root)

    def of_candidate(
        self, candidate: Candidate, others: Collection[Path], root: Path | None = None
    ) -> Readable:
        """A file of many answers holds other candidates, so it is not among them."""
        reference = candidate.problem.reference
        readable = self._with_folders([reference, candidate.path], others) | _file(reference)
        for each in {root, candidate.problem.root}:  # they differ on a cluster's node
            readable |= modules_of(each, others)
        return readable | _file(candidate.path) if candidate.offset is None else readable

    def _with_folders(self, files: list[Path], others: Collection[Path] = ()) -> Readable:
        """Folders are looked at anew each time, since a long run sees files come and go."""
        one_a_folder = {os.path.realpath(file.parent): file for file in files}
        # A run inside an installation is sorted out as any other.
        inside = {folder for folder in one_a_folder if is_below(folder, self._software)}
        readable = installed.without(self._software, self._private | inside) | self._extra
        for folder, packages in self._searched.items():
            readable |= contents(folder, follow_links=True, others=[*others, *packages])
        for file in one_a_folder.values():
            readable |= beside(file, others)
        return readable

    def _packages_in(self, folder: str) -> list[Path]:
        """Those that pip has put there are granted already, and may have thousands of files to walk."""
        there = (Path(each) for each in self._software if os.path.dirname(each) == folder)
        return [each for each in there if not (each / "__init__.py").is_symlink()]

    def _not_installed(self, folders: list[str]) -> list[str]:
        software = installed.without(self._software, self._private)
        real = dict.fromkeys(map(os.path.realpath, folders))
        return [folder for folder in real if not software.is_installed(folder)]


def identify(readable: Readable) -> object:
    """Landlock grants a file and not its name. A process serves on only while this stays the same."""
    inodes = {}
    for path in readable.own:
        with contextlib.suppress(OSError):
            inodes[path] = os.stat(path).st_ino
    return readable.installed, inodes


def _file(path: Path) -> Readable:
    return Readable(own=(os.path.realpath(path),))


def _granted_by_setting(paths: list[str]) -> Readable:
    """Whole, hidden files included. Their folders are listed so that opens in them are seen."""
    real = tuple(map(os.path.realpath, paths))
    folders = (folder for path in real for folder, _, _ in os.walk(path))
    return Readable(own=real, listed=tuple(islice(folders, _MOST_WATCHED_FOLDERS)))
