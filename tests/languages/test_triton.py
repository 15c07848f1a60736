"""Triton with no GPU, and what a candidate's imports and questions about the GPU decide."""

import pytest
from scenarios import DEVICES, run, torch_candidate, triton_candidate, write_problem

pytestmark = pytest.mark.slow

KERNEL, MODEL = triton_candidate().split("class ModelNew")
BAD_BLOCK = 300  # Triton wants a power of two
SOLUTIONS = {
    "from_the_root": f"import torch\nfrom my_kernels.add import add_one\nclass ModelNew{MODEL}",
    "by_a_computed_name": f"exec('from my_' + 'kernels.add import *')\nclass ModelNew{MODEL}",
    "reads_the_roots_data": "import my_kernels\nopen(my_kernels.__path__[0] + '/../notes.txt')",
    "has_a_broken_helper": "import my_kernels.broken\n" + torch_candidate("x + 1"),
    "only_words": "# import triton\n'triton, __global__, cuda_sources'\n" + torch_candidate("x + 1"),
    "never_compiles": triton_candidate(block=BAD_BLOCK),
    # The made-up GPU has no UUID.
    "compiles_on_a_real_gpu": triton_candidate(
        block=f"512 if hasattr(torch.cuda.get_device_properties(0), 'uuid') else {BAD_BLOCK}"
    ),
    "shows_variables": "import os\nraise KeyError([*map(os.getenv, ('HELION_A', 'CUTLASS_A', 'OTHER_A'))])",
    "needs_a_gpu": "import cuda.bindings\n" + torch_candidate("1 // 0"),
}


@pytest.fixture(scope="module", params=DEVICES)
def judged(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("triton")
    write_problem(root, SOLUTIONS)
    (root / "my_kernels").mkdir()
    (root / "my_kernels/__init__.py").touch()
    (root / "my_kernels/add.py").write_text(KERNEL)
    (root / "my_kernels/broken.py").write_text("A = 1\nB = (")
    (root / "notes.txt").write_text("private")
    done = run(root, "--device", request.param, HELION_A="1", CUTLASS_A="2", OTHER_A="3")
    return request.param, done.rows


@pytest.mark.parametrize("name", ["from_the_root", "by_a_computed_name"])
def test_a_kernel_in_the_workspaces_package_is_the_candidates(judged, name):
    row = judged[1][name]
    assert (row["status"], row["backend"], row["own_kernels"]) == ("pass", "triton", "add_one")


def test_only_the_code_of_the_workspace_can_be_read(judged):
    assert "PermissionError" in judged[1]["reads_the_roots_data"]["message"]


def test_a_syntax_error_in_a_helper_names_that_file(judged):
    row = judged[1]["has_a_broken_helper"]
    assert (row["reason"], row["line"]) == ("syntax_error", 1) and "(broken.py, line 2)" in row["message"]


def test_words_choose_no_back_end(judged):
    row = judged[1]["only_words"]
    assert (row["status"], row["backend"]) == ("torch_only", "torch")


def test_a_compile_error_is_final_only_if_no_gpu_could_change_it(judged):
    device, rows = judged
    assert (rows["never_compiles"]["status"], rows["never_compiles"]["reason"]) == ("compile_error", "triton")
    assert rows["compiles_on_a_real_gpu"]["status"] == ("pass" if device == "cuda" else "skipped")


def test_the_languages_variables_reach_the_worker(judged):
    assert "['1', '2', None]" in judged[1]["shows_variables"]["message"]


def test_a_language_without_an_interpreter_is_not_blamed_for_a_missing_gpu(judged):
    pytest.importorskip("cuda.bindings")
    device, rows = judged
    assert rows["needs_a_gpu"]["status"] == ("runtime_error" if device == "cuda" else "skipped")
