"""Runs KernelBench on a batch: a process a file, as many at once as cores and memory allow."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from _common import Deadline, Row

_PROCESS_BYTES = 4e9  # torch, a CUDA context and the compilers
_INPUT_COPIES = 2  # a trial's inputs are made while the last ones are still held


@dataclass(frozen=True)
class File:
    name: str
    reference: Path
    path: Path
    backend: str
    input_bytes: int

    @property
    def host_bytes(self) -> float:
        return _PROCESS_BYTES + _INPUT_COPIES * self.input_bytes


@dataclass(frozen=True)
class Limits:
    at_once: int
    memory_bytes: float
    timeout_s: float


class _Process:
    def __init__(self, file: File, folder: Path, env: dict[str, str]) -> None:
        self.file = file
        self._folder = folder
        self._started = time.monotonic()
        folder.mkdir(parents=True)
        script = Path(__file__).with_name("_kernelbench_file.py")
        with (folder / "output.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, script, file.reference, file.path, file.backend, folder],
                cwd=folder,
                env=env | {"TORCH_EXTENSIONS_DIR": f"{folder}/build", "TRITON_CACHE_DIR": f"{folder}/triton"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def outcome(self, timeout_s: float) -> Row | None:
        """None while it runs."""
        code, seconds = self._process.poll(), time.monotonic() - self._started
        if code is None and seconds < timeout_s:
            return None
        self.kill()
        with contextlib.suppress(OSError, ValueError):
            return {**json.loads((self._folder / "verdict.json").read_text()), "seconds": seconds}
        # Only the kernel's out-of-memory killer sends SIGKILL before we do.
        verdict = {None: "timeout", -signal.SIGKILL: "out_of_memory"}.get(code, "crash")
        output = (self._folder / "output.log").read_text(errors="replace")
        return {"verdict": verdict, "message": output[-600:], "seconds": seconds}

    def kill(self) -> None:
        """Ends its whole session, since ninja gives each compiler a process group of its own."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self._process.pid:
                    os.kill(pid, signal.SIGKILL)
        self._process.wait()


def environment(package_parent: Path) -> dict[str, str]:
    """Exits if KernelBench cannot run in it. Naming one architecture spares it compiling for others."""
    folders = [str(package_parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(folders),
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)]),  # for ninja
    }
    probe = "import torch, kernelbench.eval; print(*torch.cuda.get_device_capability(), sep='.')"
    done = subprocess.run([sys.executable, "-c", probe], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"KernelBench needs a GPU, and must import from {package_parent}:\n{done.stderr[-600:]}")
    return {"TORCH_CUDA_ARCH_LIST": done.stdout.split()[-1]} | env


def run_batch(
    files: Sequence[File], folder: Path, env: dict[str, str], limits: Limits, deadline: Deadline
) -> dict[str, Row]:
    """The verdicts of the files that ended before the deadline."""
    waiting = list(files)
    running: list[_Process] = []
    rows: dict[str, Row] = {}
    try:
        while (waiting or running) and deadline.left:
            for file in list(waiting):
                needed = file.host_bytes + sum(each.file.host_bytes for each in running)
                if not running or (len(running) < limits.at_once and needed <= limits.memory_bytes):
                    waiting.remove(file)
                    running.append(_Process(file, folder / file.name, env))
            time.sleep(0.05)
            for process in list(running):
                if row := process.outcome(limits.timeout_s):
                    running.remove(process)
                    rows[process.file.name] = row
    finally:
        for process in running:
            process.kill()
    return rows
