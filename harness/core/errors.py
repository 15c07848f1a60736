"""Errors that end a command. A candidate's own faults are results, not errors."""

import difflib
from collections.abc import Iterable


class KernelgaugeError(Exception):
    """Says what went wrong and, in `hint`, what to do about it."""

    exit_code = 3

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(f"{message}\n{hint}" if hint else message)
        self.message = message
        self.hint = hint


class UsageError(KernelgaugeError):
    """Bad arguments, settings or input files."""

    exit_code = 2


class MachineError(KernelgaugeError):
    """A fault of the harness or the machine."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A hint for a misspelt name."""
    known = sorted(choices)
    if close := difflib.get_close_matches(name.lower(), known, n=1):
        return f"Did you mean '{close[0]}'?"
    if not known:
        return "There are none to choose from."
    return f"Choose from: {', '.join(known[:30])}{', ...' if len(known) > 30 else ''}."
