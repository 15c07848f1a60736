"""A run's confinement: what is applied to whom, and what is given up where CUDA needs it."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.core.profile import NCU_VARIABLE
from harness.system import landlock
from harness.system.confinement import NAMESPACES
from harness.system.probing import Confinement, observe, strongest, subsets
from harness.system.processes import ForkServer, Wrapper

HOST, GPU, SANITIZER, NCU = "Python", "CUDA", "compute-sanitizer", "Nsight Compute"


def user_of(device: str, wrapper: Wrapper | None) -> str:
    if wrapper:
        return NCU if NCU_VARIABLE in wrapper.env else SANITIZER
    return GPU if device == "cuda" else HOST


class Confiner:
    """Each `user` keeps its own parts: what CUDA needs is not granted to compilers."""

    def __init__(self, server: ForkServer, scratch: Path, enabled: bool) -> None:
        self._server = server
        self._scratch = scratch
        self._enabled = enabled
        self._offered = strongest(server, scratch) if enabled else Confinement()
        self._loosened: dict[str, Confinement] = {}
        self._settled: set[str] = set()
        self._lock = threading.Lock()

    def parts(self, user: str = HOST) -> tuple[str, ...] | None:
        """None when the `confine` setting is off."""
        return self._loosened.get(user, self._offered).parts if self._enabled else None

    def keep_privileges(self, user: str) -> None:
        """In a user namespace root lacks the rights that reading the GPU's counters takes."""
        if os.geteuid() == 0 and NAMESPACES in (parts := self.parts(user) or ()):
            left = tuple(part for part in parts if part != NAMESPACES)
            self._loosened[user] = observe(self._server, self._scratch, left) or Confinement()

    def settle(self, user: str) -> None:
        """A worker has started. Later failures are not confinement's, and a candidate may cause them."""
        self._settled.add(user)

    def loosen(self, user: str, starts: Callable[[tuple[str, ...]], bool]) -> bool:
        """After a failed start, finds the most parts under which `starts` succeeds; searches once a user.

        All of them are tried again first, so that a passing fault costs no confinement. Returns whether
        another start is worth trying.
        """
        with self._lock:
            if user in self._settled or not self._offered.parts:
                return user in self._loosened
            self._settled.add(user)
            tried = self._loosened.get(user, self._offered).parts
            parts = next((parts for parts in subsets(tried) if starts(parts)), None)
            if parts is not None and parts != tried:
                self._loosened[user] = observe(self._server, self._scratch, parts) or Confinement()
            return parts is not None

    def describe(self) -> dict[str, Any]:
        """What holds for every worker and compiler so far."""
        seen = [self._offered, *self._loosened.values()]
        return {
            "parts": [part for part in self._offered.parts if all(part in one.parts for one in seen)],
            "landlock_abi": landlock.abi(),
            "environment": self._enabled,
        } | {key: all(getattr(one, key) for one in seen) for key in ("writes", "network", "tcp", "signals")}

    def notes(self) -> list[str]:
        notes = []
        if self._enabled and not self._offered.writes:
            notes.append("candidates can write wherever you can: that takes Landlock, in Linux 5.19 or later")
        if self._enabled and not self._offered.network:
            reach = "the network, though not by TCP" if self._offered.tcp else "the network"
            notes.append(f"candidates can reach {reach}: this machine gives no user namespaces")
        for user, left in self._loosened.items():
            dropped = " and ".join(part for part in self._offered.parts if part not in left.parts)
            fails = "may not read the GPU's counters" if user == NCU else "does not start"
            notes.append(f"{user} {fails} under {dropped} here, so its workers run without")
        return notes
