"""Finds a solution's constants, and gives its text with other values. No line moves."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from harness.core.text import syntax_tree
from harness.formats.outline import Outline, blank_native_comments

_NUMBER = r"0[xX][\da-fA-F]{1,16}|[-+]?(?:\d{1,18}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,2})?"
_SUM = r"[\d(][\d ()<>*+-]{0,60}[\d)]"
_VALUE = rf"(?:(?P<value>true|false|{_NUMBER})[uUlLfF]{{0,3}}|(?P<sum>{_SUM}))"
_END = r"""(?=[ \t]*(?:$|\\n|["']))"""
_FLAG = r"(?<![\w-])-D[ \t]*(?P<name>\w+)="
_DEFINE = re.compile(rf"#[ \t]*define[ \t]+(?P<name>\w+)[ \t]+(?P<open>\()?{_VALUE}(?(open)\)){_END}", re.M)
_IN_FLAG = re.compile(rf"""{_FLAG}{_VALUE}(?=[\s"'])""")
# Brackets must pair up, so the default of a parameter is none.
_DECLARATION = re.compile(
    r"\bconst(?:expr)?(?:[ \t]+[\w:]+){1,4}[ \t]+(?=\w+[ \t]*=)((?:[^;()<>]|<<|>>|\([^;()]*\)){1,500};)"
)
_DECLARED = re.compile(rf"(?<![\w.])(?P<name>\w+)[ \t]*=[ \t]*{_VALUE}[ \t]*[,;]")
_GUARD = re.compile(r"#[ \t]*(?:ifndef[ \t]+|if[ \t]*![ \t]*defined[ \t(]+)(\w+)")
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)


@dataclass(frozen=True)
class Place:
    """Where the text gives a constant its value. `value` is None for arithmetic, such as 1 << 10."""

    start: int
    end: int
    value: Any
    kind: type
    is_native: bool = False


class Constants:
    """Those of the Python module, and those of the C++ and CUDA in its strings. Raises SyntaxError.

    A name may stand in several places, as when Python and CUDA each need the size of a block.
    `unclear` says why a name that looks like a constant cannot be varied. The compiler is `given` some
    names with -D, so that their defaults under #ifndef count for nothing.
    """

    def __init__(self, source: str, given: Collection[str] = (), is_python: bool = True) -> None:
        self._source, self._overridden = source, set(given).intersection(_GUARD.findall(source))
        self._lines = source.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines)]
        python = source if is_python else ""
        tree, found = syntax_tree(python), defaultdict(list)
        in_python = list(self._in_python(tree))
        spans = map(self._span, _strings(tree)) if is_python else [(0, len(source))]
        for name, place in (*in_python, *(each for span in spans for each in self._in_native(*span))):
            found[name].append(place)
        bindings = Counter(Outline(python).top_level_bindings)
        self.unclear = {
            name: "the file gives it different values in different places"
            for name, places in found.items()
            if len({place.value for place in places}) > 1
        } | {name: "the file assigns it more than once" for name, _ in in_python if bindings[name] > 1}
        self.places: dict[str, list[Place]] = {
            name: places for name, places in found.items() if name not in self.unclear
        }

    def source_with(self, values: Mapping[str, Any]) -> str:
        source = self._source
        changes = [(place, value) for name, value in values.items() for place in self.places[name]]
        for place, value in sorted(changes, key=lambda change: -change[0].start):
            text = repr(value).lower() if place.is_native else repr(value)
            if breaks := source.count("\n", place.start, place.end):
                text = "(" + text + "\n" * breaks + ")"
            source = source[: place.start] + text + source[place.end :]
        return source

    def _in_python(self, tree: ast.Module) -> Iterator[tuple[str, Place]]:
        for statement in tree.body:
            match statement:
                case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                    for name, node in _pairs(target, value):
                        if literal := _literal(node):
                            yield name, Place(*self._span(node), *literal)

    def _in_native(self, start: int, end: int) -> Iterator[tuple[str, Place]]:
        """Searches a string as it is written, so that each value is found where it stands."""
        code = blank_native_comments(self._source[start:end])
        defined = (each for each in _DEFINE.finditer(code) if each["name"] not in self._overridden)
        declared = (
            each for at in _DECLARATION.finditer(code) for each in _DECLARED.finditer(code, *at.span(1))
        )
        for found in (*defined, *_IN_FLAG.finditer(code), *declared):
            value = None if found["sum"] else _native_value(found["value"])
            if value is not None or (found["sum"] and found["sum"].count("(") == found["sum"].count(")")):
                first, last = (start + at for at in found.span("sum" if value is None else "value"))
                yield found["name"], Place(first, last, value, int if value is None else type(value), True)

    def _span(self, node: ast.expr) -> tuple[int, int]:
        def offset(line: int, byte: int) -> int:
            return self._starts[line - 1] + len(self._lines[line - 1].encode()[:byte].decode())

        assert node.end_lineno and node.end_col_offset is not None
        return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)


def names_in_flags(text: str) -> list[str]:
    return re.findall(_FLAG, text)


def is_plain(value: Any) -> bool:
    """Whether a constant can have this value. Text of several lines is source code."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return "\n" not in value
    return value is None or (isinstance(value, int | float) and abs(value) < 1e300)


def _pairs(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr]]:
    match target, value:
        case ast.Name(), ast.Call(
            func=ast.Name(id="constexpr") | ast.Attribute(attr="constexpr"), args=[inner]
        ):
            yield from _pairs(target, inner)
        case ast.Name(id=name), ast.expr() as node:
            yield name, node
        case ast.Tuple(elts=names), ast.Tuple(elts=values) if len(names) == len(values):
            for pair in zip(names, values, strict=True):
                yield from _pairs(*pair)


def _literal(node: ast.expr) -> tuple[Any, type] | None:
    """Its value and type. Arithmetic is not carried out, since 9**9**9 would never end."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        parts = list(ast.walk(node))
        numbers = (type(part.value) in (int, float) for part in parts if isinstance(part, ast.Constant))
        return (None, int) if all(isinstance(part, _ARITHMETIC) for part in parts) and all(numbers) else None
    return (value, type(value)) if is_plain(value) else None


def _strings(tree: ast.Module) -> Iterator[ast.expr]:
    """Without docstrings. An f-string comes whole, since Python 3.11 does not know where its parts are."""
    pending: list[ast.AST] = [tree]
    for node in pending:  # it grows by each node's children
        match node:
            case ast.JoinedStr() | ast.Constant(value=str()):
                yield node
            case ast.Expr(value=ast.Constant()):
                pass
            case _:
                pending += ast.iter_child_nodes(node)


def _native_value(text: str) -> bool | int | float | None:
    """None for an octal number."""
    try:
        value: bool | int | float = ast.literal_eval(text.capitalize())
    except SyntaxError:
        return None
    return value
