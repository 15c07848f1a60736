"""Tells the source's own errors from those that trimming may have caused.

It doubts any in a header, and any of g++'s: that counts columns in the preprocessed text, and suggests
spellings from among the names that it has read.
"""

import re
from collections.abc import Set

from harness.languages.cuda.fast.declarations import WORD

_ERROR = re.compile(r"^(?!\s).*\b(?:error|fatal)(?: #[\w-]+)?\s*:.*(?:\n .*)*", re.M)
_NAMED = re.compile(r'"([^"\n]*)"|\btypes? (?:are|is):(.*)')
# Operators and the definitions of classes may go though the source's words all stay.
_MAY_LACK_A_DECLARATION = re.compile(
    r"incomplete|Unresolved extern|no operator(?s:.*)\b(?:at|c10|torch|caffe2|pybind11)::"
)


def are_own(output: str, source: str, lost: Set[str]) -> bool:
    """Whether the whole headers would give these errors too. `lost` is from `trim`."""
    errors = _ERROR.findall(output)
    place = re.compile(rf"{re.escape(source)}\(\d|ptxas\b")
    return bool(errors) and all(
        place.match(error)
        and not _MAY_LACK_A_DECLARATION.search(error)
        and lost.isdisjoint(WORD.findall(" ".join(map("".join, _NAMED.findall(error)))))
        for error in errors
    )
