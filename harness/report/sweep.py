"""A sweep's results as lines over its axis: a table, a CSV's rows and a plot."""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from harness.core.result import Result
from harness.report.cells import device_label, figure, one_line, say, status_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REFERENCE, CEILING = "PyTorch reference", "copy ceiling"
_STYLES = {REFERENCE: ("black", ".--"), CEILING: ("grey", ":")}
_LOG_AXIS_SPAN = 100


@dataclass(frozen=True)
class Line:
    """`points` has GB/s, or for a row that was not timed or not right, the row itself."""

    name: str
    device: str
    is_solution: bool
    points: dict[float, float | Result]


def lines_of(results: Iterable[Result], sweep: Mapping[str, Any]) -> list[Line]:
    """`sweep` is run.json's `command.sweep`. Reference and ceiling are medians over a point's rows."""
    lines: dict[tuple[str, str], Line] = {}
    shared: dict[tuple[str, str], dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if (at := sweep["points"].get(result.case)) is None:
            continue
        name, device = one_line(result.solution, 60), device_label(result)
        line = lines.setdefault((device, result.solution), Line(name, device, result.role == "candidate", {}))
        line.points[at] = result.gbps if result.gbps and not result.failed else result
        if result.gbps and result.time_us and result.reference_time_us:
            shared[REFERENCE, device][at].append(result.gbps * result.time_us / result.reference_time_us)
        if result.ceiling_gbps:
            shared[CEILING, device][at].append(result.ceiling_gbps)
    found = [lines[key] for key in sorted(lines)]
    for (name, device), rates in shared.items():
        found.append(Line(name, device, False, {at: statistics.median(rates[at]) for at in rates}))
    return found


def render_sweep(results: Iterable[Result], sweep: Mapping[str, Any], console: Console) -> None:
    lines = lines_of(results, sweep)
    for device in sorted({line.device for line in lines}):
        shown = [line for line in lines if line.device == device]
        rows = [[Text(name, "bold") for name in (one_line(sweep["axis"]), *(line.name for line in shown))]]
        for at in sorted({at for line in shown for at in line.points}):
            rows.append([Text(str(at)), *(_cell(line.points.get(at)) for line in shown)])
        widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
        say(console, f"GB/s on {device}", "bold")
        for row in rows:
            for cell, width in zip(row, widths, strict=True):
                cell.align("right", width)
            say(console, Text("  ").join(row))
        say(console)


def plot_svg(results: Iterable[Result], sweep: Mapping[str, Any]) -> str:
    """An <svg> element. Text is drawn as outlines, so it needs no font and can hold no markup."""
    text = io.StringIO()
    draw(lines_of(results, sweep), sweep).savefig(
        text, format="svg", metadata={"Date": None, "Creator": None}
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def draw(all_lines: Iterable[Line], sweep: Mapping[str, Any]) -> "Figure":
    """A panel a device. A point that failed leaves a gap."""
    from matplotlib.figure import Figure

    lines = [line for line in all_lines if any(map(_is_rate, line.points.values()))]
    devices = sorted({line.device for line in lines}) or ["nothing was timed"]
    picture = Figure(figsize=(8, 4.5 * len(devices)), layout="constrained")
    places = sorted(sweep["points"].values())
    for number, device in enumerate(devices, 1):
        panel = picture.add_subplot(len(devices), 1, number)
        shown, curves = [line for line in lines if line.device == device], []
        for line in shown:
            rates = [rate if isinstance(rate := line.points.get(at), float) else math.nan for at in places]
            colour, style = (None, ".-") if line.is_solution else _STYLES.get(line.name, (None, ".--"))
            curves += panel.plot(places, rates, style, color=colour, markersize=4)
        if places and places[0] > 0 and places[-1] > _LOG_AXIS_SPAN * places[0]:
            panel.set_xscale("log", base=2)
        panel.set_title(device, parse_math=False)
        panel.set_xlabel(one_line(sweep["axis"]), parse_math=False)
        panel.set_ylabel("GB/s")
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.3)
        for label in panel.legend(curves, [line.name for line in shown]).get_texts() if shown else ():
            label.set_parse_math(False)
    return picture


def _is_rate(point: float | Result) -> bool:
    return isinstance(point, float)


def _cell(point: float | Result | None) -> Text:
    return status_text(point.status) if isinstance(point, Result) else Text(figure(point))
