"""What a worker or a compiler is kept from. docs/confinement.md says what that is worth."""

import contextlib
import ctypes
import fnmatch
import glob
import os
import re
import resource
import site
import socket
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.protocol.processes import Rules
from harness.system import landlock
from harness.system.limits import Limits
from harness.system.readable import Readable, is_below

LANDLOCK, SECCOMP, NAMESPACES = PARTS = ("landlock", "seccomp", "namespaces")

_ALLOWED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LANGUAGE|TZ|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX|CONDA_BUILD_SYSROOT"
    r"|CC|CXX|CPATH|C_INCLUDE_PATH|CPLUS_INCLUDE_PATH|LIBRARY_PATH|COMPILER_PATH|GCC_EXEC_PREFIX"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|GLIBC_TUNABLES|NVIDIA_TF32_OVERRIDE|NIX_(CC|CFLAGS|LD|BINTOOLS)\w*|PYTHON[A-Z]+"
    r"|(LC|CUDA|CUDNN|CUBLAS|CUBLASLT|NVCC|NV_COMPUTE_SANITIZER|TORCH|PYTORCH|TORCHINDUCTOR|ATEN"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|KERNELGAUGE)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH")
# These name folders that a confined child cannot write to.
_SHARED_FOLDERS = ("TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/dxg")
_SHM, _SHM_SLACK_BYTES = "/dev/shm", 2**26  # room to pass the limit, so that the cause can be told
_CLONE_NEWUSER = 0x10000000
_CLONE_OTHERS = 0x00020000 | 0x08000000 | 0x40000000  # mounts, System V objects, the network
_MS_NOSUID_NODEV, _MS_REC_SLAVE = 0x6, 0x84000
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITIES_V3 = 0x20080522
_CAP_DAC_OVERRIDE, _CAP_SYS_ADMIN, _CAP_PERFMON = 1 << 1, 1 << 21, 1 << 38
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Sandbox:
    """How one child is confined. Its own folder is open to it too. Paths are real ones."""

    parts: tuple[str, ...]
    limits: Limits
    readable: Readable
    writable: tuple[str, ...] = ()

    def rules(self, folder: str) -> Rules:
        readable = self.readable
        needed = [folder, *self.writable, *readable.installed, *readable.own]
        shm = [os.path.realpath(_SHM)]
        is_in_shm = any(path.startswith(shm[0]) and is_below(path, shm) for path in needed)
        return Rules(
            self.parts,
            list(self.writable),
            ["/"] if readable.everything else [*readable.installed, *readable.own],
            list(readable.listed),
            # A new /dev/shm would hide what the child needs from the old one.
            shm_bytes=0 if is_in_shm else self.limits.disk_bytes + _SHM_SLACK_BYTES,
        )


def allowed_environment(env: Mapping[str, str], also: Collection[str] = ()) -> dict[str, str]:
    """`also` are names, which may end in *."""
    kept = {
        name: value
        for name, value in env.items()
        if (_ALLOWED.fullmatch(name) or any(fnmatch.fnmatchcase(name, each) for each in also))
        and not _SECRET.search(name)
        and name not in _SHARED_FOLDERS
    }
    return kept | {"PYTHONUSERBASE": site.getuserbase()}  # or Python would look for it under the new HOME


def without_own_tokens(env: Mapping[str, str]) -> dict[str, str]:
    """Even an unconfined child has no use for what opens the cluster or the service."""
    return {name: value for name, value in env.items() if not re.match(r"(RAY|KERNELGAUGE)_.*TOKEN", name)}


def enter_namespaces(parent: socket.socket, privileged: bool) -> None:
    """For a process with one thread, whose parent is in `map_users`.

    In a user namespace root would lack the rights that reading the GPU's counters takes.
    """
    if privileged and not _libc.unshare(_CLONE_OTHERS):
        return
    if _libc.unshare(_CLONE_NEWUSER | _CLONE_OTHERS):
        raise OSError(ctypes.get_errno(), f"unshare: {os.strerror(ctypes.get_errno())}")
    parent.send(b".")
    if not parent.recv(1):
        raise OSError("the user namespace cannot be given its users")


def mount_own_shm(size: int) -> bool:
    """For a process in its own namespaces. The files go when it does."""
    if _libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC_SLAVE), None):
        return False
    options = f"size={size},nr_inodes=65536".encode()
    return not _libc.mount(b"tmpfs", _SHM.encode(), b"tmpfs", ctypes.c_ulong(_MS_NOSUID_NODEV), options)


def drop_privileges(privileged: bool) -> None:
    """Root keeps its way past file modes, since Landlock decides what it reads."""
    with contextlib.suppress(OSError):  # if memory runs out after all, the kernel ends this first
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    kept = _CAP_DAC_OVERRIDE | (_CAP_SYS_ADMIN | _CAP_PERFMON if privileged else 0)
    header, held = (
        ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0)),
        (ctypes.c_uint32 * 6)(),
    )
    _libc.capget(header, held)
    # Effective, permitted and inheritable, each in two halves.
    held[:] = [each & kept >> 32 * (index // 3) for index, each in enumerate(held)]
    if _libc.capset(header, held):
        raise OSError(ctypes.get_errno(), f"capset: {os.strerror(ctypes.get_errno())}")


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


def restrict_files(rules: Rules) -> None:
    """CUDA names its threads through /proc/self.

    The rule covers only this process's folder there, so a program that it starts cannot read its own.
    """
    devices = [*_DEVICES, *glob.glob("/dev/nvidia*"), *([_SHM] if rules.shm_bytes else [])]
    writable = [".", *rules.writable, *devices, "/proc/self"]
    landlock.restrict(writable, rules.readable, rules.listed)
