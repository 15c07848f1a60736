"""Reads KernelBench's eval_results.json, in each form that has been published."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.core.result import Result, Status
from harness.core.text import printable, read_id, read_text
from harness.core.unjudged import UNJUDGED
from harness.results.frame import records, rounded

NAME = "eval_results.json"
_MESSAGE_KEYS = (
    "compilation_error",
    "runtime_error",
    "correctness_issue",
    "other_error",
    "error",
    "not_judged",
)
_HINT = "Give the eval_results.json that KernelBench's eval_from_generations.py wrote."


def looks_like(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".json" and '"correctness"' in text


def read_eval_results(path: Path, text: str) -> list[Result]:
    """Its times are in milliseconds, whatever KernelBench's comments say."""
    try:
        loaded = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.", _HINT) from None
    return [_result(level, number, entry, path) for level, number, entry in _entries(loaded, path)]


def with_baseline_times(results: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Fills in lenient speedups from a file such as KernelBench's baseline_time_torch.json.

    Times from other hardware are refused. Where either side names none, that cannot be checked.
    """
    try:
        times = {
            place: (*place, _microseconds(stats["mean"]), str(stats.get("hardware") or ""))
            for level, problems in json.loads(read_text(path)).items()
            for name, stats in problems.items()
            if stats and (place := kernelbench.level_and_number(f"{level}_{name}"))
        }
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        times = {}
    if not times:
        hint = "Give a file from KernelBench's results/timing/."
        raise UsageError(f"{path} does not list mean times by level and problem.", hint)
    types = {"level": "Int64", "problem_id": "Int64", "baseline_us": "float64", "hardware": "object"}
    baselines = pd.DataFrame(list(times.values()), columns=[*types], dtype=object).astype(types)
    joined = results.merge(baselines, how="left", on=["level", "problem_id"])
    speedups = rounded(joined.baseline_us / joined.lenient_time_us)
    for row in records(joined[speedups.notna()].drop_duplicates(["hardware", "device", "device_name"])):
        device = row.device_name or ("the CPU" if row.device == "cpu" else None)
        if row.hardware and device and row.hardware.lower().split() != device.lower().split():
            message = f"{path} was timed on {row.hardware}, and {row.problem}/{row.solution} on {device}."
            hint = "Give times from the same hardware, or judge the samples with `run`, which times both."
            raise UsageError(message, hint)
    return joined.assign(lenient_speedup=joined.lenient_speedup.fillna(speedups))[results.columns]


def _entries(loaded: Any, path: Path) -> Iterator[tuple[int, int, Any]]:
    """By problem, one sample or a list of them; or one list, whose entries name their own problems."""
    if isinstance(loaded, list):
        for index, entry in enumerate(loaded, 1):
            named = isinstance(entry, dict) and entry.get("solution_id")
            if not (found := kernelbench.SAMPLE_FILE.match(str(named))):
                raise UsageError(f"{path}: entry {index} has no solution_id that names its problem.", _HINT)
            yield int(found[1]), int(found[2]), entry | {"sample_id": int(found[3])}
        return
    if not isinstance(loaded, dict) or not all(re.fullmatch(r"\d{1,9}", key) for key in loaded):
        raise UsageError(f"{path} does not list results by problem number.", _HINT)
    level = _level(path)
    for number, samples in loaded.items():
        for entry in samples if isinstance(samples, list) else [samples]:
            yield level, int(number), entry


def _level(path: Path) -> int:
    """The file does not say, but its surroundings do."""
    folder = path.absolute().parent
    levels = {
        int(found[1]) for file in folder.iterdir() if (found := kernelbench.SAMPLE_FILE.match(file.name))
    }
    if len(levels) == 1:
        return levels.pop()
    with contextlib.suppress(UsageError):
        if found := re.search(r"(?m)^level: *(\d{1,9})", read_text(folder / "generation_config.yaml")):
            return int(found[1])
    for name in (path.name, folder.name):
        if found := re.search(r"(?i)level_?(\d{1,9})", name):
            return int(found[1])
    hint = "Put the level in the name of the file or its folder, as in level1_eval_results.json."
    raise UsageError(f"{path} does not say which level it is of.", hint)


def _result(level: int, number: int, entry: Any, path: Path) -> Result:
    match entry:
        case {"compiled": bool() | None as compiled, "correctness": bool() | None as correct} if (
            sample := read_id(entry.get("sample_id", 0))
        ) is not None:
            pass
        case _:
            raise UsageError(
                f"{path}: problem {number} lacks a valid compiled, correctness or sample_id.", _HINT
            )
    metadata = entry["metadata"] if isinstance(entry.get("metadata"), dict) else {}
    stats = entry["runtime_stats"] if isinstance(entry.get("runtime_stats"), dict) else {}
    hardware = metadata.get("hardware") or stats.get("hardware")
    unjudged = Result(
        problem=kernelbench.problem_name(level, number),
        solution=kernelbench.sample_name(sample),
        case="default",
        backend="unknown",
        device="cpu" if metadata.get("device") == "cpu" else "cuda:0",
        status=Status.SKIPPED,
        message=next((printable(str(metadata[key])) for key in _MESSAGE_KEYS if metadata.get(key)), None),
        protocol=kernelbench.PROTOCOL,
        device_name=str(hardware) if hardware else None,
    )
    if (own_status := str(metadata.get("kernelgauge")).partition("/")[0]) in UNJUDGED:  # in our own export
        return replace(unjudged, status=Status(own_status))
    if compiled is None or (compiled and correct is None):
        return unjudged
    correct = compiled and correct
    status = Status.RUNTIME_ERROR if "runtime_error" in metadata else Status.INCORRECT
    time_us, reference_us = (
        _microseconds(entry.get(key)) if correct else None for key in ("runtime", "ref_runtime")
    )
    speedup = reference_us / time_us if time_us and reference_us else None
    return replace(
        unjudged,
        status=Status.PASS if correct else status if compiled else Status.COMPILE_ERROR,
        time_us=time_us,
        reference_time_us=reference_us,
        speedup=speedup,
        lenient=kernelbench.CORRECT
        if correct
        else kernelbench.INCORRECT
        if compiled
        else kernelbench.NOT_COMPILED,
        lenient_time_us=time_us,
        lenient_speedup=speedup,
        method="kernelbench" if time_us else None,
    )


def _microseconds(milliseconds: Any) -> float | None:
    """KernelBench writes -1 for what it did not measure."""
    try:
        number = msgspec.convert(milliseconds, float, strict=False)  # also from text
    except msgspec.ValidationError:
        return None
    return 1e3 * number if 0 < number < 1e300 else None
