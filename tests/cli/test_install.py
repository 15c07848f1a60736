"""Installed outside the checkout, the command runs the bundled problems and the tutorial."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scenarios import CHECKOUT, PATIENCE_S, stored_rows

pytest.importorskip("hatchling", reason="building the wheel needs hatchling, from the `dev` extra")

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def call(*command: str | Path, cwd: Path, **env: str) -> str:
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(to: Path) -> None:
    for name in ("harness", "problems", "solutions", "configs", "baselines"):
        shutil.copytree(CHECKOUT / name, to / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, to)


def wheel(project: Path) -> str:
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=project)
    (built,) = project.glob("dist/kernelgauge-*.whl")
    return str(built)


def git_url(project: Path) -> str:
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (("init",), ("add", "."), ("commit", "-m", "Add the project")):
        call(*git, *step, cwd=project)
    return f"git+{project.as_uri()}"


def follow_the_tutorial(folder: Path, **env: str) -> None:
    listings = re.findall(r"^```(\w*)\n(.*?)^```", (CHECKOUT / "docs/tutorial.md").read_text(), re.M | re.S)
    for language, text in listings:
        if language == "python":
            file = folder / text.splitlines()[0].removeprefix("# ")
            file.parent.mkdir(parents=True, exist_ok=True)
            # Whether the kernel is faster depends on what else the machine is doing.
            file.write_text(text.replace("frozen=True)", "frozen=True, min_speedup=0)"))
        else:
            printed = call("sh", "-ec", text, cwd=folder, OMP_NUM_THREADS="1", **env)
    assert "min_speedup=0" in (folder / "apply.py").read_text()
    assert "2 calls ran the kernel" in printed
    points = {row["solution"]: row["status"] for row in stored_rows(max(folder.glob("results/tune/2*")))}
    assert points == {"mine[LANES=1]": "pass", "mine[LANES=16]": "pass", "mine[LANES=24]": "incorrect"}


def installed_files(site: Path) -> dict[Path, bytes]:
    """Less pip's own records, which say where the package came from."""
    files = (file for file in site.rglob("*") if file.is_file() and file.suffix != ".pyc")
    records = ("RECORD", "direct_url.json")
    return {file.relative_to(site): file.read_bytes() for file in files if file.name not in records}


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_command_and_it_runs_the_tutorial(tmp_path: Path) -> None:
    project, site, elsewhere = tmp_path / "project", tmp_path / "site", tmp_path / "elsewhere"
    copy_project(project)
    from_git = tmp_path / "from_git"
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", from_git, git_url(project), cwd=tmp_path)
    call(*PIP, "install", *OFFLINE, "--target", site, wheel(project), cwd=tmp_path)
    assert installed_files(site) == installed_files(from_git)
    shutil.rmtree(project)
    # A folder of the user's with our package's name must not be imported in its place.
    (elsewhere / "harness").mkdir(parents=True)
    (elsewhere / "harness" / "__init__.py").write_text("raise SystemExit('the wrong harness')")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    where = "from harness.system.paths import bundled_root; print(bundled_root())"
    bundled = call(sys.executable, "-P", "-c", where, cwd=elsewhere, PYTHONPATH=path)
    assert Path(bundled.strip()) == site.resolve() / "harness" / "bundled"
    assert (Path(bundled.strip()) / "baselines" / "compile.py").is_file()

    arguments = ("row_sum/triton_row", "--device", "cpu", "--json")
    printed = call(site / "bin" / "kernelgauge", *arguments, cwd=elsewhere, PYTHONPATH=path)
    rows = [json.loads(line) for line in printed.splitlines()]
    assert ("triton_row", "triton", "pass") in {(r["solution"], r["backend"], r["status"]) for r in rows}
    assert list(elsewhere.glob("results/*/results.csv"))
    assert list(elsewhere.glob("results/*/report.html"))  # its template, styles and scripts are in the wheel

    programs = [str(site / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]]
    follow_the_tutorial(tmp_path / "tutorial", PYTHONPATH=path, PATH=os.pathsep.join(programs))
