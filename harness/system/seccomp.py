"""The system calls that Landlock does not cover: a filter refuses them, or hands them to broker.py."""

import ctypes
import errno
import fcntl
import os
import platform
import signal
import socket
import struct

# Each call's number on x86-64 and on arm64.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    **{"seccomp": (317, 277), "ioctl": (16, 29), "prctl": (157, 167), "rt_sigaction": (13, 134)},
    **{"fork": (57, None), "vfork": (58, None), "clone": (56, 220), "clone3": (435, 435)},
    **{"socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203)},
    **{"chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452)},
    **{"chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54)},
    **{"utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88)},
    **{"setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463)},
    **{"removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16)},
    **{"removexattrat": (466, 466), "file_setattr": (469, 469), "fallocate": (285, 47)},
    **{"add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219)},
    **{"io_uring_setup": (425, 425), "setns": (308, 268), "bpf": (321, 280), "ioprio_set": (251, 30)},
    **{"prlimit64": (302, 261), "setpriority": (141, 140), "sched_setaffinity": (203, 122)},
    **{"sched_setscheduler": (144, 119), "sched_setparam": (142, 118), "sched_setattr": (314, 274)},
    **{"shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "mq_open": (240, 180)},
    **{"semget": (64, 190), "semop": (65, 193), "semctl": (66, 191), "semtimedop": (220, 192)},
    **{"msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187)},
    **{"setsid": (112, 157), "setpgid": (109, 154), "timer_create": (222, 107), "fcntl": (72, 25)},
    **{"mq_unlink": (241, 181), "chroot": (161, 51), "pivot_root": (155, 41), "unshare": (272, 97)},
}
_NEWEST_KNOWN = 469
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_COLUMN, _ARCHITECTURE = _MACHINES.get(platform.machine(), (0, None))
NAMES = {number: name for name, both in _NUMBERS.items() if (number := both[_COLUMN]) is not None}
_NUMBER_OF = {name: number for number, name in NAMES.items()}

BY_PID = ("prlimit64", "sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr")
_BROKERED = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat"),
    *("chown", "fchown", "lchown", "fchownat"),
    *("connect", "fork", "vfork", "setpriority"),
)
_REFUSED = {
    errno.EPERM: (
        *("utime", "utimes", "futimesat", "ioprio_set", "chroot", "pivot_root", "unshare"),
        *("add_key", "request_key", "keyctl", "setns", "bpf"),
    ),
    # fallocate would fill a disk between two looks at it. Its callers fall back on writing.
    errno.EOPNOTSUPP: (*(name for name in _NUMBERS if "xattr" in name), "file_setattr", "fallocate"),
    # A filter cannot see the arguments of these. The C library falls back on clone. A timer could send
    # SIGCONT, and so wake a worker that is stopped while something else is timed.
    errno.ENOSYS: ("clone3", "io_uring_setup", "timer_create"),
}
_SYSTEM_V = tuple(name for name in _NUMBERS if name.startswith(("shm", "sem", "msg", "mq_")))
_FILE_SYSTEM_IOCTLS = (ord("f"), ord("X"), 0x94)  # chattr and its kin need no right to write
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_CLONE_PARENT, _CLONE_THREAD, _CLONE_NEWUSER = 0x8000, 0x10000, 0x10000000

_LOAD, _AND, _RETURN, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT = 0x20, 0x54, 0x06, 0x15, 0x25, 0x45
_ALLOW, _ASK, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_MODE_FILTER = 1
# Older kernels would otherwise turn on a mitigation that slows the CPU.
_FLAGS = 1 << 2 | 1 << 3  # SPEC_ALLOW, NEW_LISTENER
_UNINTERRUPTED = 1 << 5  # once the broker has the call; Linux 5.19 has it
_libc = ctypes.CDLL(None, use_errno=True)

Program = list[tuple[int, int, int, int]]


def restrict(allow_system_v: bool = False) -> int:
    """Binds the calling thread, which has given up new privileges. Returns the broker's descriptor."""
    if _ARCHITECTURE is None:
        raise OSError(f"seccomp: the system calls of {platform.machine()} are not known")
    program = _program(_ARCHITECTURE, allow_system_v)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    for flags in (_FLAGS | _UNINTERRUPTED, _FLAGS):
        numbers = map(ctypes.c_long, (_NUMBER_OF["seccomp"], _SET_MODE_FILTER, flags))
        if (listener := _libc.syscall(*numbers, header)) >= 0:
            return int(listener)
    raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")


def _program(architecture: int, allow_system_v: bool) -> Program:
    refuse, unknown = _give(_ERRNO | errno.EPERM), _give(_ERRNO | errno.ENOSYS)
    allow, ask = _give(_ALLOW), _give(_ASK)
    # A datagram names its receiver as it is sent, where the broker would not see it.
    connected = _when(socket.SOCK_STREAM, allow) + _when(socket.SOCK_SEQPACKET, allow)
    unix_only = _argument(0) + _when(socket.AF_UNIX, _argument(1, 0xF) + connected) + refuse
    on_files = [
        step for kind in _FILE_SYSTEM_IOCTLS for step in _when(kind << 8, _give(_ERRNO | errno.ENOTTY))
    ]
    # Each would hide a process from the count of what a child uses.
    hiding = _when(_PR_SET_DUMPABLE, refuse) + _when(_PR_SET_CHILD_SUBREAPER, refuse)
    waking = _argument(2) + _when(signal.SIGCONT, refuse) + allow  # a file could do what a timer could
    cloning = _when(_CLONE_THREAD, allow, _IF_ANY_BIT) + _when(
        _CLONE_PARENT | _CLONE_NEWUSER, refuse, _IF_ANY_BIT
    )
    rules = {
        "ioctl": _argument(1, 0xFF00) + on_files + allow,  # first, since CUDA makes so many
        "prctl": _argument(0) + hiding + allow,
        "fcntl": _argument(1) + _when(fcntl.F_SETSIG, waking) + allow,
        "clone": _argument(0) + cloning + ask,
        "rt_sigaction": _argument(0) + _when(signal.SIGCHLD, ask) + allow,
        **dict.fromkeys(("socket", "socketpair"), unix_only),
        **dict.fromkeys(BY_PID, _argument(0) + _when(0, allow) + ask),
        **dict.fromkeys(_BROKERED, ask),
        # They seem to succeed. A process outside the group would go on while its worker is stopped.
        **dict.fromkeys(("setsid", "setpgid"), _give(_ERRNO)),
        **{name: _give(_ERRNO | number) for number, names in _REFUSED.items() for name in names},
        **dict.fromkeys(() if allow_system_v else _SYSTEM_V, unknown),
    }
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), *unknown, (_LOAD, 0, 0, 0)]
    program += _when(_NEWEST_KNOWN, unknown, _IF_ABOVE)
    for name, rule in rules.items():
        if name in _NUMBER_OF:
            program += _when(_NUMBER_OF[name], rule)
    return program + allow


def _argument(index: int, mask: int = 0xFFFFFFFF) -> Program:
    """Loads its lower half."""
    return [(_LOAD, 0, 0, 16 + 8 * index), (_AND, 0, 0, mask)]


def _when(value: int, steps: Program, test: int = _IF_EQUAL) -> Program:
    return [(test, 0, len(steps), value), *steps]


def _give(action: int) -> Program:
    return [(_RETURN, 0, 0, action)]
