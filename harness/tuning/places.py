"""Where a constant stands among a solution and its helpers, and whether varying it would have an effect."""

import contextlib
import re
import symtable
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError
from harness.formats.constants import Constants, Place, names_in_flags

_READS_ANY_NAME = {"globals", "locals", "vars", "eval", "exec"}
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


class Places:
    """`texts` has the solution at `path`, and its helpers."""

    def __init__(self, path: Path, texts: Mapping[Path, str]) -> None:
        self._path, self._texts = path, texts
        given = {name for text in texts.values() for name in names_in_flags(text)}
        try:
            self._files = {path: Constants(texts[path], given)}
        except _UNREADABLE as error:
            raise UsageError(f"{path} cannot be read as Python: {error}.", "Correct it first.") from None
        for helper in (each for each in texts if each != path):
            with contextlib.suppress(*_UNREADABLE):  # if it is used, the points will say so
                self._files[helper] = Constants(texts[helper], given, is_python=helper.suffix == ".py")

    @property
    def names(self) -> list[str]:
        found = dict.fromkeys(name for each in self._files.values() for name in each.places)
        return [name for name in found if not self.why_not(name)]

    def of(self, name: str) -> list[Place]:
        return [place for path in self._holders(name) for place in self._files[path].places.get(name, ())]

    def why_not(self, name: str) -> str | None:
        holders = self._holders(name)
        if not holders:
            return "it is no constant with a value written out"
        for path in holders:
            if why := self._files[path].unclear.get(name):
                return why if path == self._path else f"in {self._shown(path)}, {why}"
        if len({place.value for place in self.of(name)}) > 1:
            return f"{' and '.join(map(self._shown, holders))} give it different values; rename one"
        return None

    def is_used(self, name: str) -> bool:
        """A Triton kernel's parameter of the same name is no use of it."""
        if any(place.is_native for place in self.of(name)):
            return True
        holders, word = self._holders(name), re.compile(rf"\b{name}\b")
        if holders != [self._path] and any(
            word.search(t) for p, t in self._texts.items() if p not in holders
        ):
            return True  # another file may import it
        return any(_globals_read(self._texts[path]) & {name, *_READS_ANY_NAME} for path in holders)

    def texts_with(self, values: Mapping[str, Any]) -> dict[Path, str]:
        """The solution's, and that of each helper that holds one of these constants."""
        by_file: dict[Path, dict[str, Any]] = {self._path: {}}
        for name, value in values.items():
            for path in self._holders(name):
                by_file.setdefault(path, {})[name] = value
        return {path: self._files[path].source_with(own) for path, own in by_file.items()}

    def _shown(self, path: Path) -> str:
        return str(path.relative_to(self._path.parent))

    def _holders(self, name: str) -> list[Path]:
        """A Python module has its own names, so there another value shows another constant."""
        own = self._files[self._path].places.get(name)
        is_apart = own and not re.search(r"\bimport[ \t]*\*", self._texts[self._path])

        def holds(path: Path, constants: Constants) -> bool:
            places = constants.places.get(name, [])
            if own and is_apart and path.suffix == ".py":
                return any(place.is_native or place.value == own[0].value for place in places)
            return bool(places) or name in constants.unclear

        return [path for path, constants in self._files.items() if holds(path, constants)]


def _globals_read(source: str) -> set[str]:
    try:
        tables = [top := symtable.symtable(source, "", "exec")]
    except _UNREADABLE:
        return _READS_ANY_NAME  # the points will say what is wrong
    for table in tables:  # it grows by each table's children
        tables += table.get_children()
    return {
        symbol.get_name()
        for table in tables
        for symbol in table.get_symbols()
        # `BLOCK = BLOCK` in a class reads the module's.
        if symbol.is_referenced()
        and (table is top or symbol.is_global() or isinstance(table, symtable.Class))
    }
