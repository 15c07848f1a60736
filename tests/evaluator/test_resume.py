"""--resume judges a row again when, and only when, a file that it came from has changed."""

import os
import subprocess

import pytest
from scenarios import REFERENCE, run, torch_candidate, write_problem

HEAD = "import pathlib\nHERE = pathlib.Path(__file__).parent\n"
WITH_HEADER = '''\
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <step.h>
torch::Tensor add(torch::Tensor x) {
    auto y = torch::empty_like(x);
    for (int i = 0; i < x.numel(); ++i) y.data_ptr<float>()[i] = x.data_ptr<float>()[i] + STEP;
    return y;
}
"""
built = load_inline("add", SOURCE, functions=["add"], extra_include_paths=[str(HERE / "include")])
'''


@pytest.mark.slow
def test_a_change_to_any_file_that_was_read_is_noticed(tmp_path):
    solutions = {
        "header": HEAD + WITH_HEADER + torch_candidate("built.add(x)"),
        "data": HEAD + torch_candidate("x + int((HERE / 'step.dat').read_text())"),
        "module": "from far import STEP\n" + torch_candidate("x + STEP"),
        "refused": HEAD + "STEP = int((HERE / '.step').read_text())\n" + torch_candidate("x + STEP"),
        "native": "import torch\n"
        + f"STEP = torch.from_file('{tmp_path}/far.bin', size=1, dtype=torch.uint8)\n"
        + torch_candidate("x + (int(STEP) - ord('0'))"),
        "program": HEAD
        + "import subprocess, sys\n"
        + "STEP = int(subprocess.check_output([sys.executable, '-S', HERE / '_print.py']))\n"
        + torch_candidate("x + STEP"),
        "flag": HEAD + torch_candidate("x + 1 + (HERE / 'flag').exists()"),
        "untouched": torch_candidate("x + 1"),
    }
    write_problem(tmp_path, solutions)
    helped = "from _step import STEP\n" + REFERENCE.replace("x + 1", "x + STEP")
    write_problem(tmp_path, {"of_helped": torch_candidate("x + 1")}, helped, name="helped")
    texts = {
        "solutions/tiny/include/step.h": "#define STEP 1\n",
        "solutions/tiny/step.dat": "1",
        "far.bin": "1",
        "solutions/tiny/_print.py": "print(1)",
        "library/far.py": "STEP = 1",
        "library/notes.md": "1",
        "problems/helped/_step.py": "STEP = 1",
    }
    for name, text in (texts | {"solutions/tiny/.step": "1"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    quick = "device: cpu\ntrials: 1\ntiming: false\nstress: false\nreadable:\n- far.bin\n"
    (tmp_path / "quick.yaml").write_text(quick)
    path = os.pathsep.join(filter(None, (str(tmp_path / "library"), os.getenv("PYTHONPATH"))))

    # Judged alone, since a file that native code opens counts for every process that is at work just then.
    with subprocess.Popen(
        ["sh", "-c", "while sleep 0.02; do : <library/notes.md; done"], cwd=tmp_path
    ) as editor:
        try:
            run(tmp_path, "tiny/untouched", "--config", "quick.yaml", PYTHONPATH=path)
        finally:
            editor.kill()
    first = run(tmp_path, "tiny", "helped", "--resume", "--config", "quick.yaml", PYTHONPATH=path)
    right = dict.fromkeys(
        ("data", "module", "native", "program", "flag", "untouched", "of_helped"), "torch_only"
    ) | {"header": "pass"}
    assert first.statuses.items() > right.items() and "`readable`" in first.rows["refused"]["message"]

    for name, text in texts.items():
        (tmp_path / name).write_text(text.replace("1", "2"))
    (tmp_path / "quick.yaml").write_text(f"{quick}- solutions/tiny/.step")
    (tmp_path / "solutions/tiny/flag").touch()
    second = run(tmp_path, "--resume", "--config", "quick.yaml", PYTHONPATH=path)
    still_right = dict.fromkeys(("untouched", "refused"), "torch_only")
    assert second.statuses == dict.fromkeys(right, "incorrect") | still_right
    assert second.rows["untouched"] == first.rows["untouched"]
