"""What discovery hands to the pipeline."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.core.settings import Settings


def digest(*parts: Any) -> str:
    """A content address for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Case:
    """One shape and dtype. `variables` replace top-level variables of reference.py."""

    name: str = "default"
    variables: dict[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    unmet: str | None = None  # why it is skipped, such as for a package that it needs


@dataclass(frozen=True)
class Problem:
    name: str
    reference: Path
    cases: tuple[Case, ...]
    settings: Settings
    content_hash: str
    fault: str | None = None  # what its text alone shows to be wrong
    formulas: dict[str, str] = field(default_factory=dict)  # for `bytes` and `flops`
    is_script: bool = False  # it is its own candidate, and checks itself
    lenient: bool = False  # its rows get the verdict of its set's own harness too
    has_own_rule: bool = False  # for that verdict, in place of KernelBench's tolerances
    zeroes_outputs: bool = False  # for that verdict, a candidate is handed its outputs as zeros
    axis: str | None = None  # the variable that the cases of a sweep differ in
    source: str | None = None  # the Python that is run as `reference`; None reads that file
    root: Path | None = None  # of its workspace, whose modules it and its solutions can import
    entry_point: str | None = None  # the function that its candidates define in place of ModelNew
    data: tuple[Path, ...] = ()  # files that its reference reads, wherever they are


@dataclass(frozen=True, slots=True)
class Candidate:
    problem: Problem
    name: str
    path: Path
    role: str = "candidate"
    offset: int | None = None  # of its line, where `path` is JSON Lines of answers
    draft: int | None = None  # which of an answer's drafts, from 1
    function: str | None = None  # stands in for ModelNew
