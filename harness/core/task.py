"""A reference and a candidate that are given as text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.core.errors import UsageError
from harness.core.text import MAX_SOURCE_BYTES

MAX_BYTES = {"reference": MAX_SOURCE_BYTES, "candidate": MAX_SOURCE_BYTES, "problem_yaml": 2**14}


class TooLarge(UsageError):
    """Past a stated limit on size."""


@dataclass(frozen=True)
class Task:
    """`candidate` is a file's text or a model's raw answer. `settings` override those in `problem_yaml`."""

    reference: str
    candidate: str
    problem_yaml: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, limit in MAX_BYTES.items():
            if not isinstance(text := getattr(self, name), str):
                raise UsageError(f"{name} is {type(text).__name__}, not text.", "Give the file's contents.")
            if len(text.encode(errors="replace")) > limit:
                raise TooLarge(f"{name} is over the limit of {limit} bytes.", "Shorten it.")
        if not isinstance(self.settings, Mapping) or not all(isinstance(name, str) for name in self.settings):
            raise UsageError("settings is no mapping of names to values.", 'Write it as {"timeout": 30}.')
