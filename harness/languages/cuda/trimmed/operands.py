"""Finds which of torch's classes a program must have before a function can accept its arguments.

It is for calls that do not name the function, such as `a << b`, and so have no braces among the arguments.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from harness.languages.cuda.fast.declarations import PARENS, WORD
from harness.languages.cuda.trimmed.statements import ANGLES, Kind, Statement, split, template_parameters

_FLAT = r"<[\w\s:,]*+>"  # with no `::type` after it, so each class in it is part of the type
_PARAMETER = re.compile(
    rf"\s*+(?P<const>const\s++)?(?P<scope>(?>(?:\w*+::)*))(?P<name>\w++)(?P<arguments>{_FLAT})?"
    r"\s*+(?P<reference>&*+)\s*+\w*+\s*+"
)
_PARENTHESES = re.compile(PARENS)
_UP_TO_A_COMMA = re.compile(rf"((?>(?:[^,<(]++|{ANGLES}|{PARENS}|[<(])+)),?")
_POINTER_ALIAS = re.compile(r"using\s++\w++\s*+=\s*+(?>(?:\w*+::)*)\w+_ptr<(?>(?:\w*+::)*)(\w++)>\s*+;")
_CONVERTS_TO_ANY = re.compile(r"\btemplate\b[^{;]*\boperator\s++(?!new|delete)\w")
_MAY_BE_LEFT_OUT = re.compile(r"=|\.\.\.")
_EXPLICIT = re.compile(r"\bexplicit\b(?!\s*\()")
_INHERITS_CONSTRUCTORS = re.compile(r"using\s[^=;]*+;")


class Operands:
    """`types` are the names that mean a class of torch's wherever they stand. `own` is the user's code."""

    def __init__(self, code: str, statements: Sequence[Statement], types: Set[str], own: str) -> None:
        self._code = code
        self._types = types
        self._converts_to_any = bool(_CONVERTS_TO_ANY.search(own))
        self._by_name: dict[str, list[Statement]] = defaultdict(list)
        for each in statements:
            if each.body or each.kind is Kind.ALIAS:
                self._by_name[each.name].append(each)
        self._known: dict[Statement, set[str]] = {}

    def classes(self, function: Statement) -> list[list[str]]:
        """It may be called once the classes of any one of these lists exist."""
        before, parameters = self._signature(function, function.name or r"operator[^(]++")
        generic = template_parameters(before)
        choices = []
        for parameter in map(_PARAMETER.fullmatch, parameters):
            if parameter and (name := parameter["name"]) in self._types and name not in generic:
                is_deduced = not generic.isdisjoint(WORD.findall(parameter["arguments"] or ""))
                is_written = parameter["reference"] == "&" and not parameter["const"]
                is_exact = is_deduced or (is_written and not self._converts_to_any)
                scope = None if parameter["scope"] else function.namespaces
                nearest = [each for each in self._by_name[name] if each.namespaces == scope]
                definitions = [] if is_exact else nearest or self._by_name[name]
                choices.append({name}.union(*map(self._sources, definitions)))
        return [list(chosen) for chosen in itertools.product(*(each for each in choices if "" not in each))]

    def is_converted_to(self, definition: Statement) -> bool:
        return bool(self._sources(definition) - {definition.name})

    def _sources(self, definition: Statement) -> set[str]:
        """The classes that convert to this one. "" stands for any other type."""
        if self._converts_to_any:
            return {""}
        if definition not in self._known:
            self._known[definition] = set(self._converted_by(definition))
        return self._known[definition]

    def _converted_by(self, definition: Statement) -> Iterator[str]:
        if not definition.body:  # a using-declaration, which brings in a class of any namespace
            for each in self._by_name[definition.name]:
                yield from self._sources(each) if each.body else ()
            return
        generic = template_parameters(self._code[definition.start : definition.body])
        for member in split(self._code, [()], definition.body + 1):
            if _INHERITS_CONSTRUCTORS.match(self._code, member.start):
                yield ""
            before, parameters = self._signature(member, definition.name)
            takes_one = parameters and all(map(_MAY_BE_LEFT_OUT.search, parameters[1:]))
            if takes_one and not _EXPLICIT.search(before):
                first = parameters[0].partition("=")[0]
                yield self._class_in(first, generic | template_parameters(before), definition.name)

    def _class_in(self, text: str, generic: Set[str], own: str) -> str:
        """One that a parameter's type is made of. No second conversion may lead to that type."""
        if not (parameter := _PARAMETER.fullmatch(text)) or (name := parameter["name"]) in generic:
            return ""
        if name == own or name in self._types:
            return name
        aliases = [_POINTER_ALIAS.match(self._code, each.start) for each in self._by_name[name]]
        targets = {alias[1] if alias and alias[1] in self._types else "" for alias in aliases}
        return targets.pop() if len(targets) == 1 else ""

    def _signature(self, each: Statement, name: str) -> tuple[str, list[str]]:
        """The text before the name, which is a pattern, and the parameters after it."""
        text = self._code[each.start : each.end]
        found = re.search(rf"(?<![~\w]){name}\s*+(?:{_FLAT}\s*+)?(?=\()", text.partition("{")[0])
        if not found or not (parameters := _PARENTHESES.match(text, found.end())):
            return "", []
        return text[: found.start()], list(filter(str.strip, _UP_TO_A_COMMA.findall(parameters[0][1:-1])))
