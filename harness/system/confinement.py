"""What a worker or a compiler is kept from. docs/confinement.md says what that is worth."""

import contextlib
import ctypes
import glob
import os
import re
import site
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness.core.wire import Channel
from harness.system import landlock

NAMESPACES, LANDLOCK = "namespaces", "landlock"
PARTS = (LANDLOCK, NAMESPACES)
MAY_SIGNAL = "may-signal"  # among the parts of a judge, which pauses workers that are not its children

_ALLOWED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LANGUAGE|TZ|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX|CONDA_BUILD_SYSROOT"
    r"|CC|CXX|CPATH|C_INCLUDE_PATH|CPLUS_INCLUDE_PATH|LIBRARY_PATH|COMPILER_PATH|GCC_EXEC_PREFIX"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|GLIBC_TUNABLES|NVIDIA_TF32_OVERRIDE|NIX_(CC|CFLAGS|LD|BINTOOLS)\w*|PYTHON[A-Z]+"
    r"|(LC|CUDA|CUDNN|CUBLAS|CUBLASLT|NVCC|NV_COMPUTE_SANITIZER|TORCH|PYTORCH|TORCHINDUCTOR|TRITON|ATEN"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|KERNELGAUGE)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH")
# These name folders that a confined child cannot write to.
_SHARED_FOLDERS = ("TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_HOME", "CUDA_CACHE_PATH")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/shm", "/dev/dxg")
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def allowed_environment(env: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in env.items()
        if _ALLOWED.fullmatch(name) and not _SECRET.search(name) and name not in _SHARED_FOLDERS
    }
    return kept | {"PYTHONUSERBASE": site.getuserbase()}  # or Python would look for it under the new HOME


def without_own_tokens(env: Mapping[str, str]) -> dict[str, str]:
    """Even an unconfined child has no use for what opens the cluster or the service."""
    return {name: value for name, value in env.items() if not re.match(r"(RAY|KERNELGAUGE)_.*TOKEN", name)}


def enter_namespaces(parent: socket.socket) -> None:
    """For a process with one thread, whose parent is in `map_users`."""
    if _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"unshare: {os.strerror(ctypes.get_errno())}")
    parent.send(b".")
    if not parent.recv(1):
        raise OSError("the user namespace cannot be given its users")


def map_users(pid: int, child: socket.socket) -> None:
    """Keeps ids as they are. Only a parent can map them all, without which root reads less than it did."""
    with contextlib.suppress(OSError):
        if child.recv(1):
            Path(f"/proc/{pid}/setgroups").write_text("deny")
            for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
                ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
                target = Path(f"/proc/{pid}/{name}")
                try:
                    target.write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
                except OSError:
                    target.write_text(f"{own} {own} 1\n")
            child.send(b".")


def restrict(writable: Sequence[str], may_signal: bool = False) -> None:
    """Leaves the current folder and `writable` open to writes. CUDA names its threads through /proc/self."""
    landlock.restrict([".", *writable, *_DEVICES, *glob.glob("/dev/nvidia*"), "/proc/self"], may_signal)


def probe(fd: int) -> None:
    """Runs in a confined child, and reports what it finds itself kept from."""
    channel = Channel(fd)
    given = channel.receive()
    Path("inside").write_text("")  # a child that cannot do this is of no use

    def bind() -> None:
        with socket.socket() as tcp:
            tcp.bind(("127.0.0.1", 0))

    network = os.readlink("/proc/self/ns/net") != given["network"] if given["network"] else False
    channel.send(
        {
            "writes": _is_refused(lambda: open(given["outside"], "a").close()),
            "network": network,
            "tcp": network or _is_refused(bind),
            "signals": _is_refused(lambda: os.kill(os.getppid(), 0)),
        }
    )


def _is_refused(action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
