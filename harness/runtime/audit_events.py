"""Logs each file that a candidate or a reference reads or looks for, at once, in case it crashes."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from harness.core.reads import LOG_NAME, RAN_A_PROGRAM
from harness.runtime.torch_private import hide_from_dynamo

_EVENTS = frozenset(
    {"open", "import", "ctypes.dlopen", "os.listdir", "os.scandir", "subprocess.Popen", "os.system"}
)
_HOOKS = (__name__, "harness.worker.import_watch")  # they stand between a call and its event
_ASKS_NOTHING = "/libtvm_ffi.so"  # about the GPU, unlike other libraries
# A run records the versions that these belong to, and their modules are thousands.
_VERSIONED = ("torch", "torchgen", "functorch", "sympy", "mpmath", "numpy", "networkx", "harness")


def install(versioned: Iterable[str] = ()) -> "Log":
    log = Log([*_VERSIONED, *versioned])
    hide_from_dynamo(Log.on_event)
    sys.addaudithook(log.on_event)
    sys.meta_path.append(log)
    for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
        setattr(owner, name, log.noting_files(getattr(owner, name)))
    sys.dont_write_bytecode = True  # into the user's folders
    return log


class Log:
    def __init__(self, versioned: list[str]) -> None:
        self._fd = os.open(LOG_NAME, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.left_python = False  # the user's code has run a program or loaded a library
        self._seen: set[str] = set()
        specs = filter(None, map(importlib.util.find_spec, versioned))
        self._versioned = tuple(
            f"{path}/" for spec in specs for path in spec.submodule_search_locations or ()
        )
        self._standard = (sysconfig.get_path("stdlib") + "/", "<frozen ")
        self._own = os.getcwd() + "/"

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            with contextlib.suppress(OSError, TypeError, ValueError):  # an error here would fail the call
                self._note_event(event, arguments)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Asked last, so only for a module that is missing."""
        if self._is_users_call():
            for folder in sys.path if path is None else path:
                for ending in ("", ".py", importlib.machinery.EXTENSION_SUFFIXES[0]):
                    self._note(os.path.join(folder, name.rpartition(".")[2] + ending))

    def noting_files(self, test: Callable[..., bool]) -> Callable[..., bool]:
        """Asking whether a file is there raises no event."""

        @functools.wraps(test)
        def noting(path: Any, *args: Any, **kwargs: Any) -> bool:
            with contextlib.suppress(OSError, TypeError, ValueError):
                if self._is_users_call() and not os.path.isdir(path):
                    self._note(path)
            return test(path, *args, **kwargs)

        return noting

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_WRONLY:
                path = os.fsdecode(arguments[0])
                self._note(importlib.util.source_from_cache(path) if path.endswith(".pyc") else path)
        elif event == "import":  # has a file only for an extension module
            self._note(arguments[1])
        elif event == "ctypes.dlopen":
            self.left_python |= self._is_users_call() and not str(arguments[0]).endswith(_ASKS_NOTHING)
            self._note(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            # Imports list whole folders, to which other solutions are added.
            if "importlib" not in sys._getframe(2).f_code.co_filename and self._is_users_call():
                self._note(arguments[0])
        elif self._is_users_call():
            self.left_python = True
            self._write(RAN_A_PROGRAM)

    def _note(self, given: Any) -> None:
        path = os.path.abspath(os.fsdecode(given))
        if not (path.startswith((self._own, *self._versioned)) or self._is_standard(path)):
            self._write(path)

    def _write(self, line: str) -> None:
        if line not in self._seen:
            self._seen.add(line)
            with contextlib.suppress(OSError):
                os.write(self._fd, os.fsencode(line) + b"\0")

    def _is_users_call(self) -> bool:
        frame: Any = sys._getframe()
        while frame and (
            frame.f_globals.get("__name__") in _HOOKS or self._is_standard(frame.f_code.co_filename)
        ):
            frame = frame.f_back
        return bool(frame) and not frame.f_code.co_filename.startswith(self._versioned)

    def _is_standard(self, path: str) -> bool:
        return path.startswith(self._standard) and "-packages/" not in path
