"""Takes the declarations that a source cannot reach out of its preprocessed text.

Only text that is known to compile may go, or an error in it would go too. That is torch's text up to the
first header that the user's earlier code could change, as by a macro or a global name that the header has.
"""

import enum
import functools
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.languages.cuda.fast.declarations import WORD, find_declarations
from harness.languages.cuda.trimmed.reach import unreached
from harness.languages.cuda.trimmed.statements import Unreadable, only_code, words_of
from harness.languages.cuda.trimmed.task import Terms

# Flag 1 enters a file, 2 returns to one, and 3 marks a system header.
_MARKER = re.compile(r'\n# (?P<line>\d+) "(?P<path>.*)" (?P<flag>[12])(?P<system> 3)?.*')
# A pragma for a loop goes with the loop.
_DIRECTIVE = re.compile(r"(\n#(?!pragma (?:unroll|omp|GCC unroll|GCC ivdep)).*)")
# These act on later code that mentions none of the user's names.
_ACTS_UNNAMED = re.compile(r"\busing\s+namespace\b|\boperator\b|#(?!pragma unroll)")
_COMMENT = re.compile(r"^[ \t]*(?://.*|/\*(?s:.*?)\*/)", re.M)
_DEFINITION = re.compile(r"#(?:\s|\\\n|/\*.*?\*/)*(?:define|undef)\b(?:\s|\\\n|/\*.*?\*/)*(\w+)")
# torch's headers compile with and without each of these.
_SAFE_MACRO = re.compile(r"NDEBUG|_GLIBCXX_USE_CXX11_ABI|_USE_MATH_DEFINES|__CUDA_NO_(HALF|BFLOAT16)\w*")
# And after each of these, unlike <complex.h>, which defines I. The standard C++ headers have no suffix.
_SAFE_HEADER = re.compile(
    r"\w+|(cu(da|blas|dnn|fft|rand|sparse|solver)\w*|cooperative_groups|device_launch_parameters|mma|omp"
    r"|assert|float|limits|math|math_constants|Python|stdc-predef|stdint|stdio|stdlib|string)\.h"
)
# Those of torch, and of the libraries whose templates its headers use.
_NAMESPACE = r"(?:at|c10|torch|caffe2|pybind11|py|std|__gnu_cxx|thrust|cuda)\b"
_SPECIALIZES = re.compile(
    rf"""\b(?:struct|class)\s+(?:::)?{_NAMESPACE}[\w:]+\s*<
    |\btemplate\s*<\s*>[^{{;(]*?\b{_NAMESPACE}::[\w:]+\s*(?:<[^{{;(]*>\s*)?[(=]
    |namespace\s+{_NAMESPACE}[\w\s:]*\{{.*\btemplate\b""",
    re.S | re.X,
)


@dataclass(frozen=True)
class Trimmed:
    """`lost` are the classes whose definitions went, and the user's words that torch no longer has."""

    text: str
    lost: set[str]


class _Origin(enum.Enum):
    USER = enum.auto()
    CHOSEN = enum.auto()  # a system header that the user includes, and torch has not before
    TORCH = enum.auto()
    LIBRARY = enum.auto()  # a header that torch or nvcc includes


@dataclass(frozen=True)
class _Part:
    """Text of the file `path`, from its line `line` on."""

    origin: _Origin
    path: str
    line: int
    text: str


def trim(text: str, terms: Terms) -> Trimmed:
    """All that stays is on the line where it was. Raises Unreadable."""
    parts = list(_parts(text, terms))
    if _SPECIALIZES.search(only_code("".join(part.text for part in parts if part.origin is _Origin.USER))):
        raise Unreadable  # it is an error if code that would go has used the template before
    count = _count_known(parts, terms)
    known = parts[:count]
    own = [part for part in known if part.origin in (_Origin.USER, _Origin.CHOSEN)] + parts[count:]
    code = "".join(
        only_code(part.text) if part.origin is _Origin.TORCH else " " * len(part.text) for part in known
    )
    library = only_code("".join(part.text for part in known if part.origin is _Origin.LIBRARY))
    own_code = only_code("".join(part.text for part in own))
    gone = unreached(code, own_code, library)
    kept, at = [], 0
    for each in gone:
        pieces = _DIRECTIVE.split(text[each.start : each.end])
        pieces[::2] = ["\n" * piece.count("\n") for piece in pieces[::2]]
        kept += [text[at : each.start], *pieces]
        at = each.end
    edges = [0, *(edge for each in gone for edge in (each.start, each.end)), len(code)]
    runs = [code[start:end] for start, end in itertools.pairwise(edges)]
    lost = (words_of(own_code) & words_of(" ".join(runs[1::2]))) - words_of(" ".join(runs[::2]))
    return Trimmed("".join([*kept, text[at:]]), lost | {each.name for each in gone if each.body})


def _parts(text: str, terms: Terms) -> Iterator[_Part]:
    real = functools.cache(os.path.realpath)
    stack, start, line = [(_Origin.USER, text.partition('"')[2].partition('"')[0])], 0, 1
    for marker in _MARKER.finditer(text):
        yield _Part(*stack[-1], line, text[start : marker.start()])
        start, line = marker.start(), int(marker["line"])
        if marker["flag"] == "2":
            stack[1:] = stack[1:-1]
            continue
        folder, name = os.path.split(marker["path"])
        path, includer = os.path.join(real(folder), name), stack[-1][0]
        if includer in (_Origin.TORCH, _Origin.LIBRARY):
            origin = _Origin.TORCH if path.startswith(terms.folder) else _Origin.LIBRARY
        elif path in terms.entries:
            origin = _Origin.TORCH
        elif not marker["system"]:
            origin = _Origin.USER
        else:
            origin = _Origin.LIBRARY if name == "cuda_runtime.h" else _Origin.CHOSEN
        stack.append((origin, path))
    yield _Part(*stack[-1], line, text[start:])


def _count_known(parts: list[_Part], terms: Terms) -> int:
    """How many parts, from the first on, compile whatever the user wrote. It ends outside torch's headers."""
    macros, count = set(terms.macros), 0
    for at, part in enumerate(parts):
        if part.origin is _Origin.USER:
            count = at
            if (names := _global_names(only_code(part.text))) is None:
                return count
            macros.update(names)
            # The part ends with an #include, and the file's next part starts on the line after that.
            end = next((max(each.line - 1, 0) for each in parts[at + 1 :] if each.path == part.path), None)
            macros.update(_DEFINITION.findall("\n".join(_read(part.path).split("\n")[:end])))
            macros = {macro for macro in macros if not _SAFE_MACRO.fullmatch(macro)}
        elif part.origin is _Origin.CHOSEN and parts[at - 1].origin is _Origin.USER:
            is_safe = _SAFE_HEADER.fullmatch(os.path.basename(part.path))
            if not is_safe and not part.path.startswith(terms.folder):
                return count
        elif part.origin is _Origin.TORCH and any(_may_change(macro, part.path) for macro in macros):
            return count
    return count


def _global_names(code: str) -> set[str] | None:
    """They are treated as macros are. None if the code may change later headers in some other way."""
    is_whole = code.count("{") == code.count("}") and code.rstrip()[-1:] in ("", ";", "}")
    if not is_whole or _ACTS_UNNAMED.search(code):
        return None
    found = find_declarations(code.replace("#pragma unroll", ""))
    names = {name for scope, name, _ in found.names + found.namespaces if not scope}
    return names | {alias for scope, alias, _, _ in found.redirections if not scope}


def _may_change(macro: str, path: str) -> bool:
    """A macro with a leading underscore may change the standard library under the file's code."""
    return macro.startswith("_") or macro in _words(path)


def _read(path: str) -> str:
    return Path(path).read_text("latin-1")


@functools.cache
def _words(path: str) -> frozenset[str]:
    return frozenset(WORD.findall(_COMMENT.sub(" ", _read(path))))
