"""Where the commands write: results on stdout, everything else on stderr."""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from harness.core.text import printable

if TYPE_CHECKING:
    from rich.console import Console

INTERRUPTED = 130
_UNWRAPPED = 240


def say(text: str) -> None:
    emit(printable(text) + "\n", err=True)


def emit(text: str, err: bool = False) -> None:
    """A reader that leaves early, as `head` does, does not stop the run."""
    stream = sys.stderr if err else sys.stdout
    try:
        encoding = stream.encoding or "utf-8"
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding), nl=False, file=stream)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def make_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    on_screen = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if on_screen or "COLUMNS" in os.environ else _UNWRAPPED
    return Console(stderr=stderr, width=width, highlight=False)


def print_columns(rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        emit("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")


def shorten(path: Path) -> str:
    """Relative to the current folder, if it lies inside."""
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):  # it lies elsewhere, or the current folder has been deleted
        return str(path)


def warn(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        say(f"warning: {sentence}")


def program() -> str:
    """How the user starts kernelgauge, for commands to copy."""
    name = click.get_current_context().find_root().info_name or "kernelgauge"
    return f"python {shlex.quote(sys.argv[0])}" if name.endswith(".py") else name
