"""Tells the source's own errors from the stand-in's gaps. Only the kinds of error known to be its own pass."""

import os
import re

from harness.build.fast.declarations import WORD
from harness.build.fast.gate import Admission

_ERROR = re.compile(
    r"(?P<file>\S.*?)(?::(?P<line>\d+)(?::\d+)?|\((?P<at>\d+)\)): (?:fatal |catastrophic )?error(?: #[\w-]+)?: (?P<text>.*)"
)
_ANY_ERROR = re.compile(r"\b(error|fatal)( #[\w-]+)?\s*:")
_QUOTES = str.maketrans("\u2018\u2019'", '"""')
_OUR_TYPES = re.compile(r"\b(at|c10|torch|caffe2|pybind11|py|kg)::")
# Code generation starts only once the front end has accepted the source, and device code is the same.
_BACK_END = re.compile(
    r"(ptxas|nvcc|nvlink)\b.*(error|fatal)|\S*(\+\+|cc|cc1plus): (fatal )?error: unrecognized"
)

_UNDECLARED = re.compile(
    r'identifier "(\w+)" is undefined$|"(\w+)" was not declared in this scope|"(\w+)" has not been declared'
    r'|"(\w+)" does not name a type|"(\w+)" is not a template'
)
_NOT_IN_NAMESPACE = re.compile(
    r'namespace "(?P<a>[\w:]+)" has no member (class )?"(?P<b>\w+)"|"(?P<d>\w+)" is not a member of "(?P<c>[\w:]+)"'
    r'|"(?P<f>\w+)" in namespace "(?P<e>[\w:]+)" does not name'
)
_NOT_IN_CLASS = re.compile(
    r'"(?:class |struct )?(?P<owner>[\w:]+)(<[^"]*>)?"\}? has no member (named )?"(?P<member>\w+)"'
)
_WHATEVER_THE_TYPES = re.compile(
    r".*: No such file or directory|#error|unterminated|missing terminating|missing closing quote|stray "
    r"|unrecognized token|invalid preprocessing directive|extended character|.* has already been declared in the current"
    r"|redefinition of|redeclaration of|conflicting declaration|function .* has already been defined"
    r'|a value of type "(const )?(\w+ )*\w+ ?\**" cannot|identifier "\w+" is undefined in device code'
    r'|calling a __host__ function\("(at::Tensor|c10::TensorOptions)'
    r'|no suitable conversion function from "(const )?at::Tensor" to "[\w ]+\**" exists'
)


def doubt_error(output: str, admission: Admission, text: str) -> str | None:
    """Why the first error may be the stand-in's, or None. `text` is the source that failed."""
    lines = output.translate(_QUOTES).splitlines()
    at = next((at for at, line in enumerate(lines) if _ANY_ERROR.search(line) and line[:1] != " "), None)
    if at is None:
        return "the compiler failed without a clear error"
    if _BACK_END.match(lines[at]):
        return None
    error = _ERROR.match(lines[at])
    if error and "kernelgauge stand-in" not in error["text"]:
        if error["file"] != admission.unit.name:
            text = admission.unit.own_files.get(os.path.realpath(error["file"]), "")
        if text and _is_own(error["text"], _statement(text, int(error["line"] or error["at"])), admission):
            return None
    return f"this error may be due to the stand-in: {lines[at][:300]}"


def _is_own(message: str, statement: str, admission: Admission) -> bool:
    if found := _UNDECLARED.match(message):
        return not admission.real_declares((found[found.lastindex or 0],))
    if found := _NOT_IN_NAMESPACE.match(message):
        scope, name = (found["a"] or found["c"] or found["e"]), (found["b"] or found["d"] or found["f"])
        if admission.is_namespace(scope):
            return not admission.real_declares((*scope.split("::"), name))
        return _lacks_member(scope, name, admission)
    if found := _NOT_IN_CLASS.search(message):
        return _lacks_member(found["owner"], found["member"], admission)
    if _WHATEVER_THE_TYPES.match(message):
        return True
    if _OUR_TYPES.search(message) or "incomplete" in message or '"kg"' in message:
        return False
    return _is_plain(statement, admission)


def _lacks_member(owner: str, member: str, admission: Admission) -> bool:
    if not _OUR_TYPES.match(owner):
        return True
    return not admission.vocabulary.may_have_member(owner.rpartition("::")[2], member)


def _is_plain(statement: str, admission: Admission) -> bool:
    return not any(
        admission.lacks_declarations_of("std", name) for name in re.findall(r"std::(\w+)", statement)
    )


def _statement(text: str, number: int) -> str:
    lines = text.split("\n")
    return " ".join(WORD.findall("")) + "\n".join(lines[number - 1 : number])
