"""Fills the template and writes it out, a row at a time."""

import base64
import hashlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from harness.core.errors import UsageError
from harness.core.result import Result, Status
from harness.core.version import __version__
from harness.report.cells import INTERPRETER, figure, one_line
from harness.report.html.rows import FIELDS, page_rows
from harness.report.html.summary import Summary, facts
from harness.report.sweep import plot_svg
from harness.report.tuning import tuning_section

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("elements.js", "failures.js", "table.js", "main.js")

ReadResults = Callable[[], Iterable[Result]]


def write_page(output: Path, read: ReadResults, record: Mapping[str, Any], folder: Path, title: str) -> None:
    """`read` is called once for each pass over the results, so that they are never all in memory.

    `record` is the run's run.json, or empty. The paths of logs start from `folder`.
    """
    _replace(output, _render(read, record, folder.resolve(), Path(os.path.realpath(output)).parent, title))


def write_leaderboard(output: Path, boards: Mapping[str, Any]) -> None:
    _replace(output, _fill("leaderboard_page.html", "Leaderboard", boards=boards))


def _replace(output: Path, page: Iterable[str]) -> None:
    """Whole or not at all."""
    target = Path(os.path.realpath(output))
    draft = target.with_name(f".report.{secrets.token_hex(8)}")
    hint = "Name a file that can be written: kernelgauge report RUN -o FILE"
    try:
        if target.exists() and not target.is_file():
            raise UsageError(f"Cannot write {output}: it is not a plain file.", hint)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8", errors="replace") as file:
                file.writelines(page)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.", hint) from None


def _fill(template: str, title: str, **values: Any) -> Iterator[str]:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {"figure": figure, "grouped": "{:,}".format}
    script = "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return templates.get_template(template).generate(
        title=one_line(title),
        version=__version__,
        style=(_ASSETS / "report.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )


def _render(
    read: ReadResults, record: Mapping[str, Any], folder: Path, page_folder: Path, title: str
) -> Iterator[str]:
    summary, boards = Summary(read()), None
    if len(summary.runs) > 1:
        from harness.report.html.leaderboard import boards_of_results

        boards = boards_of_results(read(), record)
    command = record.get("command")
    command = command if isinstance(command, Mapping) else {}
    run = {name: record.get(name) for name in ("state", "started", "ended")}
    run |= {name: command.get(name) for name in ("name", "root", "reference", "targets", "flags")}
    return _fill(
        "report.html",
        title,
        boards=boards,
        interpreter=INTERPRETER,
        summary=summary,
        statuses=[status for status in Status if summary.statuses[status]],
        run=dict(facts(run)),
        environment=list(facts(record.get("environment") or summary.measured_on())),
        settings=list(facts(record.get("settings"))),
        sweep_svg=_sweep_svg(read, command.get("sweep"), folder),
        fields=FIELDS,
        tuning=tuning_section(read(), record, folder),
        rows=page_rows(read(), folder, page_folder),
    )


def _sweep_svg(read: ReadResults, sweep: Any, folder: Path) -> str | None:
    if not sweep:
        return None
    match sweep:
        case {"axis": str(), "points": dict(points)} if all(
            type(at) in (int, float) for at in points.values()
        ):
            return plot_svg(read(), sweep)
    message = f"{folder / 'run.json'}: command.sweep lacks an axis, or a number for each point."
    raise UsageError(message, "Delete that entry to get a report without the plot.")
