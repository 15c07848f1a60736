"""Writes a group's lenient results as the files that KernelBench's analysis script reads."""

import json
import math
import re
from pathlib import Path
from typing import Any

from harness.core import kernelbench
from harness.core.errors import UsageError
from harness.report.scores import LENIENT, Group, Sample


def export(group: Group, parent: Path) -> Path:
    """Returns the folder, which is what that script calls a run."""
    case = group.case.removeprefix("default")
    folder = parent / re.sub(r"[^\w-]", "_", "_".join(filter(None, [group.run, f"level{group.level}", case])))
    results = {
        str(number): [_entry(index, sample) for index, sample in sorted(samples.items())]
        for number, samples in sorted(group.samples.items())
    }
    # A problem that is missing here would drop out of that script's denominator, and null would crash it.
    baseline = {
        f"{stem}.py": {"mean": _reference_ms(group.samples.get(number, {})) or math.nan}
        for number, stem in sorted(group.problems.items())
    }
    averages = {f"avg_pass@{k}": group.pass_at(k, LENIENT) for k in group.ks()}
    files = {
        "eval_results.json": results,
        "baseline.json": {f"level{group.level}": baseline},
        "pass_at_k_results.json": {"metadata": {"total_problems": len(baseline)}, "averages": averages},
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=1) + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.", "Name a writable folder.") from None
    return folder


def _entry(index: int, sample: Sample) -> dict[str, Any]:
    """Times are in milliseconds, and -1 where there is none."""
    runtime = sample.time_us / 1e3 if sample.time_us else -1.0
    metadata = {"hardware": sample.device_name, "kernelgauge": sample.why}
    if sample.message and sample.verdict != kernelbench.CORRECT:
        key = "correctness_issue" if sample.why.startswith(("incorrect", "pass")) else "runtime_error"
        metadata["compilation_error" if sample.verdict == kernelbench.NOT_COMPILED else key] = sample.message
    reference = _reference_ms({index: sample})
    return {
        "sample_id": index,
        "compiled": sample.verdict in (kernelbench.CORRECT, kernelbench.INCORRECT)
        or sample.why.startswith("built"),
        "correctness": sample.verdict == kernelbench.CORRECT,
        "metadata": metadata,
        "runtime": runtime,
        "runtime_stats": {"mean": runtime, "hardware": sample.device_name} if sample.time_us else {},
        "ref_runtime": reference or -1.0,
    }


def _reference_ms(samples: dict[int, Sample]) -> float | None:
    """As it was timed beside the first sample that has a time."""
    for _, sample in sorted(samples.items()):
        if sample.time_us and sample.lenient_speedup:
            return sample.time_us * sample.lenient_speedup / 1e3
    return None
