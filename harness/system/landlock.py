"""Landlock, with which a process gives up rights for itself and all that it starts."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable
from typing import Any

OLDEST_ABI = 2  # the first forbids moving a file between folders, which Triton's cache does

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # REMOVE_DIR to REFER
_MAKE_DEVICE = 1 << 6 | 1 << 11
_BIND_AND_CONNECT_TCP = 0b11
_SCOPE_SIGNAL = 1 << 1
_libc = ctypes.CDLL(None, use_errno=True)


def abi() -> int:
    """0 where the kernel has no Landlock."""
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(writable: Iterable[str], may_signal: bool = False) -> None:
    """Binds the calling thread. Reading, executing and ioctls on devices are left alone."""
    version = abi()
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    attributes = struct.pack(
        "=QQQ",
        on_files | _CHANGE_FOLDER,
        _BIND_AND_CONNECT_TCP if version >= 4 else 0,
        _SCOPE_SIGNAL if version >= 6 and not may_signal else 0,
    )
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    for path in writable:
        try:
            fd = os.open(path, os.O_PATH)
        except OSError:
            continue
        on_folders = _CHANGE_FOLDER & ~_MAKE_DEVICE if stat.S_ISDIR(os.fstat(fd).st_mode) else 0
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", on_files | on_folders, fd), 0)
        # A rule holds for an inode, and procfs makes a new one for a folder that nobody keeps open.
        if not path.startswith("/proc/"):
            os.close(fd)
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(*arguments: Any) -> int:
    result = _libc.syscall(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return int(result)
