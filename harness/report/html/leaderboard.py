"""Leaderboards as the template shows them. Only a page of several runs imports this, and pandas with it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from harness.core.result import Result
from harness.report import leaderboard_table as table
from harness.report.cells import figure, one_line
from harness.report.leaderboard import Board, make_boards
from harness.report.scores import MISSING, Group
from harness.report.stored_runs import groups_of
from harness.results.frame import records, to_frame, with_sample_ids


def boards_of_groups(groups: Sequence[Group]) -> dict[str, Any] | None:
    tables = list(map(_drawn, make_boards(groups)))
    return {"legend": table.LEGEND, "tables": tables} if tables else None


def boards_of_results(results: Iterable[Result], record: Mapping[str, Any]) -> dict[str, Any] | None:
    return boards_of_groups(groups_of(with_sample_ids(to_frame(results)), record))


def _drawn(board: Board) -> dict[str, Any]:
    names = table.columns(board)
    shares = [each.scores[board.ranked_by] or () for each in board.standings]
    axis_end = 10 * math.ceil(10 * max(end or 0 for share in shares for end in share))
    lines = [
        {
            "rank": standing.rank,
            "run": one_line(table.run_name(standing)),
            "cells": [table.cell(name, standing.scores[name]) for name in names],
            "beats": table.beats(board, standing),
            "bar": [round(1e4 * (end or 0) / axis_end, 1) for end in share],
        }
        for standing, share in zip(board.standings, shares, strict=True)
    ]
    return {
        "heading": table.heading(board),
        "ranked_by": board.ranked_by,
        "axis_end": axis_end,
        "titles": list(names.values()),
        "lines": lines,
        "notes": list(table.notes(board)),
        "grid": None if board.is_overall else _grid(board),
    }


def _grid(board: Board) -> Iterator[tuple[str, Iterable[tuple[str, str]]]]:
    columns = [map(_cell, records(each.outcomes)) for each in board.standings]
    return zip(map(one_line, board.standings[0].outcomes.index), zip(*columns, strict=True), strict=True)


def _cell(outcome: Any) -> tuple[str, str]:
    """Its class and its text."""
    if not outcome.correct:
        kind = "unknown" if outcome.is_open or outcome.why == MISSING else "wrong"
        return kind, one_line(outcome.why)
    if outcome.speedup is None:
        return "right", "right"
    return "fast" if outcome.speedup > 1 else "slow", f"{figure(outcome.speedup)}\N{MULTIPLICATION SIGN}"
