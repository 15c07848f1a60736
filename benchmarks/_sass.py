"""Reads and compares the machine code in libraries, with cuobjdump."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

# An anonymous namespace's name holds hashes of the source's path and of the compilation.
_FILE_HASH = re.compile(r"(_GLOBAL__N__|_INTERNAL_)[0-9a-f]{8}(_\d+_\w+?_cu_)[0-9a-f]{8}(_\d+)?")
_CODE = re.compile(r"/\* (0x[0-9a-f]{16}) \*/")


def read_kernels(libraries: Sequence[str]) -> list[tuple[str, str]]:
    """Each kernel's name, with a digest of its instructions' encodings. Raises OSError."""
    kernels = []
    for library in libraries:
        for function in _dump(library).split("Function : ")[1:]:
            name = _FILE_HASH.sub(r"\1\2", function.split()[0])
            kernels.append((name, hashlib.sha256("".join(_CODE.findall(function)).encode()).hexdigest()))
    return sorted(kernels)


def differing(fast: Sequence[tuple[str, str]], stock: Sequence[tuple[str, str]]) -> list[str]:
    """The kernels that differ, or that one side lacks."""
    return sorted({name for name, _ in set(fast) ^ set(stock)})


def _dump(library: str) -> str:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:  # it bundles both tools
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    path = os.pathsep.join(folders)
    command = [shutil.which("cuobjdump", path=path) or "cuobjdump", "--dump-sass", library]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    if done.returncode and "does not contain device code" not in done.stderr + done.stdout:
        raise OSError(f"cuobjdump failed on {library}: {done.stderr.strip()}")
    return done.stdout
