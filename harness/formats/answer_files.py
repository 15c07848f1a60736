"""The format of models' raw answers: one in a .md or .txt file, or many in JSON Lines."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.text import MAX_SOURCE_BYTES, decode, read_id, read_text, shown
from harness.formats.answers import SUFFIXES, Answer
from harness.formats.base import Code, Format, Sample

_ANSWER_KEYS = ("answer", "response", "completion", "code")
_FORM = 'Write one object a line: {"problem": "level1_19", "answer": "..."}.'


class _AnswerFiles(Format):
    def is_candidate(self, path: Path) -> bool:
        return path.suffix.lower() in SUFFIXES

    def read_code(self, path: Path, offset: int | None, draft: int | None, name: str) -> Code | None:
        if (answer := self._read(path, offset, name)) is None:
            return None
        return Code(answer.extract(draft), None if draft else answer.skipped_draft())

    def other_drafts(self, path: Path, offset: int | None, name: str) -> list[int]:
        answer = self._read(path, offset, name)
        return answer.other_drafts() if answer else []

    def samples(self, path: Path) -> Iterator[Sample] | None:
        return None if path.is_dir() else _in_file(path)

    def _read(self, path: Path, offset: int | None, name: str) -> Answer | None:
        if offset is not None:
            return Answer(_answer_at(path, offset), name)
        return Answer(read_text(path), name) if self.is_candidate(path) else None


FORMAT = _AnswerFiles()


def _answer_at(path: Path, offset: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return _answer(_record(file.readline(MAX_SOURCE_BYTES + 1), str(path)), str(path))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.", "Check the path and its permissions.") from None


def _in_file(path: Path) -> Iterator[Sample]:
    counts: Counter[str] = Counter()
    with path.open("rb") as file:
        number = offset = 0
        while line := file.readline(MAX_SOURCE_BYTES + 1):
            number += 1
            if line.removeprefix(codecs.BOM_UTF8).strip():
                where = f"{path}:{number}"
                record = _record(line, where)
                _answer(record, where)
                problem = _problem(record, where)
                same = str(kernelbench.level_and_number(problem) or problem.lower())
                given = record.get("sample_id", record.get("sample", counts[same]))
                if (index := read_id(given)) is None:
                    hint = "Give a whole number, from 0."
                    raise UsageError(f"{where}: the sample cannot be {shown(given)}.", hint)
                counts[same] += 1
                yield Sample(problem, index, path, where, offset)
            offset += len(line)
    if not counts:
        raise UsageError(f"{path} holds no answers.", _FORM)


def _record(line: bytes, where: str) -> dict[str, Any]:
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{where}: the file is in UTF-16.", "Save it as UTF-8.")
    if len(line) > MAX_SOURCE_BYTES:
        raise UsageError(f"{where}: the line is over the limit of {MAX_SOURCE_BYTES // 2**20} MiB.", _FORM)
    try:
        record = json.loads(decode(line))
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UsageError(f"{where}: this line is not a JSON object.", _FORM)
    return {key.strip().lower(): value for key, value in record.items()}


def _answer(record: dict[str, Any], where: str) -> str:
    """A generation that failed is often null. It gets a row that says there is no code."""
    key = next((key for key in _ANSWER_KEYS if key in record), None)
    if key is None or not isinstance(record[key], str | None):
        raise UsageError(f"{where}: there is no text under 'answer'.", _FORM)
    return decode((record[key] or "").encode(errors="replace"))


def _problem(record: dict[str, Any], where: str) -> str:
    problem = record.get("problem", record.get("problem_id"))
    if (number := read_id(problem)) is not None and not str(problem).isdigit():
        problem = number
    if not isinstance(problem, str | int) or isinstance(problem, bool):
        raise UsageError(f"{where}: there is no name or number under 'problem'.", _FORM)
    text = str(problem).strip().removesuffix(".py")
    if (level := re.search(r"\d+", str(record.get("level")))) and text[:1].isdigit():
        return f"level{level[0]}_{text}"
    return re.sub(r"(?i)^level_?(\d+)[/_](?:problem_)?", r"level\1_", text)
