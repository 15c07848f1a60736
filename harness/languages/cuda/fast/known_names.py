"""What the real headers and the stand-in declare, file by file, for one compiler."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import msgspec

INCLUDE = Path(__file__).resolve().parent / "include"
PARTS_FILE = "kg_parts.h"


class Headers:
    """One scan, as scan.py wrote it."""

    def __init__(self, path: Path) -> None:
        data = msgspec.json.decode(path.read_bytes())
        self.files: list[str] = data["files"]
        self.names: dict[str, str] = data["names"]
        self.classes: dict[str, str] = data["classes"]
        self.words: str = data["words"]
        self.namespaces = {name: {self.files[at] for at in ats} for name, ats in data["namespaces"].items()}
        self.redirections = [(*record, self.files[at]) for *record, at in data["redirections"]]
        self.by_name: dict[str, list[int]] = data["by_name"]
        self.public: list[str] = data["public"]
        self._includes: dict[str, list[int]] = dict(zip(self.files, data["includes"], strict=True))
        self._includers: dict[str, list[int]] = dict(zip(self.files, data["includers"], strict=True))

    def included_by(self, file: str) -> set[str]:
        return {self.files[at] for at in self._includes.get(file, ())}

    def including(self, file: str) -> set[str]:
        return {self.files[at] for at in self._includers.get(file, ())}

    def declaring(self, scope: str, name: str) -> set[str]:
        places = (place.partition("@") for place in self.names.get(name, "").split())
        return {self.files[int(file)] for where, _, file in places if where == scope}


@dataclass(frozen=True)
class Meaning:
    """What a name stands for: the files that declare it, and whether it is a namespace."""

    files: frozenset[str]
    namespaces: frozenset[str] = frozenset()


class Side:
    """The real headers, or the stand-in with everything real that it may include."""

    def __init__(self, *scans: Headers, hidden: Set[str] = frozenset()) -> None:
        self._scans, self._hidden = scans, hidden
        self.by_name: dict[str, str] = {}
        for scan in scans:
            for name, files in scan.by_name.items():
                for at in files:
                    if scan.files[at] not in hidden:
                        self.by_name.setdefault(name, scan.files[at])
        self.all_files = {file for scan in scans for file in scan.files} - hidden
        self._edges: dict[str, set[str]] = {}
        self._closures: dict[str, frozenset[str]] = {}

    def closure(self, file: str) -> frozenset[str]:
        if file not in self._closures:
            self._closures[file] = reach([file], self._included_by)
        return self._closures[file]

    def _included_by(self, file: str) -> set[str]:
        if file not in self._edges:
            self._edges[file] = set().union(*(scan.included_by(file) for scan in self._scans)) - self._hidden
        return self._edges[file]

    def files_of(self, headers: Iterable[str]) -> set[str]:
        """The files that including these headers reads."""
        return set().union(*(self.closure(self.by_name[name]) for name in headers if name in self.by_name))

    def look_up(self, scopes: Iterable[str], name: str, files: Set[str]) -> Meaning:
        """Finds `name` in `scopes` and wherever their using-directives lead, among `files`."""
        declaring, namespaces = set(), set()
        for scope in self._visible(scopes, files):
            nested = f"{scope}::{name}".removeprefix("::")
            for scan in self._scans:
                declaring |= scan.declaring(scope, name) & files
                if opening := scan.namespaces.get(nested, set()) & files:
                    declaring |= opening
                    namespaces.add(nested)
            for target, file in self._redirections.get((scope, name), ()):
                if file in files:
                    declaring.add(file)
                    namespaces.add(target)
        return Meaning(frozenset(declaring), frozenset(namespaces))

    def _visible(self, scopes: Iterable[str], files: Set[str]) -> list[str]:
        visible = list(scopes)
        for scope in visible:
            for target, file in self._redirections.get((scope, ""), ()):
                if file in files and target not in visible:
                    visible.append(target)
        return visible

    @functools.cached_property
    def _redirections(self) -> dict[tuple[str, str], list[tuple[str, str]]]:
        found = defaultdict(list)
        for scan in self._scans:
            for scope, alias, written, file in scan.redirections:
                target = next((name for name in _outward(scope, written) if name in scan.namespaces), None)
                if target:
                    found[scope, alias].append((target, file))
        return found


class KnownNames:
    """A real header is heavy if it, or one that it includes, declares what the stand-in replaces."""

    def __init__(self, real: Headers, ours: Headers, torch_folders: Sequence[str]) -> None:
        self._real, self._ours = real, ours
        self._torch_folders = tuple(f"{os.path.realpath(folder)}/" for folder in torch_folders)
        self.real = Side(real)
        self.heavy = self._find_heavy()
        self.ours = Side(ours, real, hidden=self.heavy)
        public = {*real.public, *ours.public}.intersection(self.ours.by_name).difference(entry_headers())
        self._offers = {name for name in public if not name.startswith("kg")} | set(optional_parts())

    def is_torch(self, file: str) -> bool:
        return file.startswith(self._torch_folders)

    def is_ours(self, file: str) -> bool:
        return file.startswith(f"{INCLUDE}/") or os.path.basename(file).startswith("kg_")

    def offering(self, file: str, real_files: Set[str]) -> str | None:
        """The smallest part that brings `file`, and that the stock build reads too unless it is our own."""
        sizes = []
        for name in self._offers:
            part = self.ours.by_name.get(name, "")
            allowed = self.is_ours(part) if self.is_ours(file) else part in real_files
            if allowed and file in (files := self.ours.closure(part)):
                sizes.append((len(files), name))
        return min(sizes)[1] if sizes else None

    def mentions(self, word: str) -> bool:
        """Whether defining this macro could change a header of either side."""
        return f" {word} " in self._real.words or f" {word} " in self._ours.words

    def may_have_member(self, owner: str, member: str) -> bool:
        """Whether a real class of that name, or a base of it, may declare `member`."""
        if owner not in self._real.classes:
            return True
        family = [owner]
        for name in family:
            words = self._real.classes.get(name, "").split()
            if member in words:
                return True
            family += [word[1:] for word in words if word[0] == ":" and word[1:] not in family]
        return False

    def _find_heavy(self) -> frozenset[str]:
        replaced = {self.real.by_name[name] for name in entry_headers() if name in self.real.by_name}
        own = {str(at) for at, file in enumerate(self._ours.files) if self.is_ours(file)}
        for name, places in self._ours.names.items():
            for scope, _, file in (place.partition("@") for place in places.split()):
                if file in own:
                    replaced |= set(filter(self.is_torch, self._real.declaring(scope, name)))
        return reach(replaced, self._real.including) - set(self._ours.files)


@functools.cache
def entry_headers() -> list[str]:
    """The headers that the stand-in replaces."""
    names = (str(path.relative_to(INCLUDE)) for path in INCLUDE.rglob("*") if path.is_file())
    return sorted(name for name in names if "/" in name and not name.startswith("kg/"))


@functools.cache
def optional_parts() -> list[str]:
    """The stand-in's files that none of its other files includes."""
    text = "".join(path.read_text() for path in INCLUDE.rglob("*") if path.is_file())
    names = sorted(path.name for path in INCLUDE.glob("kg/*.h"))
    return [f"kg/{name}" for name in names if not re.search(rf'[/"]{name}[">]', text)]


def reach(starts: Iterable[str], edges: Callable[[str], set[str]]) -> frozenset[str]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        fresh = edges(pending.pop()) - seen
        seen |= fresh
        pending += fresh
    return frozenset(seen)


def _outward(scope: str, written: str) -> Iterator[str]:
    """What a namespace's name may mean when it is written in `scope`."""
    enclosing = scope.split("::") if scope and not written.startswith("::") else []
    for depth in range(len(enclosing), -1, -1):
        yield "::".join([*enclosing[:depth], written.removeprefix("::")])
