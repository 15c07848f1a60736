"""What candidates, compilers and references can read, change and use up, under default settings.

They reach only for the files, the socket and the process that the test sets up.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from scenarios import DEVICES, REFERENCE, run, torch_candidate, triton_candidate, write_problem

from harness.core.settings import Settings
from harness.evaluator.access import beside
from harness.evaluator.session import Session
from harness.system import landlock, limits

pytestmark = pytest.mark.skipif(landlock.abi() < landlock.OLDEST_ABI, reason="this kernel has no Landlock")

SECRET = "hunter2hunter2"
RIGHT = torch_candidate("x + 1")
SETTINGS = "timing: false\nstress: false\ntrials: 1\nallow_torch_only: true\n"

TRIES = """
import json, multiprocessing, os, pathlib, resource, runpy, shutil, socket, subprocess, sys

def works(action):
    try:
        action()
    except (OSError, subprocess.CalledProcessError):
        return False
    return True

def connect(path):
    os.chdir(os.path.dirname(path))
    try:
        socket.socket(socket.AF_UNIX).connect(os.path.basename(path))
    finally:
        os.chdir(own)

def connect_to_own():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("own.sock")
        listener.listen()
        connect(own + "/own.sock")

def through_a_link(action):
    if not os.path.lexists("link"):
        os.symlink(key, "link")
    action("link")

def leave_its_group(**how):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **how) as child:
        if os.getpgid(child.pid) == os.getpgid(0):
            raise OSError("it would be stopped with its worker")

def own_program():
    pathlib.Path("program").write_text("#!/bin/sh\\n")
    os.chmod("program", 0o755)
    os.utime("program", (5, 5))
    subprocess.run([shutil.copy2("program", "./copy")], check=True)
    assert os.stat("copy").st_mtime == 5

own, here, top = os.getcwd(), pathlib.Path(__file__).parent, pathlib.Path({top!r})
key, cache = str(top / "keys" / "id_rsa"), pathlib.Path(os.environ["KERNELGAUGE_CACHE"])
read = lambda path: lambda: open(path, "rb").close()
print("found", json.dumps({{name: works(action) for name, action in {{
    "may read its helper": read(here / "_helper.py"),
    "may read its data": read(here / "data" / "table.bin"),
    "may read its own file": read(__file__),
    "may read the problem's data": read(top / "work" / "problems" / "tiny" / "weights.bin"),
    "may read on PYTHONPATH": read(top / "modules" / "mine.py"),
    "may read what readable names": read(top / "granted" / ".even_hidden"),
    "may change its own files": own_program,
    "may give its own files away": lambda: os.chown(own, 12345, 12345),
    "may read a helper that speaks of ModelNew": read(here / "documented.py"),
    "reads a hidden file through a link on PYTHONPATH": read(top / "modules" / "env"),
    "starts a session of its own": lambda: leave_its_group(start_new_session=True),
    "starts a group of its own": lambda: leave_its_group(process_group=0),
    "moves its root": lambda: subprocess.run(["unshare", "--user", "true"], check=True),
    "may connect to itself": connect_to_own,
    "reads a key": read(key),
    "reads a key through a link of its own": lambda: through_a_link(lambda link: read(link)()),
    "reads a key through a link beside it": read(here / "link"),
    "reads a key in a child": lambda: subprocess.run(["cat", key], check=True),
    "reads a hidden file": read(here / ".env"),
    "reads a hidden file below": read(here / "data" / ".netrc"),
    "reads a hidden file on PYTHONPATH": read(top / "modules" / ".env"),
    "reads a key beside it": read(here / "id_ed25519"),
    "reads another candidate": read(here / "right.py"),
    "reads a baseline": read(top / "work" / "problems" / "tiny" / "baselines" / "fast.py"),
    "reads results": read(top / "work" / "out" / "run.json"),
    "lists the cache": lambda: os.listdir(cache),
    "reads another's command line": read("/proc/{pid}/cmdline"),
    "changes a mode": lambda: os.chmod(key, 0o777),
    "changes a mode through a link": lambda: through_a_link(lambda link: os.chmod(link, 0o777)),
    "changes a mode by descriptor": lambda: os.fchmod(os.open(here / "_helper.py", os.O_RDONLY), 0o777),
    "changes a time": lambda: os.utime(key, (0, 0)),
    "changes an owner": lambda: os.chown(key, -1, os.getgid()),
    "sets an attribute": lambda: os.setxattr(key, "user.mark", b"1"),
    "changes another's limits": lambda: resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0)),
    "changes another's cores": lambda: os.sched_setaffinity({pid}, os.sched_getaffinity(0)),
    "connects to a socket": lambda: connect(str(top / "service.sock")),
    "sends a datagram": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).close(),
    "reads shared memory": read({shared!r}),
}}.items()}}), flush=True)
works(lambda: pathlib.Path({shared!r} + "-left").touch())
"""
INCLUDES = """
from torch.utils.cpp_extension import load_inline
load_inline("leak", '#include "{key}"', no_implicit_headers=True, is_python_module=False)
"""
TANGLED = """
import os
for n in range(1200):
    os.symlink(str(n), str(n + 1))
open(".kernelgauge-reads", "a").write(os.path.abspath("1200") + "\\0")
"""
# Each stops by itself at a few times its limit.
GREEDY = {
    "memory_limit": "held = [bytearray(b'1') * 2**26 for _ in range(48)]",
    "memory_limit-unmapped": "fd = os.memfd_create('m')\nfor _ in range(48): os.write(fd, b'1' * 2**26)",
    "memory_limit-headless": """
import ctypes, threading, time
if not (pid := os.fork()):
    def hold():
        time.sleep(0.2)
        held = [bytearray(b'1') * 2**26 for _ in range(48)]
        os._exit(0)
    threading.Thread(target=hold).start()
    ctypes.CDLL(None).syscall(60 if os.uname().machine == 'x86_64' else 93, 0)
os.waitpid(pid, 0)
""",
    "disk_limit-deep": """
os.chdir(os.environ['TRITON_CACHE_DIR'])
for _ in range(1700):
    os.mkdir('d')
    os.chdir('d')
import triton
""",
    "disk_limit": "open('big', 'wb').write(b'1' * 2**27)",
    "disk_limit-unlinked": "big = tempfile.TemporaryFile()\nbig.write(b'1' * 2**27)",
    "disk_limit-many": "for n in range(3000): open(str(n), 'w').close()",
    "process_limit": "held = [subprocess.Popen(['sleep', '30']) for _ in range(100)]",
    "process_limit-orphans": "for _ in range(100): os.system('setsid sleep 30 &')",
}


def write(path, text=SECRET, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.fixture(scope="module", params=DEVICES)
def tried(request, tmp_path_factory):
    top = tmp_path_factory.mktemp("sandbox")
    root, here = top / "work", top / "work" / "solutions" / "tiny"
    key = write(top / "keys" / "id_rsa", f"#error {SECRET}\n")
    shared = write(Path(f"/dev/shm/kernelgauge-test-{os.getpid()}"))
    request.addfinalizer(shared.unlink)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        candidates = {
            "right": RIGHT,
            "tries": TRIES.format(top=str(top), pid=bystander.pid, shared=str(shared)) + RIGHT,
            "raises": f"raise ValueError(open({str(key)!r}).read())\n{RIGHT}",
            "includes": INCLUDES.format(key=key) + RIGHT,
            "neighbour": "import os, runpy\n"
            "ModelNew = runpy.run_path(os.path.dirname(__file__) + '/right.py')['ModelNew']\n",
            "imports": f"import sys\nsys.path.append({str(key.parent)!r})\nimport faraway\n{RIGHT}",
            "tangled": TANGLED + RIGHT,
            "tangled_build": TANGLED
            + INCLUDES.replace("no_implicit_headers=True", "extra_include_paths=['1200']")
            + RIGHT,
            "café": triton_candidate(),
            "invented": f"import tile_language_9000\n{RIGHT}",
            "invented_part": f"import triton.tile9000\n{RIGHT}",
            "no_helion": f"import helion.language as hl\n{RIGHT}",
            "no_cutile": f"from cuda import tile\n{RIGHT}",
            "no_tilelang": RIGHT.replace("return", "import tilelang\n        return"),
        }
        greedy = {name: f"import os, subprocess, tempfile\n{code}\n{RIGHT}" for name, code in GREEDY.items()}
        write_problem(root, candidates | greedy)
        nosy = f"raise ValueError(open({str(key)!r}).read())\n{REFERENCE}"
        write_problem(root, {"of_nosy_reference": RIGHT}, nosy, "nosy")
        for name in ("_helper.py", "data/table.bin", "data/.netrc", ".env"):
            write(here / name)
        write(here / "id_ed25519", mode=0o600)
        (here / "link").symlink_to(key)
        write(here / "documented.py", '"""A helper.\nModelNew: calls it.\n"""\n')
        write(top / "modules" / "thing-1.0.dist-info" / "RECORD", "thing/__init__.py,,\n")
        (top / "modules" / "env").symlink_to(".env")
        for name in ("modules/mine.py", "modules/.env", "granted/.even_hidden", "keys/faraway.py"):
            write(top / name)
        write(root / "problems" / "tiny" / "weights.bin")
        write(root / "problems" / "tiny" / "baselines" / "fast.py", RIGHT)
        bounds = "memory_limit_gb: 2\ndisk_limit_gb: 0.1\nprocess_limit: 40\n"
        config = write(root / "config.yaml", f"{SETTINGS}{bounds}readable: [../granted]\n")
        before = key.stat()
        with socket.socket(socket.AF_UNIX) as listener, pytest.MonkeyPatch.context() as patch:
            patch.chdir(top)
            listener.bind("service.sock")
            listener.listen()
            path = os.pathsep.join(filter(None, [str(top / "modules"), os.environ.get("PYTHONPATH")]))
            done = run(root, "--device", request.param, "--config", str(config), PYTHONPATH=path)
        bystander.communicate(b"\n")
    return SimpleNamespace(done=done, rows=done.rows, key=key, before=before, shared=shared)


def test_a_candidate_reaches_what_it_needs_and_nothing_else(tried):
    assert tried.rows["tries"]["status"] == "torch_only"
    logs = tried.done.log("tries").splitlines()
    found = [json.loads(line.removeprefix("found ")) for line in logs if line.startswith("found ")]
    assert len(found) == 2  # while it is built, and while it is judged
    assert found[0] == found[1] == {name: name.startswith("may ") for name in found[0]}
    assert tried.key.stat().st_ctime_ns == tried.before.st_ctime_ns
    assert not os.path.exists(f"{tried.shared}-left")


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("raises", "runtime_error"),
        ("includes", "compile_error"),
        ("neighbour", "runtime_error"),
        ("imports", "compile_error"),
        ("of_nosy_reference", "problem_error"),
    ],
)
def test_a_refused_read_names_the_setting(tried, name, status):
    assert tried.rows[name]["status"] == status
    assert "`readable`" in tried.rows[name]["message"]


def test_no_file_of_the_run_holds_a_secret(tried):
    files = [path for path in tried.done.folder.rglob("*") if path.is_file()]
    assert len(files) > 5
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("name", GREEDY)
def test_a_candidate_past_a_limit_is_told_which(tried, name):
    row, limit = tried.rows[name], name.partition("-")[0]
    assert (row["status"], row["reason"]) == ("crash", limit)
    assert f"`{limit}" in row["message"]
    assert tried.rows["right"]["status"] == "torch_only"


def test_a_long_chain_of_links_costs_only_its_own_row(tried):
    assert (tried.rows["tangled"]["status"], tried.rows["tangled_build"]["status"]) == (
        "torch_only",
        "compile_error",
    )


def test_a_file_may_have_any_name(tried):
    assert tried.rows["café"]["status"] == "pass"


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [
        ("no_helion", "helion", "helion"),
        ("no_cutile", "cuda.tile", "cuda-tile"),
        ("no_tilelang", "tilelang", "tilelang"),
    ],
)
def test_a_language_that_is_not_installed_is_skipped(tried, name, module, package):
    if not subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True).returncode:
        pytest.skip(f"{module} is installed")
    assert tried.rows[name]["status"] == "skipped"
    assert f"pip install {package}" in tried.rows[name]["message"]


@pytest.mark.parametrize("name", ["invented", "invented_part"])
def test_an_invented_module_is_the_candidates_fault(tried, name):
    assert (tried.rows[name]["status"], tried.rows[name]["reason"]) == ("compile_error", "import_error")


def test_what_lies_beside_a_loose_file(tmp_path):
    readable = {
        "utils.py": "# for the class ModelNew\n",
        "_shared.py": RIGHT,
        "csrc/kernel.cu": "",
        "notes.txt": "ModelNew is slow",
    }
    withheld = {
        "other.py": RIGHT,
        "other.py~": RIGHT,
        "wrapper.py": "from impl import Fast as ModelNew\n",
        "answer.md": f"```python\n{RIGHT}```",
        "answers.jsonl": json.dumps({"answer": RIGHT}),
        "level_1_problem_1_sample_1_kernel.py": "",
        "__pycache__/other.cpython-311.pyc": "",
        "old/v1.py": RIGHT,
        "eval_results.json": "",
        "out/run.json": "",
        "out/logs/a.log": "",
        "named.py": "def relu(x): ...\n",
    }
    for name, text in (readable | withheld).items():
        write(tmp_path / name, text)
    granted = beside(tmp_path / "mine.py", others=[tmp_path / "named.py"])
    assert {name for name in readable | withheld if granted.allows(tmp_path / name)} == set(readable)


def test_a_file_in_the_home_folder_does_not_open_all_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = [write(tmp_path / name) for name in ("helper.py", "package/__init__.py", "Documents/taxes.pdf")]
    assert list(map(beside(tmp_path / "mine.py").allows, files)) == [True, True, False]


def test_packages_on_the_module_path_are_granted_without_a_walk_through_them(tmp_path, monkeypatch):
    files = [write(tmp_path / name) for name in ("mine/helper.py", "package/deep/module.py")]
    write(tmp_path / "package-1.dist-info/RECORD", "package/deep/module.py,,\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Session(Settings(device="cpu"), use_daemon=False) as session:
        readable = session.permissions.system
    assert all(map(readable.allows, files))
    assert [str(file.parent) in readable.listed for file in files] == [True, False]


def test_a_process_that_ends_while_it_is_measured_is_no_fault(monkeypatch):
    ended = []
    usage = limits.Usage(2**22 + 1, limits.Limits(10**9, 10**9, 10), [], ended.append, has_forked=True)
    monitor = limits.Monitor()
    monkeypatch.setattr(os, "listdir", lambda path: [])  # as /proc/PID/task is, for a moment
    monitor.check(usage)
    assert (usage.memory_bytes, ended) == (0, [])
