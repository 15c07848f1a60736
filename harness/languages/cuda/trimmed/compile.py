"""Stands in for a compiler as a child process, and trims the text between the preprocessor and the rest.

After a failure that trimming may have caused, the compiler's own command runs and gives the outcome.
"""

import contextlib
import gc
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from harness.languages.cuda import overlap
from harness.languages.cuda.trimmed.errors import are_own
from harness.languages.cuda.trimmed.statements import Unreadable
from harness.languages.cuda.trimmed.task import Task, Terms
from harness.languages.cuda.trimmed.text import trim

TRIMMED = "was compiled without the declarations of torch's that it cannot reach"
UNTRIMMED = "did not compile when trimmed, so the whole headers decide"
_LOST = ".lost"
_WHOLE = ".whole"


def main() -> NoReturn:
    task, command = Task(**json.loads(sys.argv[1])), sys.argv[2:]
    source, whole = command[-3], None
    if task.expects_doubt and task.in_parallel:
        whole = ThreadPoolExecutor(1).submit(_compile_aside, command)
    code, output = _by_nvcc(command, task) if task.by_nvcc else _by_cxx(command, task)
    if code == 0 and not (whole and whole.done() and whole.result().returncode > 0):
        overlap.end(0, output)
    if code and overlap.is_own_exit(code) and are_own(output.decode(errors="replace"), source, _lost(source)):
        overlap.end(code, output)
    print(source, UNTRIMMED)
    if whole and (done := whole.result()).returncode >= 0:
        for name in (command[-5], command[-1]):
            with contextlib.suppress(FileNotFoundError):
                os.replace(name + _WHOLE, name)
        overlap.end(done.returncode, done.stdout)
    if task.by_nvcc and task.in_parallel:
        overlap.run(command)
    overlap.become(command)


def trim_file() -> None:
    """Its arguments are the Terms and a preprocessed file, which is rewritten where it can be read."""
    gc.disable()  # it makes many objects and no cycles, and ends at once
    terms, path = Terms(**json.loads(sys.argv[1])), Path(sys.argv[2])
    text = path.read_bytes().decode("latin-1")
    with contextlib.suppress(Unreadable):
        if (trimmed := trim(text, terms)).text != text:
            source = text.partition('"')[2].partition('"')[0]
            with open((source + _LOST).encode("latin-1"), "ab") as lost:  # each of nvcc's sides adds to it
                lost.write(" ".join([*trimmed.lost, ""]).encode("latin-1"))
            path.write_bytes(trimmed.text.encode("latin-1"))
            if not path.name.endswith(".cpp1.ii"):  # once for a source, and not again for its device code
                print(source, TRIMMED)


def _lost(source: str) -> set[str]:
    path = Path(source + _LOST)
    return set(path.read_text("latin-1").split()) if path.exists() else set()


def _by_cxx(command: Sequence[str], task: Task) -> tuple[int, bytes]:
    """The command ends with `-MD -MF list -c source -o object`."""
    source, text = command[-3], f"{command[-3]}.ii"
    steps = (
        [*command[:-4], "-E", source, "-o", text],
        [*task.trimmer, text],
        [*command[:-7], "-c", text, *command[-2:]],
    )
    return overlap.run_steps(list(map(shlex.join, steps)), os.environ)


def _by_nvcc(command: Sequence[str], task: Task) -> tuple[int, bytes]:
    def trimming(steps: Sequence[str]) -> list[str]:
        trimmer = shlex.join(task.trimmer)
        return [
            overlap.PREPROCESSOR.sub(lambda it: f"{it[0]} && {trimmer} {it['made']}", step) for step in steps
        ]

    listing = overlap.list_steps(command)
    if task.in_parallel and (plan := overlap.read_plan(listing)):
        plan = replace(plan, host=trimming(plan.host), device=trimming(plan.device))
        if ended := overlap.follow(plan):
            return ended
    env, steps = overlap.read_steps(listing)
    # nvcc lists the removal of files that it may not have made.
    steps = [step for step in steps if not step.startswith("rm ")]
    return overlap.run_steps(trimming(steps), os.environ | env) if steps else (1, b"")


def _compile_aside(command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    renamed = [*command[:-5], command[-5] + _WHOLE, *command[-4:-1], command[-1] + _WHOLE]
    return subprocess.run(renamed, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
