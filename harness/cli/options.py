"""Options that several commands share."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.no_daemon import no_daemon_option
from harness.core.errors import UsageError
from harness.core.text import shown

if TYPE_CHECKING:
    from harness.formats.tree import Tree

Command = Callable[..., None]


def positive_number(unit: str) -> Callable[[click.Context, click.Parameter, str | None], float | None]:
    """An option's callback. The number may be followed by its unit."""

    def read(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
        if text is None:
            return None
        with contextlib.suppress(ValueError):
            if 0 < (number := float(text.strip().lower().removesuffix(unit))) < math.inf:
                return number
        hint = f"Give a number above 0, such as 30, 1.5 or 1.5{unit}."
        raise UsageError(f"{option.opts[0]} cannot be {shown(text)}.", hint)

    return read


def _read_set(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    if not texts:
        return {}
    from harness.formats.cases import read_set

    return read_set(texts)


root_option = click.option(
    "--root",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The workspace. Default: this folder if it has problems/, else the bundled one.",
)
config_option = click.option("--config", metavar="NAME|FILE", help="A config in configs/, or a YAML file.")
device_option = click.option(
    "--device", metavar="cpu|cuda[:N,...]", help="cuda is every GPU. Default: the first GPU, else the CPU."
)
ray_option = click.option(
    "--ray", metavar="HOST:PORT|auto|local", help="Build and judge on a Ray cluster. local starts one."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line on stdout.")
dtype_option = click.option("--dtype", metavar="fp32|fp16|bf16", help="Run every problem in this dtype.")
resume_option = click.option("--resume", is_flag=True, help="Continue the run in -o, or else the newest one.")
_CASE_OPTIONS = (
    click.option(
        "--case", "cases", metavar="NAME", multiple=True, help="Only this case; * matches. Repeatable."
    ),
    click.option(
        "--set",
        "variables",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_read_set,
        help="Give a variable of the reference this value, such as rows=8192. Repeatable.",
    ),
)
_GATE_OPTIONS = (
    click.option(
        "--require",
        type=click.Choice(["pass"], case_sensitive=False),
        metavar="pass",
        help="Exit with 1 if a row is anything else, even built or skipped.",
    ),
    click.option(
        "--min-speedup",
        metavar="X",
        callback=positive_number("x"),
        help="Exit with 1 unless the whole interval of each speedup reaches X.",
    ),
)
_TREE_OPTIONS = (
    click.option(
        "--problems", "tree", metavar="PATH", help="Take the problems from KernelBench or another set."
    ),
    click.option("--level", metavar="N", multiple=True, help="Only these of its levels, such as 1 or 1-3."),
    click.option(
        "--problem-ids", metavar="N", multiple=True, help="Only these of its problems, such as 1-10,19."
    ),
)
_SCORING_OPTIONS = (
    *_TREE_OPTIONS,
    click.option(
        "--baseline-times",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="KernelBench's times of the references, for results that have none.",
    ),
    click.option(
        "--against", metavar="BASELINE", help="Take speedups over a stored baseline, such as compile."
    ),
)

# The values of settings stay text here: harness.config reads them, by the same rules as in a YAML file.
_JUDGING_OPTIONS = (
    config_option,
    root_option,
    click.option("-o", "--output", type=click.Path(path_type=Path), metavar="DIR", help="The run's folder."),
    device_option,
    dtype_option,
    *_CASE_OPTIONS,
    click.option("--seed", metavar="N", help="The seed for inputs and weights."),
    click.option("--timeout", metavar="SECONDS", help="The time a candidate is allowed, builds apart."),
    click.option("-j", "--jobs", metavar="N", help="How many builds run at once. Default: one a core."),
    click.option("--warm-l2", is_flag=True, help="Time without flushing the GPU's L2 cache."),
    click.option("--stock-build", is_flag=True, help="Compile against torch's own headers."),
    click.option("--sanitize", is_flag=True, help="Also run right candidates under compute-sanitizer."),
    no_daemon_option,
)
_EVALUATION_OPTIONS = (
    *_JUDGING_OPTIONS,
    ray_option,
    click.option(
        "--baseline",
        "baselines",
        metavar="NAME",
        multiple=True,
        help="Also time compile, jit or a problem's own baseline. Repeatable.",
    ),
    click.option("--all-drafts", is_flag=True, help="Judge each draft in a .md or .txt answer."),
    click.option("--feedback", is_flag=True, help="Print what to fix next, in place of the table."),
    *_GATE_OPTIONS,
    resume_option,
    json_option,
)


def _all_of(options: Sequence[Callable[[Command], Command]], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


judging_options = partial(_all_of, _JUDGING_OPTIONS)
evaluation_options = partial(_all_of, _EVALUATION_OPTIONS)
case_options = partial(_all_of, _CASE_OPTIONS)
gate_options = partial(_all_of, _GATE_OPTIONS)
tree_options = partial(_all_of, _TREE_OPTIONS)
scoring_options = partial(_all_of, _SCORING_OPTIONS)


def read_tree(options: Mapping[str, Any]) -> "Tree | None":
    from harness.formats.tree import Tree

    levels, ids = (",".join(options.get(name, ())) for name in ("level", "problem_ids"))
    if not options.get("tree") and (levels or ids):
        raise UsageError(
            "--level and --problem-ids choose among KernelBench's problems.", "Add --problems PATH."
        )
    return Tree(options["tree"], levels, ids) if options.get("tree") else None


def read_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given as options, validated."""
    from harness.config import SETTING_NAMES, check_settings

    flags: dict[str, Any] = {}
    for name, value in options.items():
        if name in SETTING_NAMES and value not in (None, False, ()):
            flags |= check_settings({name: value}, f"--{name.replace('_', '-')}")
    return flags
