"""Finds the compilers."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

NO_NVCC = "nvcc was not found; install the CUDA toolkit or kernelgauge's `nvcc` extra, or set CUDA_HOME"
NO_CXX = "no C++ compiler was found; install g++, or set CXX"


@dataclass(frozen=True)
class Compiler:
    path: str
    version: str


@dataclass(frozen=True)
class Toolchain:
    cxx: Compiler | None
    nvcc: Compiler | None
    cuda_home: str | None
    cuda_host_compiler: str | None


def find_toolchain() -> Toolchain:
    cxx = None
    if (path := shutil.which(os.environ.get("CXX", "c++"))) and (text := _output(path, "--version")):
        cxx = Compiler(path, text.splitlines()[0])
    for place in _nvcc_places():
        # nvcc on the PATH may be a wrapper script, so ask it where it lives.
        here = re.search(r"^#\$ _HERE_=(.+)$", _output(place, "--dryrun", "-E", "-x", "cu", os.devnull), re.M)
        version = re.search(r"V(\d[\d.]+)", _output(place, "--version")) if here else None
        if here and version:
            home = str(Path(here[1].strip()).resolve().parent)
            return Toolchain(cxx, Compiler(place, version[1]), home, os.environ.get("CC"))
    return Toolchain(cxx, None, None, None)


def find_sanitizer(toolchain: Toolchain) -> str | None:
    """The toolkit's own comes first, since it matches nvcc."""
    homes = [toolchain.cuda_home] if toolchain.cuda_home else []
    wheels = [
        str(path) for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/compute-sanitizer")
    ]
    places = [*(f"{home}/bin/compute-sanitizer" for home in homes), "compute-sanitizer", *wheels]
    return next((os.path.abspath(found) for found in map(shutil.which, places) if found), None)


def _nvcc_places() -> list[str]:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return [f"{home}/bin/nvcc"]
    wheels = [str(path) for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    return [place for place in (shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc", *wheels) if place]


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr if done.returncode == 0 else ""
