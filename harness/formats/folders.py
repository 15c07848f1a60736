"""Lists the files in a folder that may be candidates."""

import re
from collections.abc import Iterable
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.text import natural, read_source
from harness.formats.outline import Outline

_NO_ANSWER = re.compile(r"^(readme|notes?|todo|licen[cs]e|changelog|requirements|cmakelists)\b|prompt$", re.I)


def is_note(path: Path) -> bool:
    return path.suffix.lower() != ".py" and bool(_NO_ANSWER.search(path.stem))


def python_files(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if path.suffix.lower() == ".py"]


def visible_files(folder: Path) -> list[Path]:
    """Names that start with _ or . are helpers and editors' files."""
    try:
        paths = folder.iterdir() if folder.is_dir() else ()
        return sorted(path for path in paths if path.name[0] not in "_." and path.is_file())
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}.", "Check the folder's permissions.") from None


def defines_model_new(path: Path) -> bool:
    try:
        return Outline(read_source(path)).defines("ModelNew")
    except UsageError:
        return True  # so that it gets a row that says why it cannot be read


def in_order(files: Iterable[Path]) -> list[Path]:
    return sorted(files, key=lambda path: natural(str(path.with_suffix(""))))
