"""Reads --grid against a solution's constants."""

import ast
import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError
from harness.core.text import shown
from harness.formats import axis
from harness.formats.constants import Place, is_plain
from harness.tuning.places import Places

Point = tuple[int, ...]  # for each constant, the position of its value

_FORMS = "Write NAME=64,128,256, NAME=32:512:x2 (first, last, factor) or NAME=1:8:1 (first, last, step)."
_WORDS = {"true": True, "false": False, "none": None}
_KINDS = {
    bool: "true or false",
    int: "whole numbers",
    float: "numbers",
    tuple: "tuples, as in (64,32),(32,64)",
}


class Grid:
    """Every combination of the constants' values."""

    def __init__(
        self, options: Sequence[str], source: str, path: Path, helpers: Mapping[Path, str] = {}
    ) -> None:
        self._path, self._places = path, Places(path, {**helpers, path: source})
        self.axes: dict[str, list[Any]] = {}
        if not options:
            raise UsageError("Nothing is varied. Give --grid NAME=VALUES.", self._choices(path))
        for option in options:
            name, equals, text = (part.strip() for part in option.partition("="))
            if not equals or not text:
                raise UsageError(f"--grid {shown(option)} gives no values.", _FORMS)
            if name in self.axes:
                raise UsageError(f"--grid names {name} twice.", "Give all its values in one option.")
            if why := self._places.why_not(name):
                raise UsageError(f"{path}: {shown(name)} cannot be varied: {why}.", self._choices(path))
            self.axes[name] = _read_values(text, self._places.of(name), f"--grid {name}")
        self.lengths = [len(values) for values in self.axes.values()]
        self.size = math.prod(self.lengths)

    def require_effect(self) -> None:
        """Otherwise its points would be the same code, and noise would pick the winner."""
        for name in (name for name in self.axes if not self._places.is_used(name)):
            hint = "Use it, for example in the kernel's launch, or leave it out of the grid."
            raise UsageError(f"{self._path}: nothing reads {name}, so its value has no effect.", hint)

    def points(self) -> Iterator[Point]:
        return itertools.product(*map(range, self.lengths))

    def values(self, point: Point) -> dict[str, Any]:
        return {name: values[at] for (name, values), at in zip(self.axes.items(), point, strict=True)}

    def label(self, point: Point) -> str:
        """Such as BLOCK=128,WARPS=4."""
        return ",".join(f"{name}={_spell(value)}" for name, value in self.values(point).items())

    def source(self, point: Point) -> str:
        return self.texts(point)[self._path]

    def texts(self, point: Point) -> dict[Path, str]:
        """The solution's, and those of the helpers that hold a constant of the grid."""
        return self._places.texts_with(self.values(point))

    def find(self, values: Mapping[str, Any]) -> Point | None:
        """`values` may have been through JSON."""
        try:
            return tuple(
                list(map(json.dumps, choices)).index(json.dumps(values[name]))
                for name, choices in self.axes.items()
            )
        except (KeyError, TypeError, ValueError):
            return None

    @property
    def own_point(self) -> Point | None:
        """The one with the values that the file has."""
        return self.find({name: self._places.of(name)[0].value for name in self.axes})

    def _choices(self, path: Path) -> str:
        if names := self._places.names:
            return f"The constants of {path.name} are {', '.join(names[:60])}."
        return (
            f"{path.name} has no constants. Write BLOCK = 256 at its top level, "
            "or constexpr int BLOCK = 256; in its inline C++."
        )


def _read_values(text: str, places: list[Place], where: str) -> list[Any]:
    """Numbers come in ascending order, so that neighbours in the grid are alike."""
    strictest = max(places, key=lambda place: place.is_native)
    if strictest.kind is not str and re.fullmatch(r"[\d\s]+:[\d\s:xX]+", text):
        values: list[Any] = axis.read_values(text, where)
    else:
        values = _split(text, as_text=strictest.kind is str)
    if len(values) > axis.MAX_POINTS:
        raise UsageError(f"{where} has more than {axis.MAX_POINTS} values.", "Take larger steps.")
    values = list({repr(value): value for value in (_like(strictest, v, where) for v in values)}.values())
    return sorted(values) if all(map(is_number, values)) else values


def _split(text: str, as_text: bool) -> list[Any]:
    """Python's literals if they all are such, and else words. Quotes let a text hold a comma."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        values = list(ast.literal_eval(f"[{text}]"))
        if values and (not as_text or all(isinstance(value, str) for value in values)):
            return values
    words = [word.strip() for word in text.split(",")]
    return words if as_text else list(map(_word, words))


def _word(word: str) -> Any:
    try:
        return ast.literal_eval(word)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _WORDS.get(word.lower(), word)


def _like(place: Place, value: Any, where: str) -> Any:
    """The value in the constant's own type. C++ would silently cut 0.5 down to a whole number."""
    kind = place.kind
    if is_plain(value):
        if kind is type(None) or type(value) is kind or (value is None and not place.is_native):
            return value
        if kind in (int, float, bool) and isinstance(value, int | float):
            if kind is float or kind(value) == value:
                return kind(value)
            if kind is int and not place.is_native:
                return value
    wanted = _KINDS.get(kind, "numbers, words or tuples")
    raise UsageError(f"{where} cannot be {shown(value)}.", f"Give {wanted}, with commas between them.")


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_spell, value))})"
    is_word = isinstance(value, str) and value.isidentifier() and value.lower() not in _WORDS
    return value if is_word else repr(value)
