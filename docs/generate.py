"""Writes the manual's tables and configs/default.yaml from the code. Run it after changing what they show."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import yaml

from harness.cli import main
from harness.config.values import accepted_values
from harness.core.result import Result, Status
from harness.core.settings import DESCRIPTIONS, RUN, SECTIONS, Settings
from harness.service.limits import MAX_BATCH, Limits
from harness.service.openapi import describe

_CHECKOUT = Path(__file__).resolve().parents[1]
_BLOCK = re.compile(r"^(<!-- generated: (\w+) -->\n).*?^(<!-- end -->)", re.M | re.S)
_CONFIG_HEAD = """\
# Every setting, at its default. This file applies when no --config is given.
# docs/settings.md gives the values that each takes.
# Precedence, weakest first: defaults, the config, a problem's problem.yaml, flags.
"""


def generated_files() -> dict[Path, str]:
    def fill(block: re.Match[str]) -> str:
        return f"{block[1]}\n{_TABLES[block[2]]()}\n\n{block[3]}"

    pages = {page: _BLOCK.sub(fill, page.read_text()) for page in _CHECKOUT.glob("docs/*.md")}
    return pages | {_CHECKOUT / "configs/default.yaml": _CONFIG_HEAD + "\n".join(_config()) + "\n"}


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows))
    return "\n".join([next(lines), "|---" * len(heads) + "|", *lines])


def _commands(group: click.Group = main, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from _commands(command, f"{name} ")
        elif command:
            yield prefix + name, command


def _command_table() -> str:
    rows = []
    for name, command in _commands():
        usage = [name, *command.collect_usage_pieces(click.Context(command))[1:]]
        rows.append((f"`{' '.join(usage)}`", inspect.cleandoc(command.help or "").splitlines()[0]))
    return _table(("command", "what it does"), rows)


def _option_table() -> str:
    users: dict[tuple[str, str], list[str]] = {}
    for name, command in _commands():
        context = click.Context(command, **command.context_settings)
        for option in command.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(context)):
                default = option.get_help_extra(context).get("default")
                meaning = (option.help or "") + (f" Default: {default}." if default else "")
                users.setdefault((record[0], meaning), []).append(name)
    rows = [(f"`{form}`", meaning, ", ".join(names)) for (form, meaning), names in users.items()]
    return _table(("option", "meaning", "commands"), rows)


def _attribute_docs(kind: type) -> dict[str, str]:
    """Python drops the string after an attribute, so it is read from the source."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    docs = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                docs[name] = text
    return docs


def _status_table() -> str:
    docs = _attribute_docs(Status)
    rows = [
        (f"`{each}`", docs[each.name], "yes" if each.may_be_timed else "no", "yes" if each.failed else "no")
        for each in Status
    ]
    return _table(("status", "meaning", "is timed", "is a failure"), rows)


def _field_table() -> str:
    docs = _attribute_docs(Result)
    return _table(("field", "meaning"), [(f"`{name}`", docs[name]) for name in Result.__dataclass_fields__])


def _routes() -> Iterator[tuple[str, dict[str, Any]]]:
    for path, methods in describe(Limits(MAX_BATCH, 1, 1))["paths"].items():
        for method, route in methods.items():
            waits = any(each["name"] == "wait" for each in route["parameters"])
            yield f"`{method.upper()} {path}{'?wait=' if waits else ''}`", route


def _route_table() -> str:
    return _table(("route", "what it does"), [(name, route["description"]) for name, route in _routes()])


def _refusal_table() -> str:
    causes = {
        code: answer["description"] + "."
        for _, route in _routes()
        for code, answer in route["responses"].items()
        if "/Error'" in str(answer["content"])
    }
    return _table(("code", "cause"), sorted(causes.items()))


def _setting_tables() -> str:
    parts = []
    for section, names in _by_section().items():
        rows = [(f"`{n}`", f"`{_default(n)}`", accepted_values(n), DESCRIPTIONS[n]) for n in names]
        parts += [f"## {section}", _table(("setting", "default", "values", "meaning"), rows)]
    return "\n\n".join(parts)


def _config() -> Iterator[str]:
    for section, names in _by_section().items():
        note = ". A problem.yaml cannot set these." if section == RUN else ""
        yield f"\n# --- {section}{note} ---\n"
        for name in names:
            yield textwrap.fill(DESCRIPTIONS[name], 110, initial_indent="# ", subsequent_indent="# ")
            yield f"{name}: {_default(name)}"


def _by_section() -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, section in SECTIONS.items():
        names.setdefault(section, []).append(name)
    return names


def _default(name: str) -> str:
    return yaml.safe_dump(getattr(Settings(), name)).splitlines()[0].removesuffix(".0")


_TABLES: dict[str, Callable[[], str]] = {
    "commands": _command_table,
    "options": _option_table,
    "settings": _setting_tables,
    "statuses": _status_table,
    "fields": _field_table,
    "routes": _route_table,
    "refusals": _refusal_table,
}

if __name__ == "__main__":
    for file, content in generated_files().items():
        file.write_text(content)
