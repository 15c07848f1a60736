"""Tells the source's own errors from the stand-in's gaps. By default, doubts any that touches torch."""

import itertools
import os
import re

from harness.languages.cuda.fast.eligibility import Admission
from harness.languages.cuda.fast.source import only_code

_ERROR = re.compile(
    r"(?P<file>\S.*?)(?::(?P<line>\d+)(?::\d+)?|\((?P<at>\d+)\)): "
    r"(?:fatal |catastrophic )?error(?: #[\w-]+)?: (?P<text>.*)"
)
_ANY_ERROR = re.compile(r"\b(error|fatal)( #[\w-]+)?\s*:")
_QUOTES = str.maketrans("\u2018\u2019'", '"""')
_DETAIL = re.compile(r"\s+(argument types are|operand types are|object type is)|\S.*: note: (?!in )")
_TORCH = re.compile(r"\b(at|c10|torch|caffe2|pybind11|py|kg)::")
# Code generation starts only once the front end has accepted the source, and device code is the same.
_NOT_FRONT_END = re.compile(r"(ptxas|nvcc)\b.*(error|fatal)|\S+: (fatal )?error: unrecognized")

_UNDECLARED = re.compile(
    r'identifier "(\w+)" is undefined$'
    r'|"(\w+)" (?:was not declared in this|has not been declared|does not name a type|is not a template)'
)
_NOT_IN_SCOPE = (
    re.compile(r'(namespace|class|enum) "(?P<scope>[\w:]+)(<.*>)?" has no member (class )?"(?P<name>\w+)"'),
    re.compile(r'"(?P<name>\w+)" (is not a member of|in namespace) "(?P<scope>[\w:]+)(<.*>)?"'),
    re.compile(
        r'(.*aka )?"(const )?(class |struct )(?P<scope>[\w:]+)(<.*>)?"\}? has no member named "(?P<name>\w+)"'
    ),
)
_NO_OVERLOAD = re.compile(r'no instance of overloaded function "((?:at|torch)::\w+)" matches')
_NUMBER = r"(?:const )?(?:float|double|int|long int|unsigned int|long unsigned int|void)"
_WHATEVER_THE_TYPES = re.compile(
    r".*: No such file or directory|#error|unterminated|missing terminating|missing closing quote|stray "
    r"|unrecognized token|invalid preprocessing directive|extended character"
    r'|"\w+" has already been declared in the current scope|identifier "\w+" is undefined in device code'
    r'|calling a __host__ function\("at::Tensor'
    # A tensor converts to no pointer or number.
    r'|no suitable conversion function from "(const )?at::Tensor" to "[\w *]+" exists'
    rf'|cannot convert "(const )?at::Tensor" to "{_NUMBER}\*?"'
    rf'|no match for "operator[-+*/]?=" \(operand types are "{_NUMBER}" and "(const )?at::Tensor"\)'
)
# AT_DISPATCH has stopped taking x.type(). Some functions still take it, in forms that the stand-in lacks.
_OLD_TYPE = re.compile(r'.* "(const )?at::DeprecatedTypeProperties" to "c10::ScalarType"')
_DISPATCH_ON_TYPE = re.compile(r"\bAT_DISPATCH\w*\s*\([^{};]*?\.type\(\)\s*,")
_ABOUT_A_CALL = re.compile(r"argument|no instance|no matching|overload|ambiguous")
# The stand-in has every form of these, so a call's error is not about them.
_COMPLETE = {
    "data_ptr",
    "data",
    "size",
    "sizes",
    "stride",
    "strides",
    "numel",
    "dim",
    "scalar_type",
    "stream",
}
_TORCH_CALL = re.compile(
    r"(?:\.|->|\b(?:at|c10|torch|py)::(?:\w+::)*)(\w+)\s*(?:\w+\s*)?(?:<[^;()]*>\s*)?[({]"
)


def doubt_error(output: str, admission: Admission, text: str) -> str | None:
    """Why the first error may be the stand-in's, or None. `text` is the source that failed."""
    lines = output.translate(_QUOTES).splitlines()
    at = next((at for at, line in enumerate(lines) if _ANY_ERROR.search(line) and line[:1] != " "), None)
    if at is None:
        return "the compiler failed without a clear error"
    if _NOT_FRONT_END.match(lines[at]):
        return None
    error = _ERROR.match(lines[at])
    if error and "kernelgauge stand-in" not in error["text"]:
        if error["file"] != admission.unit.name:
            text = admission.unit.own_files.get(os.path.realpath(error["file"]), "")
        following = itertools.takewhile(lambda line: not _ERROR.match(line), lines[at + 1 :])
        details = "\n".join(filter(_DETAIL.match, following))
        statement = _statement(text, int(error["line"] or error["at"]))
        if _OLD_TYPE.match(error["text"]) and "AT_DISPATCH" in statement and _DISPATCH_ON_TYPE.search(text):
            return None
        if text and _is_own(error["text"], details, statement, admission):
            return None
    return f"this error may be due to the stand-in: {lines[at][:300]}"


def _is_own(message: str, details: str, statement: str, admission: Admission) -> bool:
    if found := _UNDECLARED.match(message):
        return not admission.lacks_anywhere(found[1] or found[2])
    if found := next(filter(None, (pattern.match(message) for pattern in _NOT_IN_SCOPE)), None):
        scope, name = found["scope"], found["name"]
        if admission.is_namespace(scope):
            return not admission.real_declares((*scope.split("::"), name))
        return not (
            _TORCH.match(scope) and admission.known_names.may_have_member(scope.split("::")[-1], name)
        )
    if found := _NO_OVERLOAD.match(message):
        return admission.has_every_overload(tuple(found[1].split("::")))
    if _WHATEVER_THE_TYPES.match(message):
        return True
    if _TORCH.search(message + details) or re.search(r'incomplete|"kg|\bkg/', message + details):
        return False
    if not _ABOUT_A_CALL.search(message):
        return True
    if not _COMPLETE.issuperset(_TORCH_CALL.findall(statement)):
        return False
    return not any(map(admission.lacks_standard_overloads, re.findall(r"std::(\w+)", message + statement)))


def _statement(text: str, number: int) -> str:
    """The line, and those before it that lead up to it."""
    lines = only_code(text).split("\n")[:number]
    earlier = itertools.takewhile(lambda line: not re.search(r"[;{}]\s*$", line), reversed(lines[:-1]))
    return "\n".join([*reversed(list(earlier)), *lines[-1:]])
