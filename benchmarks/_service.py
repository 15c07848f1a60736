"""A real service for a benchmark to call."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from _common import ROOT

from harness import Client


def wait_for_url(server: subprocess.Popen[bytes], state: Path) -> str | None:
    """None if the service ends first."""
    while not (state / "url").exists():
        if server.poll() is not None:
            return None
        time.sleep(0.02)
    return (state / "url").read_text().strip()


@contextlib.contextmanager
def service_client(folder: Path) -> Iterator[Client | None]:
    """None if the service did not start. Its output is in the folder's `log`."""
    token, command = secrets.token_hex(16), [sys.executable, str(ROOT / "run.py"), "serve", "--port", "0"]
    env = os.environ | {"KERNELGAUGE_TOKEN": token}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stderr=log, env=env)
    try:
        url = wait_for_url(server, folder / "results/service")
        yield Client(url, token=token, patience_s=10) if url else None
    finally:
        server.terminate()
        server.wait()
