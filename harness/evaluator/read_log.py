"""Finds out which files a worker or a judge has read: from its audit events, and from inotify."""

import contextlib
import os
import re
import time
from pathlib import Path

from harness.core.reads import ABSENT, LOG_NAME, RAN_A_PROGRAM, UNSETTLED, Reads, record
from harness.evaluator.access import is_owners_only
from harness.evaluator.session import Session
from harness.system.guarded_reads import read_text
from harness.system.processes import Child
from harness.system.readable import HINT, Readable, is_below, resolved

_MAX_LOG_BYTES = 4 * 2**20
_MAX_PATHS = 20_000
_HEADERS = (".h", ".hh", ".hpp", ".cuh", ".inl", ".inc", ".c", ".cc", ".cpp", ".cxx", ".cu")
_NOT_NATIVE = (".py", ".pyc", ".md", ".rst")
_END_OF_A_STRING = re.compile(r"""(?<![\w.-])[\w.-]+(?=\\?["'])""")
_CONFINED = f"it is confined, and writes only to tempfile.gettempdir(); {HINT}"


class ReadLog:
    """Opens that inotify sees count from `begin` to `pause`. The child's log is not trusted."""

    def __init__(self, child: Child, readable: Readable, session: Session) -> None:
        self._child = child
        self._readable = readable
        self._own = frozenset(readable.own)
        self._opens = session.opens
        self._ignored = {"/proc", "/sys", "/dev", str(session.scratch), *session.cache.made_here()}
        self._since_ns: int | None = None
        self._mark: int | None = None
        self._offset = 0
        self._opened: set[str] = set()
        self._ran_a_program = False
        self._reads: Reads = {}
        self._named: set[str] = set()  # by the child itself. Any program may have opened the others
        self._refused: list[str] = []
        self._opens.watch(folder for folder in readable.listed if not readable.is_installed(folder))

    def begin(self) -> None:
        self._since_ns = self._since_ns or time.time_ns()
        if self._mark is None:
            self._mark = self._opens.mark()

    def pause(self) -> None:
        if self._mark is not None:
            self._opened.update(self._opens.since(self._mark))
            self._mark = None

    def collect(self, with_headers: bool) -> Reads:
        """All so far. Compilers open headers all the time, so those count only on request."""
        if self._since_ns is None:
            return {}
        logged = self._new_lines()
        self._ran_a_program |= RAN_A_PROGRAM in logged
        self._named |= logged & self._reads.keys()  # inotify may have been first
        logged = {path for path in logged - self._reads.keys() if self._is_of_interest(path)}
        logged = set(sorted(logged)[: max(_MAX_PATHS - len(self._reads), 0)])
        self._named |= logged
        for path in [path for path in logged if not self._readable.allows(path)]:
            logged.remove(path)
            self._note_refusal(path)
        opened = self._opened.union(() if self._mark is None else self._opens.since(self._mark))
        for path in opened - self._reads.keys():
            # Audit events tell exactly who reads a module or prose, but not in another program.
            is_known = path.endswith(_NOT_NATIVE) or (path.endswith(_HEADERS) and not with_headers)
            is_wanted = self._ran_a_program or not is_known
            if is_wanted and is_below(resolved(path) or "/", self._own):
                logged.add(path)
        self._reads |= record(logged, self._since_ns)
        return dict(self._reads)

    def narrowed(self, reads: Reads, file: Path, source: str) -> Reads:
        """Without installed files, and those that an editor is likelier to have opened than the child.

        That is so unless it has listed their folder, or `source` or a file that it read hints at them.
        """
        own = {
            path for path, seen in reads.items() if seen == ABSENT or not self._readable.is_installed(path)
        }
        named = own & self._named
        if doubtful := own - named:
            texts = [source, *(read_text(path, self._readable) or "" for path in named)]
            known, home = set(map(os.path.basename, reads)), os.path.realpath(file.parent)
            other_names = {part for text in texts for part in _END_OF_A_STRING.findall(text)} - known
            near = {os.path.dirname(path) for path in named if reads[path] != ABSENT}

            def is_likely(path: str) -> bool:
                folder = os.path.dirname(path)
                is_near = folder in near or is_below(folder, [home]) or _has_folder(texts, folder)
                return folder in named or (is_near and _is_in(texts, path, other_names))

            named |= set(filter(is_likely, doubtful))
        return {path: seen for path, seen in reads.items() if path in named}

    def explain(self, message: str) -> str:
        """`message`, and what to do if it comes from a refusal."""
        self.collect(with_headers=False)
        if self._readable.everything or HINT in message:
            return message
        for path in self._refused:
            module = os.path.basename(path).removesuffix(".py")
            if path in message or f"No module named '{module}'" in message:
                why = ", since only its owner may" if is_owners_only(path) else ""
                return f"{message}; it may not read {path}{why}; {HINT}"
        is_refusal = "Permission denied" in message or "Operation not permitted" in message
        return f"{message}; {_CONFINED}" if is_refusal else message

    def _note_refusal(self, path: str) -> None:
        """With other settings it may be readable, so such a row is never up to date."""
        if os.path.lexists(path):
            self._refused.append(path)
        self._reads[path] = UNSETTLED if os.path.lexists(path) else ABSENT

    def _is_of_interest(self, path: str) -> bool:
        if not path.startswith("/") or len(path) > 4096:
            return False
        real = resolved(path)
        return real is not None and (is_below(real, self._own) or not is_below(real, self._ignored))

    def _new_lines(self) -> set[str]:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(OSError), contextlib.ExitStack() as exits:
            exits.callback(os.close, fd := os.open(self._child.folder / LOG_NAME, flags))
            whole, separator, _ = os.pread(fd, _MAX_LOG_BYTES - self._offset, self._offset).rpartition(b"\0")
            self._offset += len(whole + separator)
            return set(os.fsdecode(whole).split("\0"))
        return set()


def _has_folder(texts: list[str], folder: str) -> bool:
    part = re.compile(rf"""["'/]{re.escape(os.path.basename(folder))}["'/]""")
    return any(map(part.search, texts))


def _is_in(texts: list[str], path: str, other_names: set[str]) -> bool:
    """Its name, or its ending in one of `other_names`, which may be patterns or links."""
    name, ending = os.path.basename(path), os.path.splitext(path)[1]
    has_ending = bool(ending) and any(each.endswith(ending) for each in other_names)
    return has_ending or any(name in text for text in texts)
