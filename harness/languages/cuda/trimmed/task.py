"""What a build hands to the processes that trim. It stands apart, since their patterns are slow to import."""

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Terms:
    """Files in `folder` are trimmed, where one of `entries` brings them in. Both are real paths.

    `macros` are those that the user's flags set.
    """

    folder: str
    entries: list[str]
    macros: list[str]


@dataclass(frozen=True)
class Task:
    """`trimmer` is the command that calls `trim_file`. With `in_parallel`, it may take more than one core.

    `expects_doubt` says that an error is likely, of a kind that the whole headers will have to confirm.
    """

    trimmer: list[str]
    by_nvcc: bool
    in_parallel: bool
    expects_doubt: bool

    def argument(self) -> str:
        return json.dumps(asdict(self))
