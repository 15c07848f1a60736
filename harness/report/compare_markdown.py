"""A comparison as GitHub-flavoured Markdown, for a pull request or a CI job's summary."""

import re
from collections.abc import Iterable

from harness.report.cells import one_line
from harness.report.compare import Pair
from harness.report.compare_table import FINDING_COLUMNS, finding_cells, shown_pairs, summary
from harness.report.compare_warnings import warnings


def markdown(pairs: list[Pair]) -> str:
    """Warnings and the summary come first, since the table may be long."""
    table = [
        _row(("problem", "case", "solution", *FINDING_COLUMNS)),
        "|---|---|---|--:|--:|---|---|",
        *(_row(_cells(pair)) for pair in shown_pairs(pairs)),
    ]
    blocks = [f"> **Warning:** {warning}" for warning in warnings(pairs, _code)]
    blocks += ["\n".join(f"- {line}" for line in summary(pairs)), "\n".join(table)]
    return "\n\n".join(blocks) + "\n"


def _cells(pair: Pair) -> list[str]:
    problem, solution, case = map(_code, pair.key)
    a, b, change, interval = (cell.plain for cell in finding_cells(pair))
    return [problem, case, solution, a, b, f"**{change}**" if pair.fails else change, interval]


def _row(cells: Iterable[str]) -> str:
    """A bar ends a cell even inside a code span."""
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _code(text: str) -> str:
    """A code span, since backslashes do not stop GitHub from linking @names and #numbers."""
    text = one_line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
