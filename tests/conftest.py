"""Skips what this machine cannot run, and keeps tests away from the user's build cache and daemons."""

import compileall
import functools
import gc
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.system import daemon
from harness.system.gpus import visible_gpus
from harness.system.paths import PACKAGE
from harness.system.processes import ForkServer
from harness.system.toolchain import NO_NVCC, find_toolchain

pytest.register_assert_rewrite("scenarios")


def _find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@functools.cache
def _lacking(marker: str) -> str | None:
    if marker == "browser":
        if not importlib.util.find_spec("playwright"):
            return "driving a browser needs playwright, from the `dev` extra"
        return None if _find_chromium() else "no Chromium on PATH; on Debian: apt-get install chromium"
    if marker == "gpu":
        return None if visible_gpus() else "no NVIDIA GPU is visible"
    return None if find_toolchain().nvcc else NO_NVCC


def pytest_configure(config: pytest.Config) -> None:
    """All tests share the daemons in one folder, which saves each run the import of torch."""
    # Tests share the cores, so more threads would only hold up other tests, and have their times ruled out.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.set_threshold(20_000)  # at the usual 700, collecting is a fifth of torch's import
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variable
        # Where Python may write no bytecode, each of hundreds of commands would compile the package anew.
        compileall.compile_dir(PACKAGE, quiet=2)
        os.environ["XDG_RUNTIME_DIR"] = folder = tempfile.mkdtemp(prefix="kernelgauge-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, folder))
        config.add_cleanup(daemon.stop)


def pytest_xdist_auto_num_workers() -> int:
    """One more than there are cores, since many tests mostly wait."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Files with slow tests go first, or one of them would run alone at the end."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
    for item in items:
        for marker in ("browser", "gpu", "nvcc"):
            if item.get_closest_marker(marker) and (reason := _lacking(marker)):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def chromium_path() -> str | None:
    return _find_chromium()


@pytest.fixture(scope="module")
def compilers(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ForkServer]:
    server = ForkServer(tmp_path_factory.mktemp("compilers"), os.environ)
    yield server
    server.close()


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """One cache for all tests, so that what every build shares is compiled once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELGAUGE_CACHE", str(folder))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield folder
