"""A child process: preprocesses a set of headers once, and writes what each file declares and includes."""

import bisect
import functools
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness.languages.cuda.fast.declarations import LITERAL, WORD, find_declarations, member_words
from harness.languages.cuda.fast.ops import read_operators

MACRO = "#"  # the scope that macros are filed under
_DIRECTIVE = re.compile(r"^#(.*)", re.M)
_MARKER = re.compile(r' \d+ "(.*)"( 1)?')
_INCLUDE = re.compile(r'(include(?:_next)?) ([<"])(.*)[>"]')
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(?:.*\\\n)*.*", re.M)


def main() -> None:
    """Arguments: the file to write, a JSON job, and a preprocessor's command that lacks only its input."""
    target, job, *command = sys.argv[1:]
    headers, optional, folders = (json.loads(job)[key] for key in ("headers", "optional", "folders"))
    probe = Path(f"{target}.cpp")
    for attempt in (headers + optional, headers):
        probe.write_text("".join(f"#include <{header}>\n" for header in attempt))
        done = subprocess.run([*command, str(probe)], capture_output=True)
        if done.returncode == 0:
            Path(target).write_text(json.dumps(scan(done.stdout.decode(errors="replace"), tuple(folders))))
            return
    sys.exit(done.stderr.decode(errors="replace"))


def write_operators() -> None:
    """Arguments: the file to write, and torch's include folder."""
    Path(sys.argv[1]).write_text(json.dumps(read_operators(Path(sys.argv[2]))))


def scan(text: str, folders: tuple[str, ...]) -> dict[str, Any]:
    """`text` is from `-E -dD -dI`. Classes and the macros that are tested are noted only under `folders`."""
    unit = _Unit(text)
    paths = list(unit.files)
    inside = [path.startswith(folders) for path in paths]
    found = find_declarations("".join(unit.code))
    names: dict[str, set[str]] = defaultdict(set)
    for name, files in unit.macros.items():
        if name not in unit.undefined:
            names[name] |= {f"{MACRO}@{file}" for file in files}
    for scope, name, at in found.names:
        names[name].add(f"{scope}@{unit.file_at(at)}")
    namespaces: dict[str, set[int]] = defaultdict(set)
    for scope, name, at in found.namespaces:
        namespaces[f"{scope}::{name}".removeprefix("::")].add(unit.file_at(at))
    classes: dict[str, set[str]] = defaultdict(set)
    for name, bases, body, at in found.classes:
        if inside[unit.file_at(at)]:
            classes[name] |= member_words(body) | {f":{base}" for base in bases}
    words = set(unit.macros)
    for code in unit.code:
        words.update(WORD.findall(code))
    for path, wanted in zip(paths, inside, strict=True):
        if wanted:
            words.update(WORD.findall(" ".join(_CONDITION.findall(Path(path).read_text(errors="replace")))))
    return {
        "files": paths,
        **_index_includes(unit.includes(), inside),
        "names": {name: " ".join(sorted(places)) for name, places in names.items()},
        "namespaces": {name: sorted(files) for name, files in namespaces.items()},
        "redirections": [(*record, unit.file_at(at)) for *record, at in found.redirections],
        "classes": {name: " ".join(sorted(members)) for name, members in classes.items()},
        "words": f" {' '.join(words)} ",
    }


def _index_includes(edges: list[tuple[int, str, int]], inside: list[bool]) -> dict[str, Any]:
    """In the forms that are looked up, since each command would otherwise go through 50,000 of them."""
    includes: list[set[int]] = [set() for _ in inside]
    includers: list[set[int]] = [set() for _ in inside]
    by_name: dict[str, dict[int, None]] = defaultdict(dict)
    for includer, name, included in edges:
        includes[includer].add(included)
        includers[included].add(includer)
        by_name[name][included] = None
    # Headers that can be included alone, as <bits/stl_algo.h> cannot.
    public = {name for includer, name, _ in edges if name and ("/" not in name or inside[includer])}
    return {
        "includes": list(map(sorted, includes)),
        "includers": list(map(sorted, includers)),
        "by_name": {name: list(files) for name, files in by_name.items() if name},
        "public": sorted(public),
    }


class _Unit:
    """Preprocessed text, taken apart into its code and what its directives say."""

    def __init__(self, text: str) -> None:
        self.files: dict[str, int] = {}
        self.code: list[str] = []
        self.macros: dict[str, set[int]] = defaultdict(set)
        self.undefined: set[str] = set()
        self._starts: list[int] = []
        self._owners: list[int] = []
        self._directives: list[tuple[int, str, str, str]] = []
        self._entered: dict[int, int] = {}
        self._read(text)

    def _read(self, text: str) -> None:
        real_path, literal = functools.cache(os.path.realpath), re.compile(LITERAL)
        pieces, file, length = _DIRECTIVE.split(text), 0, 0
        for directive, code in zip(pieces[1::2], pieces[2::2], strict=True):
            if marker := _MARKER.match(directive):
                path = marker[1] if marker[1].startswith("<") else real_path(marker[1])
                file = self.files.setdefault(path, len(self.files))
                if marker[2]:
                    self._entered.setdefault(len(self._directives) - 1, file)
            elif include := _INCLUDE.match(directive):
                self._directives.append((file, include[1], include[2], include[3]))
            elif directive.startswith(("define ", "undef ")):
                action, name = WORD.findall(directive[:200])[:2]
                if action == "define":
                    self.macros[name].add(file)
                    self.undefined.discard(name)
                else:
                    self.undefined.add(name)
            if code and not code.isspace():
                self.code.append(literal.sub('""', code))
                self._starts.append(length)
                self._owners.append(file)
                length += len(self.code[-1])

    def file_at(self, offset: int) -> int:
        return self._owners[bisect.bisect_right(self._starts, offset) - 1]

    def includes(self) -> list[tuple[int, str, int]]:
        """Includer, name as written, included. A guarded file is entered once, but -dI shows every try."""
        paths = list(self.files)
        known: dict[tuple[str, str], int] = {}
        edges = set()
        for number, (file, kind, quote, name) in enumerate(self._directives):
            beside = os.path.normpath(os.path.join(os.path.dirname(paths[file]), name))
            if quote == '"' and beside in self.files:
                edges.add((file, "", self.files[beside]))
                continue
            target = self._entered.get(number, known.get((kind, name)))
            if target is None:
                target = next(
                    (at for at, path in enumerate(paths) if path.endswith(f"/{name}") and at != file), None
                )
            if target is not None:
                known[kind, name] = target
                edges.add((file, name if kind == "include" else "", target))
        return sorted(edges)
