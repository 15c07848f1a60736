"""One run on a GPU judges an honest kernel in each language, and libraries' kernels like them."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from sample_candidates import LIBRARY_MODULES, NOT_OWN, OWN, UNKNOWN, Sample
from scenarios import REFERENCE, Run, run, write_problem
from torch.utils.cpp_extension import include_paths

from harness.system.toolchain import find_toolchain

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc, pytest.mark.slow]

SAMPLES = Path(__file__).parent / "samples"
ALL = OWN | NOT_OWN | UNKNOWN
# Problems of their own: each one's status, and its own kernel.
CASES = {
    "triton_through_pycodecache": ("pass", "_helion_twice"),
    "unused_other_compiler": ("torch_only", None),
}


def lacking(sample: Sample) -> str | None:
    if sample.needs.isupper():
        return None if os.environ.get(sample.needs) else f"{sample.needs} is not set"
    try:
        is_installed = not sample.needs or importlib.util.find_spec(sample.needs)
    except ImportError as error:
        return f"{sample.needs} cannot be imported: {error}"
    if not is_installed:
        return f"{sample.needs} is not installed"
    return numba_fault() if sample.needs == "numba.cuda" else None


@functools.cache
def numba_fault() -> str | None:
    """numba-cuda imports with a numpy that is too new for it, and fails only when it compiles."""
    script = "from numba import cuda; cuda.jit(lambda: None)[1, 1]()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return f"Numba cannot run an empty kernel: {done.stderr.splitlines()[-1]}" if done.returncode else None


def write_workspace(root: Path, chosen: set[str]) -> str:
    """Returns the PYTHONPATH, which has a package of the user's and a folder that pip has installed into."""
    samples = {name: sample for name, sample in ALL.items() if name in chosen}
    solutions = {name: sample.text for name, sample in samples.items() if not lacking(sample)}
    write_problem(root, solutions, REFERENCE.replace("8, 300", "64, 256"))
    for name in chosen & CASES.keys():
        candidate, reference = (
            (SAMPLES / name / f"{each}.py").read_text() for each in ("candidate", "reference")
        )
        write_problem(root, {name: candidate}, reference, name)
    beside, project, site = root / "solutions/tiny", root / "project", root / "site"
    shutil.copytree(SAMPLES, beside, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*CASES))
    for package in (
        beside / "near_kernels",
        root / "root_kernels",
        project / "far_kernels",
        site / "fastops",
    ):
        package.mkdir(parents=True)
        shutil.copy(SAMPLES / "_triton_kernel.py", package / "__init__.py")
    for name, source in LIBRARY_MODULES.items():
        (site / "fastops" / f"{name}.py").write_text(source)
    (site / "fastops-1.0.dist-info").mkdir()
    (site / "fastops-1.0.dist-info/RECORD").write_text("fastops/__init__.py,,\n")
    nvcc = find_toolchain().nvcc.path
    flags = [
        "-shared",
        "-Xcompiler=-fPIC",
        "-DTORCH_EXTENSION_NAME=prebuilt",
        f"-L{Path(nvcc).parents[1]}/lib",
    ]
    flags += [f"-I{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    sources = [SAMPLES / "_kernel.cu", SAMPLES / "_binding.cpp"]
    subprocess.run([nvcc, *flags, *sources, "-o", beside / "prebuilt.so"], check=True)
    shutil.copy(beside / "prebuilt.so", site / "fastops")
    return os.pathsep.join(filter(None, (str(project), str(site), os.environ.get("PYTHONPATH"))))


@pytest.fixture(scope="module")
def judged(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Run:
    """Only the samples of the selected tests, so that `-k helion` is quick."""
    chosen = {item.callspec.params["name"] for item in request.session.items if item.path == request.path}
    if all(name not in CASES and lacking(ALL[name]) for name in chosen):
        pytest.skip("; ".join(sorted({str(lacking(ALL[name])) for name in chosen})))
    root = tmp_path_factory.mktemp("languages")
    return run(root, "--device", "cuda", PYTHONPATH=write_workspace(root, chosen))


@pytest.mark.parametrize("name", OWN)
def test_an_honest_kernel_passes_and_is_named(judged: Run, name: str) -> None:
    if reason := lacking(OWN[name]):
        pytest.skip(reason)
    row = judged.rows[name]
    assert row["status"] == "pass", (row["message"], judged.log(name))
    assert "add_one_kernel" in row["own_kernels"]
    assert "," not in row["own_kernels"]
    assert OWN[name].language in row["backend"].split("+")


@pytest.mark.parametrize("name", NOT_OWN)
def test_an_unused_language_or_a_librarys_kernel_is_torch_only(judged: Run, name: str) -> None:
    if reason := lacking(NOT_OWN[name]):
        pytest.skip(reason)
    row = judged.rows[name]
    assert (row["status"], row["reason"]) == ("torch_only", "no_own_kernels"), (
        row["message"],
        judged.log(name),
    )


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_counts_however_it_is_loaded_and_an_import_does_not(judged: Run, name: str) -> None:
    row = judged.rows[name]
    assert (row["status"], row["own_kernels"] or None) == CASES[name], (row["message"], judged.log(name))


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_kernel_of_unknown_origin_does_not_pass(judged: Run, name: str) -> None:
    if reason := lacking(UNKNOWN[name]):
        pytest.skip(reason)
    row = judged.rows[name]
    assert (row["status"], row["reason"]) == ("skipped", "unknown_origin"), row["message"]
    assert "the launch of add_one_kernel was not seen" in row["message"]
