"""Runs an nvcc command sooner: nvcc's own steps, with the host's and the device's front ends side by side.

It stands in for nvcc as a child process, and becomes nvcc wherever it is in doubt.

nvcc reads a .cu three times in turn: cudafe++ for the host's part, cicc for the device's, and then g++. The
steps are known as nvcc 13.0 lists them. The two that run at once count as one compiler for `jobs`.
"""

import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

# What `nvcc --dryrun` lists for one architecture: two steps for the host, four for the device, then the rest.
_STEPS = (
    r".* -E .*\.cpp4\.ii\".*",
    r"cudafe\+\+ .* --gen_module_id_file .*",
    r".* -E .*\.cpp1\.ii\".*",
    r"\S*cicc\"? (?!.*--gen_module_id_file).*",
    r"ptxas .*",
    r"fatbinary .*",
    r"rm \S+\.fatbin",
    r".* -c .*\.cudafe1\.cpp\" .*",
)
PREPROCESSOR = re.compile(r'^.* -E .* -o (?P<made>"[^"\n]*\.cpp[14]\.ii").*', re.M)
_MODULE_ID = re.compile(r' --module_id_file_name "([\w./+-]+)"')
_VARIABLE = re.compile(r"(\w+)=(.*)")
_NOT_ITS_OWN_EXIT = range(126, 255)  # the shell's codes for a step that did not start, or was killed


@dataclass(frozen=True)
class Plan:
    """cicc would wait for cudafe++ only to read `module_id`, a name that it can make by itself."""

    env: dict[str, str]
    host: list[str]
    device: list[str]
    last: str
    module_id: str


def list_steps(command: Sequence[str]) -> str:
    """What `nvcc --dryrun` prints, as steps that a shell can run. Empty if nvcc refuses the command."""
    # nvcc makes its list of headers in a step that no shell can run, so the preprocessors write theirs.
    has_list = list(command[-7:-5]) == ["-MD", "-MF"]
    plain = [*command[:-7], *command[-4:]] if has_list else command
    listing = subprocess.run([*plain, "--dryrun"], capture_output=True, text=True, errors="surrogateescape")
    if listing.returncode or listing.stdout:
        return ""
    if not has_list:
        return listing.stderr
    names = (shlex.quote(command[-5] + (f".{at}" if at else "")) for at in itertools.count())
    return PREPROCESSOR.sub(lambda step: f"{step[0]} -MD -MF {next(names)}", listing.stderr)


def read_steps(listing: str) -> tuple[dict[str, str], list[str]]:
    """The variables and the steps. There are none if the listing holds anything else."""
    if not all(line.startswith("#$ ") for line in listing.splitlines()):
        return {}, []
    lines = [line[3:] for line in listing.splitlines()]
    env = {found[1]: found[2] for line in lines if (found := _VARIABLE.fullmatch(line))}
    return env, [line for line in lines if not _VARIABLE.fullmatch(line)]


def read_plan(listing: str) -> Plan | None:
    """None unless `nvcc --dryrun` printed the known steps, and nothing else."""
    env, steps = read_steps(listing)
    if len(steps) != len(_STEPS) or not all(map(re.fullmatch, _STEPS, steps)):
        return None
    module_id = _MODULE_ID.search(steps[1])
    if not module_id or module_id[0] not in steps[3]:
        return None
    steps[3] = steps[3].replace(
        module_id[0], f' --gen_module_id_file --module_id_file_name "{module_id[1]}.device"'
    )
    return Plan(env, steps[:2], steps[2:6], steps[7], module_id[1])


def main() -> NoReturn:
    run(sys.argv[1:])


def run(command: Sequence[str]) -> NoReturn:
    plan = read_plan(list_steps(command))
    if plan and (ended := follow(plan)) and is_own_exit(ended[0]):
        end(*ended)
    become(command)


def is_own_exit(code: int) -> bool:
    return code >= 0 and code not in _NOT_ITS_OWN_EXIT


def end(code: int, output: bytes) -> NoReturn:
    """Does not wait for steps that still run, such as the device's after an error in the host's."""
    sys.stderr.buffer.write(output)
    sys.stderr.flush()
    os._exit(code)


def become(command: Sequence[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would hand that on
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))


def follow(plan: Plan) -> tuple[int, bytes] | None:
    """The exit code and the output that nvcc would give. None if the sides name the module differently."""
    env = os.environ | plan.env
    device = ThreadPoolExecutor(1).submit(run_steps, plan.device, env)
    code, output = run_steps(plan.host, env)
    if code:
        return code, output
    code, more = device.result()
    if code:
        return code, output + more
    names = [Path(plan.module_id + suffix) for suffix in ("", ".device")]
    if not all(map(Path.exists, names)) or names[0].read_bytes() != names[1].read_bytes():
        return None
    code, last = run_steps([plan.last], env)
    return code, output + more + last


def run_steps(steps: Sequence[str], env: Mapping[str, str]) -> tuple[int, bytes]:
    output = b""
    for step in steps:
        done = subprocess.run(step, shell=True, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output += done.stdout
        if done.returncode:
            return done.returncode, output
    return 0, output
