"""An installed language that fails to import is the machine's fault, and not the solution's."""

import os

import pytest
from scenarios import run, torch_candidate, write_problem

pytestmark = pytest.mark.slow

HELION = {
    "__init__": "def compile(x):\n    import helion.too_new\n\ndef misused(x):\n    raise ValueError\n",
    "too_new": "import numpy\nnumpy.no_longer_there\n",
    "too_old": "from torch import not_yet_there\n",
}
CALLS = {
    "on_compiling": "helion.compile(x)",
    "misuse": "helion.misused(x)",
    "under_stress": "helion.compile(x) if x.is_cpu and x.abs().max() > 50 else x + 1",
}
IMPORTS = {"on_import": "helion.too_old", "no_such_module": "helion.absent", "own_module": "mine"}


def test_only_the_languages_own_import_makes_a_row_skipped(tmp_path):
    sources = {name: f"import helion\n{torch_candidate(call)}" for name, call in CALLS.items()}
    sources |= {name: f"import {module}\n{torch_candidate('x + 1')}" for name, module in IMPORTS.items()}
    write_problem(tmp_path, sources)
    (tmp_path / "mine.py").write_text("__name__ = 'helion.mine'\n" + HELION["too_old"])
    for folder in ("helion", "helion-1.0.dist-info"):
        (tmp_path / "site" / folder).mkdir(parents=True)
    for name, source in HELION.items():
        (tmp_path / f"site/helion/{name}.py").write_text(source)
    (tmp_path / "site/helion-1.0.dist-info/RECORD").write_text("helion/__init__.py,,\n")
    (tmp_path / "config.yaml").write_text("timing: false\nallow_torch_only: true\n")
    path = os.pathsep.join(filter(None, (str(tmp_path / "site"), os.environ.get("PYTHONPATH"))))
    done = run(tmp_path, "--device", "cpu", "--config", "config.yaml", PYTHONPATH=path)
    assert {name: (row["status"], row["reason"]) for name, row in done.rows.items()} == {
        "on_import": ("skipped", "broken_language"),
        "on_compiling": ("skipped", "broken_language"),
        "misuse": ("skipped", "no_gpu"),  # as is any runtime error of Helion's on the CPU
        "under_stress": ("skipped", "no_gpu"),
        "no_such_module": ("compile_error", "import_error"),
        "own_module": ("compile_error", "import_error"),
    }
    assert "Helion does not import" in done.rows["on_compiling"]["message"]
    assert "no_longer_there" in done.rows["on_compiling"]["message"]
