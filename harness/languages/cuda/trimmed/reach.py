"""Finds the declarations of torch's that a source cannot reach, directly or through other declarations.

Code that stays gives *mentions*, and a declaration stays once the mentions that it needs are there:

- `name` for each word, and `name(` for one that may be called without a qualifier
- `jit::name` for a word that follows `jit::` or stands inside namespace jit
- `torch::jit::` for a type of that namespace, since its values make a call look for functions there
- `declared Name` for a class that stays, and `defined Name` and `has 123` for its definition at that offset
- `needs 123` where a declaration of that class would not do

Nothing here knows the type of an expression, so all the overloads of a name stay once it is mentioned.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence

from harness.languages.cuda.fast.declarations import WORD
from harness.languages.cuda.trimmed.operands import Operands
from harness.languages.cuda.trimmed.statements import Kind, Statement, split, without_name, words_of

# What the language and the standard library look for in their arguments' namespaces.
_FOUND_BY_ARGUMENT = frozenset(
    WORD.findall(
        "begin end rbegin rend size get swap iter_move iter_swap make_error_code make_error_condition "
        "strong_order weak_order partial_order"
    )
)
_QUALIFIED = re.compile(r"\b(\w++)\s*+::(?=\s*+(?:template\s++)?(\w++))")
_SCOPE = re.compile(r"\b(\w++)\s*+::")
_BEFORE_AN_EXPRESSION = (
    r"(?:return|else|do|case|throw|delete|sizeof|requires|co_\w++|__\w++"
    r"|not|compl|(?:bit)?(?:and|x?or)|\w+_eq)\b"
)
# After any other word, as in `Tensor abs()`, a name is being declared.
_CALL = re.compile(
    rf"\b(?>(?:(?!{_BEFORE_AN_EXPRESSION})\w++ ++)+)\w++|(?<![\w.])(?<!::)(?<!\w->)(\w++)\s*+[(<]"
)
_MEMBER = re.compile(r"(?:\.|->|::)\s*+(?:template\s++)?([A-Za-z_]\w*+)")
_VIRTUAL = re.compile(r"virtual\s[^;(]*?(\w+)\s*\(")
_KEEPS_ITS_NAME = re.compile(r"using\s++[\w:]++\s*+;")
_REDIRECTION = re.compile(r"namespace\s++(?:(\w++)\s*+=)?(?>(?:\s*+\w*+\s*+::)*)\s*+(\w++)\s*+;")
# Otherwise a member's name means the member in its own body, and no namespace is searched.
_MAY_CALL_ITS_NAMESAKE = re.compile(r"\b(?:friend|using)\s++(?!\w++\s*+=)")
_REFERENCE_PARAMETER = re.compile(r"[(,]\s*+(?:const\s++)?(?>(?:\w*+::)*)\w++&\s*+\w*+\s*+(?=[,)])")

Needs = list[list[str]]  # any one of these lists of mentions


def unreached(code: str, own: str, library: str) -> list[Statement]:
    """`code` is torch's, `own` the user's, and `library` that of the other headers that torch includes."""
    statements = list(split(code, [()]))
    rules = _Rules(code, statements, own, library)
    mentioned = rules.own_mentions
    waiting: dict[str, list[tuple[Statement, list[str]]]] = defaultdict(list)
    pending = [(each, needs) for each in statements for needs in rules.needs(each)]
    left = set(statements)
    members: set[Statement] = set()
    while pending:
        each, needs = item = pending.pop()
        if each not in left:
            continue
        if lacking := next((mention for mention in needs if mention not in mentioned), None):
            waiting[lacking].append(item)
            continue
        left.remove(each)
        inside = split(code, [each.namespaces], each.body + 1) if each.body else ()
        parts = [part for part in inside if part.kind in (Kind.FUNCTION, Kind.FRIEND) or part.body]
        members.update(parts)
        left.update(parts)
        pending += [(part, rules.member_needs(part)) for part in parts]
        for mention in rules.mentions_by(each, _outside(code, each, parts), each in members) - mentioned:
            mentioned.add(mention)
            pending += waiting.pop(mention, ())
    return sorted(left)


class _Rules:
    def __init__(self, code: str, statements: Sequence[Statement], own: str, library: str) -> None:
        self._code = code
        self._own = words_of(own)
        self._library = words_of(library)
        self._called = {*_MEMBER.findall(library), *_VIRTUAL.findall(library), *_FOUND_BY_ARGUMENT}
        self._classes = {each.name for each in statements if each.kind is Kind.CLASS}
        self._definitions: dict[str, list[Statement]] = {}
        for each in statements:
            if each.kind is Kind.CLASS and each.body:
                self._definitions.setdefault(each.name, []).append(each)
        aliases = {
            each.name
            for each in statements
            if each.kind is Kind.ALIAS and not _KEEPS_ITS_NAME.match(code, each.start)
        }
        # No code has a value of one of these types unless some code names the type.
        self._torch_types = self._classes - aliases - self._library
        self._operands = Operands(code, statements, self._torch_types, own)
        self._leads_to = _redirections(code, statements, own)
        # The names in these are found without the namespace's own name.
        self._open = self._leads_to[""]
        opened = re.findall(r"\w+", " ".join(re.findall(r"namespace[\w\s:]+\{", own)))
        self.own_mentions = self._mentions(own, opened)
        self.own_mentions.update(
            f"needs {each.start}" for name in self._own for each in self._definitions.get(name, ())
        )

    def mentions_by(self, each: Statement, text: str, is_member: bool) -> set[str]:
        # The body of `void jit::Node::f()` finds jit's names, wherever it stands.
        named = _SCOPE.findall(re.split(r"[({]", text, maxsplit=1)[0]) if each.owner else []
        if each.kind is Kind.FUNCTION and not each.owner:  # to declare an overload is not to call the others
            text = without_name(text)
        mentions = self._mentions(text, [*each.namespaces, *named])
        if is_member and not _MAY_CALL_ITS_NAMESAKE.search(text):
            mentions.discard(f"{each.name}(")
        if each.kind is not Kind.CLASS or each.body:
            mentions |= self._definitions_needed(each, text, mentions)
        if each.kind is Kind.CLASS or text.startswith(("enum", "typedef")):
            mentions |= {_has_values(each), f"declared {each.name}"}
        if each.kind is Kind.CLASS and each.body:
            mentions |= {f"defined {each.name}", f"has {each.start}"}
        return mentions

    def member_needs(self, member: Statement) -> list[str]:
        if member.kind is Kind.FRIEND:
            return [member.name, member.owner] if member.owner else [member.name]
        return [] if member.body or member.name in self._called else [member.name]

    def needs(self, each: Statement) -> Needs:
        if each.kind is Kind.OTHER:
            return [[]]
        visible = [name for name in each.namespaces if name != "std"]
        inner = "".join(each.namespaces[-1:])
        scope = f"{inner}::" if inner and inner not in self._open else ""
        if each.kind is Kind.INERT:
            return [visible]
        if each.kind is Kind.SPECIALIZATION:
            argument = [self._exists(each.subject, each)] if each.subject in self._torch_types else []
            template = [] if each.name in self._library else [each.name]
            return [argument + template + visible]
        if each.owner in self._classes:
            beside = (it for it in self._definitions.get(each.owner, ()) if it.namespaces == each.namespaces)
            owner = next((f"has {it.start}" for it in beside), each.owner)
            return [[owner, *(self.member_needs(each) if each.name else []), *visible]]
        if each.kind is Kind.OPERATOR:
            return self._unnamed(each, visible)
        if each.owner or inner in ("", "std"):  # it may add to what a library declares
            is_known = each.name in self._library and not self._code.startswith("namespace", each.start)
            return [[each.name, *visible], *(self._unnamed(each, visible) if is_known else [])]
        if each.kind is not Kind.FUNCTION:
            return [[scope + each.name, *([f"needs {each.start}"] if each.body else []), *visible]]
        # thrust and libcu++ call any function by its bare name, and may be given c10's number types.
        is_called = each.name in _FOUND_BY_ARGUMENT or (inner == "c10" and each.name in self._library)
        by_argument = [_has_values(each), *visible]
        unnamed = self._unnamed(each, by_argument) if is_called else []
        return [[scope + each.name, *visible], [f"{each.name}(", *by_argument], *unnamed]

    def _unnamed(self, each: Statement, needs: list[str]) -> Needs:
        if each.kind not in (Kind.FUNCTION, Kind.OPERATOR):
            return [needs]
        return [
            [*needs, *(self._exists(name, each) for name in names)] for names in self._operands.classes(each)
        ]

    def _exists(self, name: str, user: Statement) -> str:
        definitions = self._definitions.get(name)
        return f"defined {name}" if definitions and definitions[-1].start < user.start else f"declared {name}"

    def _mentions(self, code: str, namespaces: Sequence[str]) -> set[str]:
        words = set(WORD.findall(code))
        scopes = {name for scope in namespaces for name in self._leads_to.get(scope, [scope])}
        pairs = {(scope, word) for scope in scopes - self._open for word in words}
        for scope, word in set(_QUALIFIED.findall(code)):
            pairs.update((name, word) for name in self._leads_to.get(scope, [scope]))
        calls = (f"{word}(" for word in set(_CALL.findall(code)))
        return {*words, *namespaces, *map("::".join, pairs), *calls}

    def _definitions_needed(self, by: Statement, text: str, mentions: set[str]) -> set[str]:
        """Code that comes before a class's definition was written for its declaration.

        It needs the definition all the same where it may hand values of the class to later code. If one
        arrives there regardless, its type is incomplete, and the error sends the source to the whole headers.
        """
        needed, beyond_parameters = set(), None
        for each in (it for name in mentions & self._definitions.keys() for it in self._definitions[name]):
            if by.start < each.start and by.name not in self._own:
                depth = len(each.namespaces)
                if depth > 1 and each.namespaces[0] == "torch" and by.namespaces[:depth] != each.namespaces:
                    continue  # a lower layer, as ATen is to torch::jit, only holds pointers to it
                beyond_parameters = beyond_parameters or set(WORD.findall(_REFERENCE_PARAMETER.sub("", text)))
                if each.name not in beyond_parameters and not self._operands.is_converted_to(each):
                    continue
            needed.add(f"needs {each.start}")
        return needed


def _redirections(code: str, statements: Sequence[Statement], own: str) -> dict[str, set[str]]:
    """Where each namespace's aliases and `using namespace` lead. "" is the global namespace."""
    starts = [each.start for each in statements]
    leads_to: dict[str, set[str]] = {"": {"std", ""}}
    for found in _REDIRECTION.finditer(code + own):
        at = bisect.bisect(starts, found.start()) - 1
        around = "".join(statements[at].namespaces[-1:]) if found.start() < len(code) else ""
        source = found[1] or ("" if around in ("torch", "at", "c10") else around)
        leads_to.setdefault(source, {source}).add(found[2])
    for through, further in leads_to.items():
        for reached in leads_to.values():
            if through and through in reached:
                reached |= further
    return leads_to


def _has_values(each: Statement) -> str:
    return "".join(f"{name}::" for name in each.namespaces)


def _outside(code: str, whole: Statement, parts: Sequence[Statement]) -> str:
    edges = [whole.start, *(edge for part in parts for edge in (part.start, part.end)), whole.end]
    return " ".join(code[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
