"""A real service for a benchmark to call."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from _common import ROOT

from harness import Client


@contextlib.contextmanager
def service_client(folder: Path) -> Iterator[Client | None]:
    """None if the service did not start. Its output is in the folder's `log`."""
    token, command = secrets.token_hex(16), [sys.executable, str(ROOT / "run.py"), "serve", "--port", "0"]
    env = os.environ | {"KERNELGAUGE_TOKEN": token}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stderr=log, env=env)
    try:
        url = None
        while not url and server.poll() is None:
            time.sleep(0.02)
            url = re.search(r"http://127\.0\.0\.1:\d+", (folder / "log").read_text())
        yield Client(url[0], token=token, patience_s=10) if url else None
    finally:
        server.terminate()
        server.wait()
