"""Splits preprocessed C++ into the declarations of a namespace or a class, and finds the name of each."""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from harness.languages.cuda.fast.declarations import BRACES, LITERAL, PARENS, WORD


def _angles() -> str:
    shallow = r"\((?>(?:[^()]++|\((?>(?:[^()]++|\([^()]*+\))*)\))*)\)"
    comparison = r"(?<=\s)(?:[<>]=|<<?)[ ](?!class|typename)"
    pattern = "<[^<>()]*+>"
    for _ in range(8):
        pattern = f"<(?>(?:[^<>()]++|{comparison}|{shallow}|{pattern})*)>"
    return pattern


ANGLES = _angles()
# A pragma that is not hidden here belongs to the next declaration, which is then of no known form.
_NOT_CODE = re.compile(rf"""(?=[#"'R])(?:#(?: \d|pragma (?:GCC|nv_diag)).*|{LITERAL})""")
_PIECE = re.compile(
    rf"""(?>(?:\s++|(?:public|protected|private)\s*+:(?!:))*)(?P<start>)
    (?:(?P<open>(?:inline\s++)?namespace\b[^;{{=]*+\{{|extern\s*+\{{)|(?P<close>\}})|(?P<end>\Z)
    |(?P<head>(?>(?:[^;{{}}(]++|{PARENS})*))(?:;|(?P<body>{BRACES})(?P<more>(?=\s*+(?:[,;{{>.(=&|]|:(?!:))))?))""",
    re.X,
)
_NOISE = (
    rf"(?:__attribute__|__attribute|alignas|decltype|__typeof__|__typeof|typeof)\s*+{PARENS}|\[\[[^\]]*+\]\]"
)
_TEMPLATE = rf"(?>(?:template\s*+{ANGLES}\s*+)*)"
_CLASS = re.compile(
    rf"""{_TEMPLATE}(?:class|struct|union|enum\s++(?:class|struct))\b(?>(?:\s++|{_NOISE})*)
    (?>(?:(?P<owner>\w++)\s*+(?:{ANGLES}\s*+)?::\s*+)*)
    (?P<name>\w++)\s*+(?P<arguments>{ANGLES})?\s*+(?:final\s*+)?(?::(?!:)|\Z)""",
    re.X,
)
_FRIEND = re.compile(rf"{_TEMPLATE}friend\s++(?:class|struct)\s++(?>(?:(\w*+)::)*)(\w++)\s*+\Z")
_ALIAS = re.compile(
    rf"""{_TEMPLATE}(?:using|namespace)\s++(\w++)\s*+(?:\[\[[^\]]*+\]\]\s*+)?=|using\s++(?>(?:\w*+::)+)(\w++)\s*+\Z
    |typedef\s(?:[\w\s:*]|{ANGLES})*?\b(\w++)\s*+\Z""",
    re.X,
)
_FUNCTION = re.compile(
    rf"""(?P<type>(?>(?:[\s*&~]++|{_NOISE}|::|(?!operator\b)\w++(?!\s*+(?:{ANGLES}\s*+)?\()|{ANGLES})*))
    (?:operator\b|(?P<name>\w++)\s*+(?:{ANGLES}\s*+)?\((?!\s*+(?:[*&]|[\w:]+::\s*\*)))""",
    re.X,
)
_OWNER = re.compile(rf"\b(\w++)\s*+(?:{ANGLES}\s*+)?::[\s~]*+\Z")
# No code runs to make one of these, and Python's structs are plain C.
_CONSTANT = re.compile(
    rf"""{_TEMPLATE}(?>(?:\s++|static\b|inline\b|{_NOISE})*)(?:constexpr|extern|Py[A-Z]\w++|const(?=\s++std::array<[^(]*+\Z))\s
    (?:[\w\s:*]|{ANGLES})*?\b(\w++)\s*+(?:[=\[]|\Z)""",
    re.X,
)
# `static Registry all(8);` is a variable. One in a header has such a word, and no parameters.
_MAY_BE_A_VARIABLE = re.compile(
    r"(?!template|.*\bconstexpr\b|.*[&*]\s*\Z).*\b(static|inline|thread_local|const)\b", re.S
)
_PARAMETERS = re.compile(r"\s*+(\)|const\b|[\w:]++(\s++[*&]*+|[*&]++\s*+)\w)")
_IS_USED_UNNAMED = re.compile(
    r"[(,]\s*_*(global|constructor|destructor|used)_*\b|\bvirtual\b|\Atemplate\s*+[^<\s]"
)
_TEMPLATE_HEAD = re.compile(_TEMPLATE)
# A class's iterator counts as the class.
_FIRST_ARGUMENT = re.compile(
    r"<\s*(?:const\s+)?(?:\w*::)*?(\w+)(?:::Iterator)?\s*(?:[,>*&]|<[\w\s,.]*>\s*[,>])"
)
# Words that a parenthesis may follow, and that name no function.
_KEYWORD = re.compile(
    r"__\w+|requires|explicit|noexcept|sizeof|void|bool|char|short|int|long|float|double|auto"
)
_OVERRIDES = re.compile(r"\b(override|final)\b")
_HAS_NO_EFFECT = re.compile(r"(enum|typedef|using|static_assert|extern\s++template)\b|\Z")
_NEEDS_A_SEMICOLON = re.compile(r"\b(class|struct|union|enum|typedef)\b|=")


class Kind(enum.Enum):
    CLASS = enum.auto()
    SPECIALIZATION = enum.auto()
    FUNCTION = enum.auto()
    OPERATOR = enum.auto()
    ALIAS = enum.auto()  # or a constant
    FRIEND = enum.auto()  # a class
    INERT = enum.auto()  # it matters only to code that can see its namespace
    OTHER = enum.auto()


class Statement(NamedTuple):
    """`owner` is the word that qualifies the name. `subject` is a specialization's first argument.

    `body` is the offset of a class's opening brace, or 0.
    """

    start: int
    end: int
    namespaces: tuple[str, ...]
    kind: Kind
    name: str
    owner: str
    subject: str
    body: int


class Unreadable(Exception):
    """The text cannot be trimmed safely, as when it does not end where a declaration ends."""


def only_code(text: str) -> str:
    """With spaces in place of literals and line markers, so that offsets hold."""
    return _NOT_CODE.sub(lambda found: " " * len(found[0]), text)


def words_of(code: str) -> set[str]:
    """Splitting first is much quicker on long texts, which repeat themselves."""
    return set(WORD.findall(" ".join(set(code.split()))))


def split(code: str, scopes: list[tuple[str, ...]], at: int = 0) -> Iterator[Statement]:
    """Reads `code`, which is from `only_code`. From the offset `at`, if given, it reads a class's members.

    `scopes` has the namespaces that are open, and is kept up to date.
    """
    in_class = bool(at)
    while (piece := _PIECE.match(code, at)) and piece["end"] is None:
        start, at = piece.start("start"), piece.end()
        if opened := piece["open"]:
            # What an inline namespace holds is found without its name.
            names = WORD.findall(re.split(r"\binline\b|__attribute__|\[\[", opened)[0])[1:]
            scopes.append((*scopes[-1], *names))
        elif piece["close"]:
            if in_class:
                return
            if len(scopes) == 1:
                raise Unreadable
            scopes.pop()
        else:
            head, body = piece["head"], max(piece.start("body"), 0)
            kind, name, owner, subject = _classify(head, bool(body) or in_class)
            is_function = kind in (Kind.FUNCTION, Kind.OPERATOR)
            is_open = not is_function and _NEEDS_A_SEMICOLON.search(head) and not _FUNCTION.match(head)
            while piece["body"] and (is_open or piece["more"] is not None):
                if not (piece := _PIECE.match(code, at)) or piece["head"] is None:
                    kind = Kind.OTHER
                    break
                at = piece.end()
                if piece["head"] and kind in (Kind.CLASS, Kind.SPECIALIZATION):  # struct A {} a;
                    kind = Kind.OTHER
            has_members = kind in (Kind.CLASS, Kind.SPECIALIZATION) and not head.startswith("enum")
            yield Statement(start, at, scopes[-1], kind, name, owner, subject, body if has_members else 0)
    if not piece or in_class:
        raise Unreadable


class _Head(NamedTuple):
    kind: Kind
    name: str = ""
    owner: str = ""
    subject: str = ""


def _classify(head: str, is_no_variable: bool) -> _Head:
    if found := _CLASS.match(head):
        kind = Kind.SPECIALIZATION if found["arguments"] else Kind.CLASS
        return _Head(kind, found["name"], found["owner"] or "", _subject(head, found["arguments"] or ""))
    if found := _ALIAS.match(head):
        return _Head(Kind.ALIAS, "".join(found.groups("")))
    if found := _FRIEND.match(head):
        return _Head(Kind.FRIEND, found[2], found[1] or "")
    if _HAS_NO_EFFECT.match(head):
        return _Head(Kind.INERT)
    if found := _FUNCTION.match(head):
        before = found["type"]
        if not (
            _IS_USED_UNNAMED.search(before)
            or _OVERRIDES.search(head)
            or _KEYWORD.fullmatch(found["name"] or "")
        ):
            qualified = before.rstrip("~ \n").endswith("::") and _OWNER.search(before)
            owner = qualified[1] if qualified else ""
            if not found["name"]:
                return _Head(Kind.OPERATOR, "", owner)
            if is_no_variable or _PARAMETERS.match(head, found.end()) or not _MAY_BE_A_VARIABLE.match(before):
                return _Head(Kind.FUNCTION, found["name"], owner)
    elif found := _CONSTANT.match(head):
        return _Head(Kind.ALIAS, found[1])
    return _Head(Kind.OTHER)


def _subject(head: str, arguments: str) -> str:
    """A template's parameter may be named like a class, and stands for any type."""
    first = _FIRST_ARGUMENT.match(arguments)
    return first[1] if first and first[1] not in template_parameters(head) else ""


def template_parameters(head: str) -> set[str]:
    """And the other words between the angle brackets that a declaration starts with."""
    found = _TEMPLATE_HEAD.match(head)
    return set(WORD.findall(found[0])) if found else set()


def without_name(function: str) -> str:
    found = _FUNCTION.match(function)
    return (
        function[: found.start("name")] + function[found.end("name") :]
        if found and found["name"]
        else function
    )
