"""Judges one file with KernelBench: `_kernelbench_file.py REFERENCE CANDIDATE BACKEND FOLDER`.

The verdict goes to FOLDER/verdict.json. The arguments are the defaults of its eval_from_generations.py.
"""

import json
import sys
from pathlib import Path

import torch
from kernelbench.eval import eval_kernel_against_ref

_OUT_OF_MEMORY = ("out of memory", "OutOfMemoryError", "_ALLOC_FAILED", "can't allocate memory")


def judge(reference: Path, candidate: Path, backend: str, folder: Path) -> tuple[str, str]:
    try:
        result = eval_kernel_against_ref(
            reference.read_text(),
            candidate.read_text(),
            num_correct_trials=5,
            num_perf_trials=100,
            measure_performance=True,
            build_dir=str(folder / "build"),
            device=torch.device("cuda:0"),
            backend=backend,
        )
    except Exception as error:  # its script records these as failures too
        return "error", f"{type(error).__name__}: {error}"
    if result is None:  # it takes any compiler output with "lock" in it, as in blockIdx, for a lock's error
        return "not_compiled", "no result"
    verdict = "correct" if result.correctness else "incorrect" if result.compiled else "not_compiled"
    return verdict, str(result.metadata)


def main() -> None:
    reference, candidate, backend, folder = sys.argv[1:]
    verdict, message = judge(Path(reference), Path(candidate), backend, Path(folder))
    if any(sign in message for sign in _OUT_OF_MEMORY):
        verdict = "out_of_memory"
    Path(folder, "verdict.json").write_text(json.dumps({"verdict": verdict, "message": message[:600]}))


if __name__ == "__main__":
    main()
