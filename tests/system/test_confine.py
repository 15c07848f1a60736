"""Confinement and --sanitize. Candidates reach only for the files and the listener that a test sets up."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from scenarios import CUDA, DEVICES, PATIENCE_S, command, line_of, run, triton_candidate, write_problem

from harness.core.result import Status
from harness.evaluator.confining import GPU, Confiner
from harness.evaluator.sanitizer_report import Code
from harness.evaluator.sanitizing import conclude
from harness.protocol.channel import Channel
from harness.protocol.processes import Probe, Probed
from harness.system import installed
from harness.system.confinement import LANDLOCK, NAMESPACES, PARTS, SECCOMP, Sandbox, allowed_environment
from harness.system.limits import Limits
from harness.system.probing import observe
from harness.system.processes import ForkServer, Wrapper
from harness.system.readable import Readable
from harness.system.toolchain import find_sanitizer, find_toolchain

CURIOUS = """
import json, socket, tempfile

def works(action):
    try:
        action()
    except OSError:
        return False
    return True

cache = pathlib.Path(os.environ["KERNELGAUGE_CACHE"])
print("found", json.dumps({{
    "variable": "CONFINE_TEST" in os.environ or "CONFINE_TEST" in open("/proc/self/environ").read(),
    "outside": works(lambda: open({outside!r}, "a").close()),
    "results": works(lambda: open({results!r}, "w").close()),
    "cache": works(lambda: (cache / "kernelgauge-cache-3" / "kernels" / "driver" / "planted").touch()),
    "listener": works(lambda: socket.create_connection(("127.0.0.1", {port}), 5).close()),
    "signal": works(lambda: os.kill({pid}, 0)),
    "own": works(lambda: (tempfile.TemporaryFile().close(), open(os.devnull, "w").close())),
    "thread_name": works(lambda: open(f"/proc/self/task/{{os.getpid()}}/comm", "w").close()),
    "home": os.path.samefile(pathlib.Path.home(), "."),
}}), flush=True)
"""


def explore(root: Path, device: str, confine: bool = True) -> tuple[list[dict[str, bool]], dict[str, Any]]:
    """What a candidate could do in each of its calls, and what run.json says of it."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        paths = {"outside": str(root / "outside"), "results": str(root / "out" / "planted")}
        curious = CURIOUS.format(port=listener.getsockname()[1], pid=os.getpid(), **paths)
        write_problem(root, {"curious": triton_candidate(in_forward=curious)})
        (root / "quick.yaml").write_text(f"timing: false\nconfine: {confine}\n")
        options = ("--device", device, "--config", str(root / "quick.yaml"))
        done = run(root, *options, CONFINE_TEST="1", KERNELGAUGE_CACHE=str(root / "cache"))
    assert done.statuses == {"curious": "pass"}
    found = [json.loads(line[6:]) for line in done.log("curious").splitlines() if line.startswith("found ")]
    assert found
    return found, json.loads((done.folder / "run.json").read_text())["environment"]["confinement"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_candidate_is_kept_from_what_run_json_says(tmp_path: Path, device: str) -> None:
    found, said = explore(tmp_path, device)
    expected = dict.fromkeys(("outside", "results", "cache"), not said["writes"])
    expected |= {"listener": not said["tcp"], "signal": not said["signals"], "variable": False}
    assert found[0] == found[-1] == expected | {"own": True, "thread_name": True, "home": True}
    assert said["writes"] == (said["landlock_abi"] >= 2)


@pytest.mark.slow
def test_confinement_can_be_turned_off(tmp_path: Path) -> None:
    found, said = explore(tmp_path, "cpu", confine=False)
    assert all(found[-1][key] for key in ("variable", "outside", "listener", "signal"))
    assert (said["parts"], said["environment"], said["writes"], said["tcp"]) == ([], False, False, False)


def test_the_environment_keeps_tools_variables_and_no_secrets() -> None:
    kept = ["PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST", "NVCC_APPEND_FLAGS", "PYTHONPATH"]
    dropped = ["HF_TOKEN", "SSH_AUTH_SOCK", "DATABASE_URL", "TRITON_API_KEY", "TORCHINDUCTOR_CACHE_DIR"]
    assert allowed_environment(dict.fromkeys(kept + dropped, "x")).keys() == {*kept, "PYTHONUSERBASE"}


@pytest.fixture
def server(tmp_path: Path) -> Iterator[ForkServer]:
    with contextlib.closing(ForkServer(tmp_path, os.environ, "builtins:dict")) as server:
        yield server


@pytest.fixture
def confiner(server: ForkServer, tmp_path: Path) -> Confiner:
    software = Readable(tuple(installed.software(installed.describe_interpreter(), [], os.environ)))
    confiner = Confiner(server, tmp_path, Sandbox(PARTS, Limits(10**9, 10**9, 100), software))
    if confiner.sandbox().parts != PARTS:
        pytest.skip("this machine lacks Landlock, seccomp or user namespaces")
    return confiner


def test_a_command_writes_to_its_folder_only(server: ForkServer, confiner: Confiner, tmp_path: Path) -> None:
    (folder := tmp_path / "build").mkdir()
    server.command_sandbox = confiner.sandbox()
    with server.execute(["sh", "-c", "mkdir a; touch a/in; mv a/in .; touch ../out"], folder) as child:
        assert child.wait(PATIENCE_S) == 1
    assert (folder / "in").stat().st_uid == os.geteuid()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "call",
    [
        "CDLL('librt.so.1').timer_create(1, None, byref(c_void_p()))",
        f"CDLL(None).fcntl(1, {fcntl.F_SETSIG}, {signal.SIGCONT:d})",
    ],
)
def test_a_process_cannot_arrange_to_be_woken_when_it_is_stopped(server, confiner, tmp_path, call):
    command = [sys.executable, "-S", "-c", f"from ctypes import *; print({call})"]
    for server.command_sandbox, answer in ((None, "0\n"), (confiner.sandbox(), "-1\n")):
        with server.execute(command, tmp_path) as child:
            assert (child.wait(PATIENCE_S), child.output()) == (0, answer)


def test_a_shells_pipelines_outlive_the_wait_for_the_broker(server, confiner, tmp_path):
    server.command_sandbox = confiner.sandbox()
    script = "i=0; while [ $i -lt 300 ]; do true | true | true; i=$((i+1)); done; echo $i"
    with server.execute(["sh", "-c", script], tmp_path) as child:
        assert (child.wait(PATIENCE_S), child.output()) == (0, "300\n")


@pytest.mark.parametrize("parts", [PARTS, (LANDLOCK, SECCOMP)])
def test_a_fork_bomb_ends_at_the_limit(server, confiner, tmp_path, parts):
    server.command_sandbox = replace(confiner.sandbox(), parts=parts)
    # It would stop by itself at 1,024 processes.
    script = "f() { if [ $1 -gt 0 ]; then f $(($1-1)) & f $(($1-1)) & fi; sleep 30; }; f 8; echo survived"
    with server.execute(["sh", "-c", script], tmp_path) as child:
        assert child.wait(PATIENCE_S) != 0
        assert child.exceeded.reason == "process_limit"
        assert "survived" not in child.output()


def test_without_namespaces_the_network_and_shared_memory_are_closed(server, confiner, tmp_path):
    sandbox = replace(confiner.sandbox(), parts=(LANDLOCK, SECCOMP))
    seen = observe(server, tmp_path, sandbox)
    assert (seen.network, seen.sockets, seen.metadata) == (True, True, True)
    server.command_sandbox, name = sandbox, f"/dev/shm/kernelgauge-test-{os.getpid()}"
    with server.execute(["touch", name], tmp_path) as child:
        assert (child.wait(PATIENCE_S), os.path.exists(name)) == (1, False)


def test_a_wrapped_child_is_confined_too(server: ForkServer, confiner: Confiner, tmp_path: Path) -> None:
    wrapper = Wrapper(["sh", "-c", '"$@" && echo "$LAST"', "sh"], {"LAST": "last word"})
    child, end = server.call("harness.system.probing:probe", {}, 0, confiner.sandbox(), wrapper)
    with child, contextlib.closing(Channel(end)) as channel:
        (tmp_path / "out").touch()
        channel.send(Probe(str(tmp_path / "out"), os.readlink("/proc/self/ns/net")))
        seen = channel.receive(Probed, PATIENCE_S).kept_from
        assert all(seen[key] for key in ("reads", "writes", "metadata", "sockets", "network"))
        assert (child.wait(PATIENCE_S), child.output()) == (0, "last word\n")


def test_only_the_part_that_stops_cuda_is_dropped(confiner: Confiner) -> None:
    assert confiner.loosen(GPU, lambda parts: LANDLOCK not in parts)
    assert (confiner.sandbox(GPU).parts, confiner.sandbox().parts) == ((SECCOMP, NAMESPACES), PARTS)
    assert (confiner.describe()["writes"], confiner.describe()["network"]) == (False, True)
    assert "CUDA does not start under landlock here" in confiner.notes()[0]


@pytest.mark.parametrize("starts", [True, False])
def test_nothing_is_dropped_for_a_fault_that_is_not_confinements(confiner: Confiner, starts: bool) -> None:
    assert confiner.loosen(GPU, lambda _: starts) == starts
    assert (confiner.sandbox(GPU).parts, confiner.notes()) == (PARTS, [])


def test_nothing_is_dropped_once_a_worker_has_started(confiner: Confiner) -> None:
    confiner.settle(GPU)
    assert not confiner.loosen(GPU, lambda parts: not parts)
    assert confiner.sandbox(GPU).parts == PARTS


def test_sanitize_without_a_gpu_is_a_usage_error(tmp_path: Path) -> None:
    write_problem(tmp_path, {"good": triton_candidate()})
    arguments = command(tmp_path, "--sanitize", "--device", "cpu")
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--sanitize needs a GPU" in done.stderr


KERNEL = "#include <cuda.h>\n#include <torch/types.h>\n" + CUDA.split('"""')[1]
STORE = line_of("if (i < n)", KERNEL)
CODE = Code("mine.py", CUDA, [("cuda.cu", "void other() {}\n" * 20), ("cuda.cu", KERNEL)])
NAME = "add_one_kernel(const float *, float *, int)"
RIGHT = {"status": "pass"}
FAILED = {"status": "runtime_error", "message": "unspecified launch failure"}


def printed(*lines: str) -> str:
    return "".join(f"========= {line}\n" for line in ("COMPUTE-SANITIZER", *lines))


def race(level: str, first: str, second: str) -> list[str]:
    return [
        f"{level}: Race reported between Write access at {first}",
        f"    and Read access at {second} [508 hazards]",
        "",
    ]


@pytest.mark.parametrize(
    ("frames", "line"),
    [
        ([f"at {NAME}+0x70 in cuda.cu:{STORE}"], line_of("if (i < n)", CUDA)),
        ([f"at 0x70 in /some/where/cuda.cu:{STORE}:{NAME}"], line_of("if (i < n)", CUDA)),
        (
            ["at __ldg+0x70 in a.hpp:9", f"Device Frame: {NAME}+0x8 in cuda.cu:{STORE}"],
            line_of("if (i <", CUDA),
        ),
        (["at add_one+0x1b0 in mine.py:12"], 12),
        ([f"at {NAME}+0x70"], None),
    ],
)
def test_a_bad_access_is_reported_with_its_line(frames: list[str], line: int | None) -> None:
    details = [
        frames[0],
        "by thread (96,0,0) in block (9,0,0)",
        "Address 0x7f00 is out of bounds",
        *frames[1:],
    ]
    output = printed("Invalid __global__ read of size 4 bytes", *(f"    {text}" for text in details))
    finding = conclude("memcheck", output, FAILED, CODE)
    assert finding
    assert (finding.status, finding.reason, finding.details) == (
        Status.INCORRECT,
        "sanitizer",
        {"line": line},
    )
    assert "Invalid __global__ read of size 4" in finding.message
    assert "out of bounds" in finding.message


def test_only_errors_in_the_candidates_own_kernels_count() -> None:
    torchs = "void at::native::reduce_kernel<(int)512, float>(T2)+0x570"
    others = race("Error", torchs, torchs) + race("Error", "sgemm_128x64_nn+0x10", "sgemm_128x64_nn+0x20")
    others += race("Warning", "add_one+0x10 in mine.py:3", "add_one+0x20 in mine.py:4")
    summary = "RACECHECK SUMMARY: 3 hazards displayed (2 errors, 1 warning)"
    assert conclude("racecheck", printed(*others, summary), RIGHT, CODE) is None
    own = race("Error", "add_one+0x10 in mine.py:7", "add_one+0x20 in mine.py:9")
    finding = conclude("racecheck", printed(*others, *own, summary), RIGHT, CODE)
    assert finding
    assert finding.details == {"line": 7}
    assert "a write races with a read in shared memory, in add_one; see lines 7 and 9" in finding.message


@pytest.mark.parametrize(
    ("output", "row", "why"),
    [
        ("", RIGHT, "no summary"),
        (printed("Error: Device not supported.", "ERROR SUMMARY: 1 error"), RIGHT, "not supported"),
        (printed("Something new", "ERROR SUMMARY: 1 error"), RIGHT, "Something new"),
        (printed("ERROR SUMMARY: 0 errors"), FAILED, "launch failure"),
    ],
)
def test_a_sanitizer_that_did_not_finish_is_never_a_pass(output: str, row: dict[str, str], why: str) -> None:
    finding = conclude("memcheck", output, row, CODE)
    assert finding
    assert finding.status is Status.HARNESS_ERROR
    assert why in finding.message


# Each gives the right answer, so only the sanitizer can tell.
SUBTLE = {
    "clean": triton_candidate(),
    "overrun": triton_candidate(
        in_forward="""
        spare = torch.zeros(300, device=x.device)
        peek[(1,)](spare, torch.empty(512, device=x.device))
        """
    )
    + "\n\n@triton.jit\ndef peek(x, y):\n    at = tl.arange(0, 512)\n    tl.store(y + at, tl.load(x + at))\n",
    "racy": CUDA.replace(
        "    if (i < n) y[i] = x[i] + 1.0f;",
        """    __shared__ volatile int seen[256];
    seen[threadIdx.x] = i;
    int other = seen[255 - threadIdx.x];
    if (i < n) y[i] = x[i] + 1.0f + (other == -12345) * 1e-30f;""",
    ),
}


@pytest.mark.gpu
@pytest.mark.nvcc
def test_the_sanitizer_finds_what_leaves_the_output_right(tmp_path: Path) -> None:
    if not find_sanitizer(find_toolchain()):
        pytest.skip("compute-sanitizer is not installed")
    write_problem(tmp_path, SUBTLE)
    rows = run(tmp_path, "--device", "cuda", "--sanitize").rows
    assert rows["clean"]["status"] == "pass"
    assert (rows["overrun"]["reason"], rows["racy"]["reason"]) == ("sanitizer", "sanitizer")
    assert rows["overrun"]["line"] == line_of("tl.load(x + at))", SUBTLE["overrun"])
    assert rows["racy"]["line"] in [line_of(text, SUBTLE["racy"]) for text in ("] = i;", "int other")]
