"""Writes a point out: into the run folder to be judged, or beside the original as a new solution."""

import contextlib
import itertools
import os
import tokenize
from collections.abc import Mapping
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.reads import stamp
from harness.core.records import digest
from harness.results.files import writing
from harness.system.paths import PACKAGE
from harness.tuning.helpers import Helpers

_SUFFIX = "_tuned"


def require_room_beside(original: Path) -> None:
    """Asked before the tuning, so that it is not spent for nothing."""
    if original.is_relative_to(PACKAGE):
        hint = "Copy the bundled solutions with `kernelgauge init`, and tune the copy."
        raise UsageError(f"--write would write into the installed package, beside {original}.", hint)
    if not os.access(original.parent, os.W_OK | os.X_OK):
        hint = "Tune a copy of the solution in a folder that you can write to."
        raise UsageError(f"--write cannot write to {original.parent}.", hint)


def save_beside(original: Path, helpers: Helpers, texts: Mapping[Path, str]) -> Path:
    """As NAME_tuned.py, or NAME_tuned2.py if a name is taken. There it finds the helpers that it shares."""
    for number in itertools.count(1):
        files = helpers.renamed(texts, f"{_SUFFIX}{number if number > 1 else ''}")
        if not any(os.path.lexists(original.with_name(name.parts[0])) for name in files):
            break
    for name, content in files.items():
        with writing(path := original.parent / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(_encoded(content))
    return path


def lay_out(parent: Path, helpers: Helpers, texts: Mapping[Path, str]) -> tuple[Path, str]:
    """The path and the text of a copy of the solution, in a folder that is named for all that it holds.

    The originals of the changed helpers are not there, so a point can never run them by mistake.
    """
    files = helpers.others(texts) | helpers.renamed(texts, _SUFFIX)
    stamps = {str(name): stamp(str(each)) if isinstance(each, Path) else each for name, each in files.items()}
    folder = parent / digest(stamps)[:16]
    for name, content in files.items():
        with writing(path := folder / name):
            data = _encoded(content)
            if not path.is_file() or path.read_bytes() != data:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
    return path, str(content)


def _encoded(content: str | Path) -> bytes:
    if isinstance(content, Path):
        return content.read_bytes()
    encoding = "utf-8"
    with contextlib.suppress(SyntaxError):  # a coding line must stay true
        encoding, _ = tokenize.detect_encoding(iter(content.encode().splitlines(keepends=True)).__next__)
    return content.encode(encoding, "backslashreplace")
