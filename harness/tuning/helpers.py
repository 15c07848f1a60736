"""Gives a point its own copies of the helpers in which it changes a constant.

The copies have other names, so that a winner can be saved beside the originals just as it was judged.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.text import read_source
from harness.evaluator.access import beside
from harness.formats.helpers import helpers_of

_CODE = (".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inl", ".inc")
_QUOTED_FILE = re.compile(r"""(?<=["'</])[\w.+-]+\.\w+(?=["'>])""")
_IMPORT = re.compile(r"^([ \t]*import[ \t]+)([\w., \t]*\w)", re.M)


class Helpers:
    """The files in a solution's folder and below it that it uses. `texts` has it, and those that are code."""

    def __init__(self, path: Path, source: str) -> None:
        self._path, self._folder = path, path.parent
        self.texts = {path: source}
        readable = sorted(set(self._readable()) - {path})
        found = sorted(set(helpers_of(path, source)).intersection(readable))
        used = [path]
        while found := found or self._named([each for each in readable if each not in used]):
            for file in (each for each in found if each.suffix in _CODE):
                with contextlib.suppress(UsageError):
                    self.texts[file] = read_source(file)
            used, found = used + found, []
        tops = set(map(self._top, used))
        self._files = [each for each in readable if self._top(each) in tops]

    def renamed(self, changed: Mapping[Path, str], suffix: str) -> dict[Path, str | Path]:
        """The solution, its `changed` helpers and those that lead to them, by their new relative paths.

        Each has its text, or the file that it is a copy of. A folder is copied whole. The solution is last.
        """
        texts, tops = {**self.texts, **changed}, self._tops(changed)
        files: dict[Path, str | Path] = {}
        for file in (each for each in self._files if self._top(each) in tops):
            top, *rest = file.relative_to(self._folder).parts
            files[Path(_new_name(top, suffix), *rest)] = (
                _with_names(texts[file], tops, suffix) if file in texts else file
            )
        return files | {Path(f"{self._path.stem}{suffix}.py"): _with_names(texts[self._path], tops, suffix)}

    def others(self, changed: Mapping[Path, str]) -> dict[Path, str | Path]:
        """Those that `renamed` leaves out."""
        tops = self._tops(changed)
        kept = (each for each in self._files if self._top(each) not in tops)
        return {each.relative_to(self._folder): self.texts.get(each, each) for each in kept}

    def _named(self, files: list[Path]) -> list[Path]:
        """Data, and headers on an include path. Some text must name their folder too."""
        text = "\n".join(self.texts.values())
        names = set(_QUOTED_FILE.findall(text))
        return [
            each for each in files if each.name in names and _with_names(text, {self._top(each)}, "_") != text
        ]

    def _tops(self, changed: Mapping[Path, str]) -> set[str]:
        helpers = {file: text for file, text in self.texts.items() if file != self._path}
        tops = {self._top(file) for file in changed if file in helpers}
        while (
            more := {self._top(f) for f, text in helpers.items() if _with_names(text, tops, "_") != text}
            - tops
        ):
            tops |= more
        return tops

    def _top(self, file: Path) -> str:
        return file.relative_to(self._folder).parts[0]

    def _readable(self) -> Iterator[Path]:
        """As for a worker, so neither other solutions nor results."""
        real = os.path.realpath(self._folder)
        for each in map(Path, beside(self._path).own):
            files = filter(Path.is_file, each.rglob("*")) if each.is_dir() else [each]
            yield from (self._folder / file.relative_to(real) for file in files)


def _new_name(name: str, suffix: str) -> str:
    stem, ending = os.path.splitext(name)
    return stem + suffix + ending


def _with_names(text: str, tops: set[str], suffix: str) -> str:
    """With the new names in its paths, includes and imports. No line moves."""
    modules = {top.removesuffix(".py") for top in tops}

    def imported(item: str) -> str:
        module, _, alias = " ".join(item.split()).partition(" as ")
        top, dot, rest = module.partition(".")
        if top not in modules:
            return item
        new = f"{top}{suffix}{dot}{rest}"
        if alias:
            return f"{new} as {alias}"
        return f"{new}, {top}{suffix} as {top}" if rest else f"{new} as {top}"

    for top in tops:
        path = rf"""(["'</]|-I){re.escape(top)}(?=["'>/])"""
        text = re.sub(path, r"\g<1>" + _new_name(top, suffix).replace("\\", r"\\"), text)
    for module in modules:
        text = re.sub(
            rf"""((?:\bfrom[ \t]+|import_module\(["']){re.escape(module)})\b""", rf"\1{suffix}", text
        )
    return _IMPORT.sub(lambda found: found[1] + ",".join(map(imported, found[2].split(","))), text)
