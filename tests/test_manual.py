"""The manual's links, tables and commands. tests/cli/test_install.py follows its tutorial."""

import ast
import json
import re
import runpy
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from scenarios import CHECKOUT, PATIENCE_S, REFERENCE, triton_candidate

from harness.cli import main
from harness.core.result import Result

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
LISTING = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
PROGRAM = f'kernelgauge() {{ {shlex.join([sys.executable, str(CHECKOUT / "run.py")])} "$@"; }}\n'
# What the listings take from the reader.
FILES = {
    "reference.py": REFERENCE,
    "answer.md": f"Here it is.\n```python\n{triton_candidate()}```\n",
    "KernelBench/KernelBench/level1/19_ReLU.py": REFERENCE,
    "KernelBench/runs/my_run/level_1_problem_19_sample_0_kernel.py": triton_candidate(),
    "configs/default.yaml": "{trials: 1, stress: false, min_rounds: 3, max_rounds: 3}",
}


def listings(page, *languages):
    return [text for language, text in LISTING.findall(page.read_text()) if language in languages]


def scripts(page):
    """Those that need no GPU and no cluster. A Python listing is one if it starts with its file's name."""
    named = [text for text in listings(page, "python") if re.match(r"# \w+\.py\n", text)]
    return listings(page, "sh") + [shlex.join([sys.executable, "-c", text]) for text in named]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", LISTING.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_code_names_only_pages_that_exist():
    files = [file for top in ("harness", "examples", "configs") for file in (CHECKOUT / top).rglob("*.*")]
    texts = (file.read_text() for file in files if file.suffix in (".py", ".in", ".yaml"))
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named and [name for name in named if not (CHECKOUT / name).exists()] == []


def test_the_readme_lists_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in CHECKOUT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_tables_and_the_default_config_are_current():
    for path, text in runpy.run_path(str(CHECKOUT / "docs/generate.py"))["generated_files"]().items():
        assert path.read_text() == text, "run `python docs/generate.py`"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_listing_parses(page):
    for text in listings(page, "python"):
        ast.parse(text)
    for text in listings(page, "sh", "bash"):
        for line in re.findall(r"(?:^|&& )kernelgauge\b([^#&\n]*)", text, re.M):
            command, arguments = main, shlex.split(line)
            if not arguments or arguments[0] not in main.list_commands(None):
                arguments.insert(0, "run")
            while isinstance(command, click.Group):
                command = command.get_command(None, arguments.pop(0))
            command.make_parser(click.Context(command)).parse_args(arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if scripts(page) and page.name != "tutorial.md"], ids=name_of
)
def test_the_listings_run(page, tmp_path):
    assert CliRunner().invoke(main, ["init", str(tmp_path)]).exit_code == 0
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for script in scripts(page):
        done = subprocess.run(
            ["sh", "-ec", PROGRAM + script], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert done.returncode == 0, done.stdout + done.stderr
        for command in re.findall(r"^kernelgauge (compare|profile|score|tune) .*--json", script, re.M):
            printed = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
            fields = {re.sub(r"_[ab]$", "", name) for each in printed for name in each}
            described = re.findall(r"\w+", main.get_command(None, command).epilog)
            assert fields and fields <= {*described, *Result.__dataclass_fields__}
