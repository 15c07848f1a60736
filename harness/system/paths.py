"""Where kernelgauge keeps things."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def cache_root() -> Path:
    if chosen := os.environ.get("KERNELGAUGE_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "kernelgauge"


def bundled_root() -> Path:
    """The folder with the bundled problems, solutions and configs: in the wheel, or the checkout."""
    return PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
