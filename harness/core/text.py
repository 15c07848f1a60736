"""Reading text as people save it, and showing text that others wrote."""

import ast
import codecs
import contextlib
import math
import re
import reprlib
import tokenize
import warnings
from pathlib import Path

from harness.core.errors import UsageError

MAX_SOURCE_BYTES = 2 * 2**20
# In order of preference. Latin-1 reads any bytes, so a comment in some other code page does no harm.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNRUN = "<not run>"

# A worker shows a file's warnings when it runs it. catch_warnings() would not be safe among threads.
warnings.filterwarnings("ignore", module=_UNRUN)


class BadCoding(UsageError):
    """A Python file's coding line names a codec that cannot read it."""


def decode(data: bytes) -> str:
    """Text with plain newlines, from UTF-8 with or without a BOM, UTF-16 or 32 with one, or Windows-1252."""
    import charset_normalizer  # slow to import, and every process imports this module

    data = data.removeprefix(codecs.BOM_UTF8)
    # Our order decides among those that fit. The library's ranks them as prose, which code is not.
    fitting = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=16, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return _with_plain_newlines(str(min(fitting, key=lambda match: _ENCODINGS.index(match.encoding))))


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.", "Check the path and its permissions.") from None
    if len(data) > limit:
        raise UsageError(
            f"{path} is larger than the limit of {limit / 2**20:g} MiB.", "Is it the right file?"
        )
    return data


def read_text(path: Path, limit: int = MAX_SOURCE_BYTES) -> str:
    return decode(_read_bytes(path, limit))


def read_source(path: Path) -> str:
    """A Python file's text, honouring its coding line."""
    data = _read_bytes(path, MAX_SOURCE_BYTES)
    try:
        encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
    except SyntaxError:
        encoding = "utf-8"
    if encoding.startswith("utf-8"):  # also what a file with no coding line gets
        return decode(data)
    # As PEP 263 demands, the codec must leave ASCII as it is. hex, rot13, punycode and UTF-16 do not.
    with contextlib.suppress(LookupError, ValueError):
        if b"# coding\n".decode(encoding) == "# coding\n":
            try:
                text = data.decode(encoding)
            except UnicodeDecodeError:  # an editor has saved it another way, and left the line
                return decode(data)
            return _with_plain_newlines(text).encode().decode()  # unicode_escape can give lone surrogates
    message = f"{path} cannot be read as '{encoding}', which its coding line names."
    raise BadCoding(message, "Delete that line, and save the file as UTF-8.")


def syntax_tree(source: str | bytes) -> ast.Module:
    """As ast.parse, but silent, and safe among threads."""
    for _ in range(10):
        with contextlib.suppress(SystemError):  # Python 3.11.7 raises it if another thread parses meanwhile
            return ast.parse(source, _UNRUN)
    return ast.parse(source, _UNRUN)


def parse_python(source: str | bytes) -> ast.Module | None:
    """None for what does not parse, or is nested too deeply to."""
    try:
        return syntax_tree(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def read_id(value: object) -> int | None:
    """A sample's or a problem's number, from JSON. Spreadsheets and data frames save 3 as 3.0."""
    found = re.fullmatch(r"(\d{1,9})(?:[.,]00?)?", str(value).strip())
    return int(found[1]) if found else None


class _ShortRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to write out the longest."""
        return super().repr_int(x, level) if x.bit_length() < 10_000 else "a number of thousands of digits"


def shown(value: object) -> str:
    """A user's value for a message. It is short, whatever the value's size or depth."""
    short = _ShortRepr()
    short.maxlevel, short.maxstring, short.maxother = 3, 80, 80
    return printable(short.repr(value), 200)


def printable(text: str, limit: int = 4000) -> str:
    """`text` cut to `limit` characters, with nothing left that a terminal would act on."""
    text = CONTROL.sub("?", _ESCAPE_SEQUENCE.sub("", text))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def natural(name: str) -> list[int | str]:
    """A key that sorts sample_2 before sample_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", name))]
