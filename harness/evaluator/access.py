"""Which of the user's files a candidate, its compilers and a reference may read."""

import contextlib
import functools
import os
import re
import stat
import tempfile
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path

from harness.core.kernelbench import SAMPLE_FILE
from harness.core.text import MAX_SOURCE_BYTES, decode
from harness.results.run_folder import REPORT, RUN_FILES
from harness.system.paths import cache_root
from harness.system.readable import Readable, is_below, private_paths

MAX_ENTRIES = 20_000  # in the folders below one file, the nearest first
_RESULTS = {*RUN_FILES, REPORT, "eval_results.json", "results"}
_CODE = re.compile(r"\.py(\W.*)?$", re.I)  # an editor's backups too
_SOURCES = (".py", ".so", ".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inl", ".inc")
_WORKSPACE_FOLDERS = ("problems", "solutions", "configs")
_ANSWERS = (".md", ".txt", ".json", ".jsonl", ".ipynb")
# Parsing would take seconds in a folder of thousands of solutions.
_STRING_OR_COMMENT = re.compile(r"""#[^\n]*|(\"{3}|'{3}).*?(?:\1|\Z)|"[^"\n]*"|'[^'\n]*'""", re.S)
_QUOTES_MODEL = re.compile(r'(class|def) +ModelNew *[(:]|"entry_point"\s*:\s*"[^"]+::')
_SETTLED_NS = 2 * 10**9  # two changes within one tick of a file system's clock leave the same time


def beside(path: Path, others: Collection[Path] = ()) -> Readable:
    """The helpers and data in a file's folder and below it. `others` are known to be candidates."""
    return contents(path.parent, others=others)


def modules_of(root: Path | None, others: Collection[Path] = ()) -> Readable:
    """The code in a workspace that can be imported from its root. Its data is not beside any solution."""
    if root is None:
        return Readable()
    return contents(root, others=[*others, *(root / name for name in _WORKSPACE_FOLDERS)], only_code=True)


def contents(
    folder: str | Path,
    follow_links: bool = False,
    others: Collection[Path] = (),
    is_deep: bool = True,
    only_code: bool = False,
) -> Readable:
    """All but hidden and private files, candidates and results.

    Landlock can only grant, so a folder that holds any of those is granted file by file.
    """
    if os.path.isfile(top := os.path.realpath(folder)):  # an archive on the module path
        return Readable(own=(top,))
    withheld = {*private_paths(), str(cache_root()), *map(os.path.realpath, others)}
    # These hold far more than one project, so of their folders only Python packages count.
    is_crowded = is_below(os.path.realpath(Path.home()), [top]) or top in _temporary_folders()
    found: dict[str, tuple[list[str], list[str], bool]] = {}
    pending, room = deque([top]), MAX_ENTRIES
    while pending and room > 0:
        if (current := pending.popleft()) not in found:
            files, folders, is_whole = _sort_out(current, withheld, follow_links, room)
            if only_code:
                room -= len(files)
                files, is_whole = [file for file in files if file.endswith(_SOURCES)], False
            if current == top and is_crowded:
                folders = [each for each in folders if os.path.isfile(f"{each}/__init__.py")]
            found[current] = files, folders, is_whole
            room -= len(files) + len(folders)
            pending += folders if is_deep else []
    whole: set[str] = set()
    for current, (_, folders, is_whole) in reversed(found.items()):
        # Not the top, where results may be written later.
        if is_whole and current != top and whole.issuperset(folders):
            whole.add(current)
    own = [file for current, (files, _, _) in found.items() if current not in whole for file in files]
    own += [each for each in found if each in whole and os.path.dirname(each) not in whole]
    return Readable(own=tuple(own), listed=tuple(found))


def _sort_out(
    folder: str, withheld: Collection[str], follow_links: bool, room: int
) -> tuple[list[str], list[str], bool]:
    """The files and the folders that may be read, and whether that is all that it holds."""
    files: list[str] = []
    folders: list[str] = []
    try:
        changed_ns = os.stat(folder).st_ctime_ns
        is_settled = time.time_ns() - changed_ns > _SETTLED_NS
        names, count = (_plain_names if is_settled else _plain_names.__wrapped__)(folder, changed_ns)
    except OSError:
        return files, folders, False
    for name in names[:room]:
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            if stat.S_ISLNK((status := os.lstat(path)).st_mode) and follow_links:
                status = os.stat(path := os.path.realpath(path))
                if any(
                    _is_ruled_out(part) for part in os.path.relpath(path, folder).split("/") if part != ".."
                ):
                    continue
            if path in withheld or _is_owners_only(path, status):
                continue
            if stat.S_ISDIR(status.st_mode) and not _is_run_or_environment(path):
                folders.append(path)
            elif stat.S_ISREG(status.st_mode) and not _is_candidate(path, status):
                files.append(path)
    return files, folders, len(files) + len(folders) == count


@functools.lru_cache(maxsize=4096)
def _plain_names(folder: str, changed_ns: int) -> tuple[list[str], int]:
    """Those that their name does not rule out, and how many there are in all."""
    names = os.listdir(folder)
    of_a_run = ("logs", "saves") if "run.json" in names else ()
    return sorted(name for name in names if not _is_ruled_out(name) and name not in of_a_run), len(names)


def _is_ruled_out(name: str) -> bool:
    return name[0] == "." or name == "__pycache__" or name in _RESULTS or bool(SAMPLE_FILE.match(name))


def _is_run_or_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in ("run.json", "pyvenv.cfg", "conda-meta"))


def is_owners_only(path: str) -> bool:
    with contextlib.suppress(OSError):
        return _is_owners_only(path, os.stat(path))
    return False


def _is_owners_only(path: str, status: os.stat_result) -> bool:
    """As keys and tokens are. It says nothing where all new files are so, as safetensors makes its own."""
    return not status.st_mode & 0o044 and _new_files_are_shared() and not path.endswith(".safetensors")


def _is_candidate(path: str, status: os.stat_result) -> bool:
    """As discovery would take it: a name that starts with _ is a helper's."""
    name = os.path.basename(path)
    if name[0] == "_" or not (_CODE.search(name) or name.lower().endswith(_ANSWERS)):
        return False
    return _defines_model(path, status.st_ino, status.st_size, status.st_ctime_ns)


def binds(name: str, code: str) -> bool:
    pattern = rf"^[ \t]*((class|def)[ \t]+{name}\b|{name}[ \t]*[:=]|from[ \t][^#\n]*\b{name}\b)"
    return name in code and bool(re.search(pattern, _STRING_OR_COMMENT.sub("", code), re.M))


@functools.lru_cache(maxsize=2**17)
def _defines_model(path: str, *identity: int) -> bool:
    with open(path, "rb") as file:
        text = decode(file.read(MAX_SOURCE_BYTES))
    if not _CODE.search(path):
        return bool(_QUOTES_MODEL.search(text))
    # Elsewhere, a Model is a reference or a part of the user's own package.
    is_in_solutions = Path(path).parent.parent.name == "solutions"
    return (
        binds("ModelNew", text) or binds("custom_kernel", text) or (is_in_solutions and binds("Model", text))
    )


@functools.cache
def _new_files_are_shared() -> bool:
    umask = re.search(r"^Umask:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"), re.M)
    return bool(umask and ~int(umask[1], 8) & 0o044)


def _temporary_folders() -> set[str]:
    return set(map(os.path.realpath, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")))
