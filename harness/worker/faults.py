"""Turns a candidate's exception into a status."""

from unittest import SkipTest

import torch

from harness import languages
from harness.core.result import Finding, Status
from harness.languages.cuda.extensions import BuildFailure
from harness.protocol.worker import Failure
from harness.runtime.models import line_in, written_in
from harness.runtime.sets.solution import place_in_sources
from harness.worker.missing_languages import broken_language, missing_language


def classify(error: BaseException, path: str, importing: bool, failed_builds: list[BuildFailure]) -> Finding:
    finding = _classified(error, path, importing, failed_builds)
    if finding is error or not (place := place_in_sources(error)):
        return finding
    return Finding(
        finding.status, finding.reason, f"{place}: {finding.message}", **finding.details | {"line": None}
    )


def _classified(
    error: BaseException, path: str, importing: bool, failed_builds: list[BuildFailure]
) -> Finding:
    if isinstance(error, Finding):
        return error
    path = written_in(path)[0]
    if isinstance(error, BuildFailure):
        error.finding.details["line"] = error.finding.details.get("line") or line_in(error, path)
        return error.finding
    lines = (hooks.error_line(error, path) for hooks in languages.hooks().values())
    line = next(filter(None, lines), None) or line_in(error, path)
    text = f"{type(error).__name__}: {error}"
    if failed_builds:  # the failure was caught, and this is its consequence
        cause = failed_builds[0].finding
        return Finding(cause.status, cause.reason, f"{cause.message}\nthen {text}", **cause.details)
    if isinstance(error, SyntaxError):
        is_named = error.filename in (None, path) or place_in_sources(error)
        message = f"{type(error).__name__}: {error.msg}" if is_named else text  # which has the helper's line
        return Finding(Status.COMPILE_ERROR, "syntax_error", message, line=line)
    if isinstance(error, SkipTest):
        return Finding(Status.SKIPPED, "declined", f"the solution declines: {error}", line=line)
    if isinstance(error, ImportError) and (package := missing_language(error)):
        message = f"{text}; `pip install {package}` adds it"
        return Finding(Status.SKIPPED, "missing_language", message, line=line)
    if title := broken_language(error):
        message = f"{title} does not import on this machine, so try another version of it: {text}"
        return Finding(Status.SKIPPED, "broken_language", message, line=line)
    if isinstance(error, ImportError) and importing:
        return Finding(Status.COMPILE_ERROR, "import_error", text, line=line)
    if finding := _from_a_language(error, text):
        finding.details["line"] = line
        return finding
    reason = "out_of_memory" if isinstance(error, torch.OutOfMemoryError) else "exception"
    return Finding(Status.RUNTIME_ERROR, reason, text, line=line)


def as_failure(finding: Finding, may_differ: bool = False) -> Failure:
    status = finding.status.value
    return Failure(status, finding.reason, finding.message, finding.details.get("line"), may_differ)  # type: ignore[arg-type]  # the receiver checks it


def _from_a_language(error: BaseException, text: str) -> Finding | None:
    classes = {f"{each.__module__}.{each.__qualname__}" for each in type(error).__mro__}
    for language in languages.LANGUAGES:
        if (hooks := languages.hooks().get(language)) and (finding := hooks.explain(error)):
            return finding
        if classes.intersection(language.compile_errors):
            return Finding(Status.COMPILE_ERROR, language.name, text)
    return None
