"""Writes a group's lenient results as the files that KernelBench's analysis script reads."""

import json
import math
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.result import Status
from harness.report.scores import LENIENT, Group, first_line
from harness.results.frame import records

_RESULTS, _BASELINE, _PASS_AT_K = "eval_results.json", "baseline.json", "pass_at_k_results.json"


def can_export(group: Group) -> bool:
    return LENIENT in group.rules and group.level is not None


def export(group: Group, parent: Path, inputs: Iterable[Path] = ()) -> Path:
    """Returns the folder, which is what that script calls a run.

    It replaces an earlier export and nothing else, and not even that if it is among the command's `inputs`.
    """
    case = group.case.removeprefix("default")
    folder = parent / re.sub(r"[^\w-]", "_", "_".join(filter(None, [group.run, f"level{group.level}", case])))
    samples = group.samples.assign(is_judged=group.judged(LENIENT)).sort_values(["problem_id", "sample_id"])
    results: dict[str, list[dict[str, Any]]] = {}
    references: dict[int, dict[str, Any]] = {}  # as timed beside the first sample that has a time
    for sample in records(samples):
        results.setdefault(str(sample.problem_id), []).append(_entry(sample))
        if mean := _reference_ms(sample):
            references.setdefault(sample.problem_id, {"mean": mean, "hardware": sample.device_name})
    # A problem that is missing here would drop out of that script's denominator, and null would crash it.
    baseline = {
        f"{stem}.py": references.get(number, {"mean": math.nan})
        for number, stem in sorted(group.problems.items())
    }
    averages = {f"avg_pass@{k}": share for k, share in group.scores(LENIENT)["pass_at_k"].items()}
    metadata = {"total_problems": len(baseline)}
    if group.unjudged:
        metadata["unjudged_samples"] = len(group.unjudged)
    files = {
        _RESULTS: results,
        _BASELINE: {f"level{group.level}": baseline},
        _PASS_AT_K: {"metadata": metadata, "averages": averages},
    }
    _refuse_to_replace(folder, inputs)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            _replace(folder / name, json.dumps(content, indent=1) + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.", "Name a writable folder.") from None
    return folder


def _refuse_to_replace(folder: Path, inputs: Iterable[Path]) -> None:
    hint = "Move it away, or name another folder with `score --export`."
    read = {os.path.realpath(path) for path in inputs}
    # Only eval_results.json names kernelgauge. The other two must lie beside it, and have our form.
    is_export = _is_ours(folder / _RESULTS)
    for path in (folder / name for name in (_RESULTS, _BASELINE, _PASS_AT_K)):
        if os.path.lexists(path) and not (is_export and _is_ours(path)):
            raise UsageError(f"Cannot export to {path}: it exists, and kernelgauge did not write it.", hint)
        if os.path.realpath(path) in read:
            raise UsageError(f"Cannot export to {path}: this command reads it.", hint)


def _is_ours(path: Path) -> bool:
    try:
        if path.is_symlink() or not path.is_file():
            return False
        content = json.loads(path.read_bytes())
        if path.name == _PASS_AT_K:
            own_keys = {"total_problems", "unjudged_samples"}
            return set(content) == {"metadata", "averages"} and set(content["metadata"]) <= own_keys
        if path.name == _BASELINE:
            ((_, problems),) = content.items()
            return all(stats.keys() <= {"mean", "hardware"} for stats in problems.values())
        entries = [entry for samples in content.values() for entry in samples]
        return bool(entries) and all(entry["metadata"]["kernelgauge"] for entry in entries)
    except (OSError, ValueError, RecursionError, AttributeError, KeyError, TypeError):
        return False


def _replace(path: Path, text: str) -> None:
    """Whole or not at all, since half a file could not be told to be ours."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _entry(sample: Any) -> dict[str, Any]:
    """Times are in milliseconds, and -1 where there is none. What was not judged is null.

    KernelBench's script counts a null as wrong.
    """
    runtime = sample.lenient_time_us / 1e3 if sample.lenient_time_us else -1.0
    metadata = {"hardware": sample.device_name, "device": sample.device, "kernelgauge": sample.why}
    message = first_line(sample.message)
    compiled: bool | None = sample.lenient != kernelbench.NOT_COMPILED
    if not sample.is_judged:
        compiled = True if sample.status == Status.BUILT else None
        metadata["not_judged"] = message or sample.why
    elif message and sample.lenient != kernelbench.CORRECT:
        key = "correctness_issue" if sample.why.startswith(("incorrect", "pass")) else "runtime_error"
        metadata["compilation_error" if sample.lenient == kernelbench.NOT_COMPILED else key] = message
    return {
        "sample_id": sample.sample_id,
        "compiled": compiled,
        "correctness": sample.lenient == kernelbench.CORRECT if sample.is_judged else None,
        "metadata": metadata,
        "runtime": runtime,
        "runtime_stats": {"mean": runtime, "hardware": sample.device_name} if sample.lenient_time_us else {},
        "ref_runtime": _reference_ms(sample) or -1.0,
    }


def _reference_ms(sample: Any) -> float | None:
    time_us, speedup = sample.lenient_time_us, sample.lenient_speedup
    return time_us * speedup / 1e3 if time_us and speedup else None
