"""Finds what preprocessed C++ declares at namespace scope. It reads declarators and skips every body."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

LITERAL = (
    r'R"(?P<fence>\w*)\((?s:.*?)\)(?P=fence)"|"(?>(?:[^"\\\n]|\\(?s:.))*)"'
    r"|(?<![0-9A-Fa-f])'(?>(?:[^'\\\n]|\\.)+)'"  # a quote after a digit separates digits
)
WORD = re.compile(r"\b[A-Za-z_]\w*")


def _group(opening: str, closing: str) -> str:
    plain = f"[^{opening}{closing}]++"
    pattern = f"{opening}(?>(?:{plain})*){closing}"
    for _ in range(40):
        pattern = f"{opening}(?>(?:{plain}|{pattern})*){closing}"
    return pattern


PARENS, BRACES = _group(r"\(", r"\)"), _group(r"\{", r"\}")
_TOKEN = re.compile(
    rf"""(?P<open>(?:inline\s+)?namespace\b[^;{{=]*\{{|extern\s*""\s*\{{)
    |(?P<noise>(?:__attribute__|__declspec|alignas|__asm__|__asm|asm|noexcept|throw|explicit)\s*{PARENS}
        |\[\[.*?\]\]|(?:__extension__|final|noexcept)\b)
    |(?P<opaque>operator\b\s*(?:\(\)|""\s*\w+|[^\w\s(]+|new|delete)?|(?:decltype|__typeof__|__typeof)\s*{PARENS})
    |\w+|::|->|<<|<=|==|!=|{PARENS}|{BRACES}|\[[^\]]*\]|[<>;=,:}}]""",
    re.X,
)
_NESTED = re.compile(f"{PARENS}|{BRACES}")
_POINTER = re.compile(r"\(\s*[*&]\s*(\w+)")
_ENUMERATOR = re.compile(r"(?:^|,)\s*([A-Za-z_]\w*)")
_CLASS_KEYS = frozenset(("class", "struct", "union", "enum"))
_KEYWORDS = _CLASS_KEYS | set(
    WORD.findall(
        "auto bool char const constexpr double extern float inline int long mutable override requires short "
        "signed sizeof static static_assert template try typedef typename unsigned using void volatile"
    )
)


@dataclass
class Declarations:
    """Each record ends with its offset in the code. A scope is written `a::b`, the global one as ``."""

    names: list[tuple[str, str, int]] = field(default_factory=list)  # scope, name
    namespaces: list[tuple[str, str, int]] = field(default_factory=list)  # scope, name
    # Scope, the alias or `` for a using-directive, and the namespace as written.
    redirections: list[tuple[str, str, str, int]] = field(default_factory=list)
    classes: list[tuple[str, list[str], str, int]] = field(default_factory=list)  # name, bases, body


def find_declarations(code: str) -> Declarations:
    """`code` has no directives, comments or text in literals. Inline namespaces count as their parent."""
    found, scopes, angles = Declarations(), [""], 0
    statement: list[str] = []
    for match in _TOKEN.finditer(code):
        kind, token = match.lastgroup, match[0]
        if kind == "open":
            scopes.append(_open(token, scopes[-1], match.start(), found))
            statement, angles = [], 0
        elif kind == "noise":
            continue
        elif token == "}":
            scopes[1:] = scopes[1:-1]
        elif token == ";" or (token[0] == "{" and not _goes_on(statement)):
            if statement:
                _record(statement, scopes[-1], match.start(), found)
            statement, angles = [], 0
        elif token == "<":
            angles += 1
        elif token == ">":
            angles = max(angles - 1, 0)
            if not angles:
                statement.append("<>")
        elif not angles:
            statement.append("?" if kind == "opaque" else token)
    return found


def member_words(body: str) -> set[str]:
    """The members of a class, and some names of types besides."""
    return set(WORD.findall(_NESTED.sub(" ", body[1:-1])))


def _open(token: str, scope: str, at: int, found: Declarations) -> str:
    if token.startswith("namespace"):
        for name in WORD.findall(_NESTED.sub("", token).partition("inline ")[0])[1:]:
            if name != "__attribute__":
                found.namespaces.append((scope, name, at))
                scope = f"{scope}::{name}".removeprefix("::")
    return scope


def _goes_on(statement: list[str]) -> bool:
    """Whether braces here are a class's body or an initializer, which a semicolon must follow."""
    if "=" in statement:
        return True
    return not _CLASS_KEYS.isdisjoint(statement) and not any(token[0] == "(" for token in statement)


def _record(tokens: list[str], scope: str, at: int, found: Declarations) -> None:
    while tokens[:2] == ["template", "<>"]:
        tokens = tokens[2:]
    if tokens[:2] == ["using", "namespace"]:
        found.redirections.append((scope, "", "".join(tokens[2:]), at))
    elif tokens[:1] == ["namespace"] and tokens[2:3] == ["="]:
        found.redirections.append((scope, tokens[1], "".join(tokens[3:]), at))
    elif tokens[:1] == ["using"]:
        found.names.append((scope, tokens[1] if "=" in tokens else tokens[-1], at))
    elif tokens and tokens[0] not in (",", "template") and tokens[:2] != ["extern", "template"]:
        if len(tokens) == 2 and tokens[0] in _CLASS_KEYS and scope.startswith("std"):
            return  # the header that defines it is the one to find
        body = next((place for place, token in enumerate(tokens) if token[0] == "{"), None)
        if body is not None and "=" not in tokens[:body]:
            found.names += [(scope, name, at) for name in _class(tokens[:body], tokens[body], at, found)]
            tokens = tokens[body:]
        found.names += [(scope, name, at) for name in _declarators(tokens)]


def _class(head: list[str], body: str, at: int, found: Declarations) -> Iterator[str]:
    colon = head.index(":") if ":" in head else len(head)
    if _is_new_name(head, colon - 1):
        found.classes.append(
            (head[colon - 1], [word for word in head[colon:] if word.isidentifier()], body, at)
        )
        yield head[colon - 1]
    if "enum" in head and "class" not in head and "struct" not in head:
        yield from _ENUMERATOR.findall(_NESTED.sub("", body[1:-1]))


def _declarators(tokens: list[str]) -> Iterator[str]:
    named = False
    for place, token in enumerate([*tokens, ","]):
        if not named and token[0] in "([=,":
            named = True
            if pointer := _POINTER.match(token):
                yield pointer[1]
            elif place > 1 and _is_new_name(tokens, place - 1):
                yield tokens[place - 1]
            if token[0] == "(":
                return
        named = named and token != ","


def _is_new_name(tokens: list[str], place: int) -> bool:
    return tokens[place].isidentifier() and tokens[place] not in _KEYWORDS and tokens[place - 1] != "::"
