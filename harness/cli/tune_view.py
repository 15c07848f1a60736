"""Prints the outcome of `tune`."""

import json
from collections.abc import Iterable
from statistics import geometric_mean

from harness.cli.output import emit, print_columns, warn
from harness.core.result import Result, Status
from harness.core.text import printable
from harness.report.cells import count, device_label, duration, figure, needs_explaining, one_line
from harness.report.table import plain_line
from harness.tuning.standings import Standings, counts
from harness.tuning.tuner import DROPPED, Tuner

_MAX_POINTS = 40
_MAX_CASES = 6
_MAX_FAILURES = 10


def print_points(tuner: Tuner) -> None:
    """One JSON object a point. Its status is that of the first row that keeps it from winning."""
    standings, winner = tuner.standings, tuner.standings.best()
    best = {case: standings.best([case]) for case in standings.cases}
    for name in _in_order(standings):
        rows = [row for case in standings.cases if (row := standings.rows[name].get(case))]
        telling = min(rows, key=lambda row: (not row.failed, counts(row)))
        verdict = {"status": telling.status.value, "reason": telling.reason, "message": telling.message}
        if len(rows) < len(standings.cases) and counts(telling):
            message = "the budget ended before its last case"
            verdict = {"status": Status.SKIPPED.value, "reason": DROPPED, "message": message}
        time_us = standings.time_us(name)
        point = {
            "problem": telling.problem,
            "solution": name,
            "point": tuner.grid.values(tuner.points[name]),
            **verdict,
            "time_us": time_us and float(f"{time_us:.6g}"),
            "speedup": time_us and float(f"{_speedup(rows):.6g}"),
            "winner": name == winner,
            "remeasured": standings.is_fresh(name),
            "best_for": [case for case in best if best[case] == name],
            "results": [row.to_dict() for row in rows],
        }
        emit(json.dumps(point) + "\n")


def show_standings(tuner: Tuner) -> None:
    _show_points(tuner)
    _show_failures(tuner)
    if winner := tuner.standings.best():
        if len(tuner.standings.cases) > 1:
            _show_cases(tuner, winner)
        _show_winner(tuner, winner)


def _show_points(tuner: Tuner) -> None:
    standings, winner = tuner.standings, tuner.standings.best()
    names = _in_order(standings)
    cases, best_us = standings.cases[:_MAX_CASES], standings.time_us(winner) if winner else None
    lines = [["  point", *map(one_line, cases), "relative" if winner else "", ""]]
    for name in names[:_MAX_POINTS]:
        time_us = standings.time_us(name)
        notes = {"measured again": standings.is_fresh(name), "the file's values": name == tuner.own}
        lines.append(
            [
                f"{'*' if name == winner else ' '} {_label(tuner, name)}",
                *(_cell(standings.rows[name].get(case)) for case in cases),
                f"{time_us / best_us:.3f}" if time_us and best_us else "",
                ", ".join(note for note, applies in notes.items() if applies),
            ]
        )
    print_columns(lines)
    if len(names) > _MAX_POINTS or len(standings.cases) > _MAX_CASES:
        _line("results.csv has the other rows.")
    tried = f"Tried {len(names)} of {count(tuner.grid.size, 'point')}"
    within = " within the budget" if tuner.ran_out_of_time else ""
    _line(f"\n{tried}{within}; {len(standings.ranked())} right and timed on every case.")


def _show_failures(tuner: Tuner) -> None:
    """The first row of each point that needs a word."""
    firsts = (
        next((row for row in rows.values() if needs_explaining(row) and row.reason != DROPPED), None)
        for rows in tuner.standings.rows.values()
    )
    failures = list(filter(None, firsts))
    for row in failures[:_MAX_FAILURES]:
        _line(plain_line(row) + (f" (line {row.line})" if row.line else ""))
    if len(failures) > _MAX_FAILURES:
        _line(f"... and {count(len(failures) - _MAX_FAILURES, 'more point')}, which the report has.")


def _show_cases(tuner: Tuner, winner: str) -> None:
    standings = tuner.standings
    lines = [["case", "best point", "time", "speedup", "the winner takes"]]
    for case in standings.cases:
        row = standings.rows[standings.best([case]) or winner][case]
        times = (
            duration(row.time_us),
            f"{figure(row.speedup)}x",
            duration(standings.time_us(winner, [case])),
        )
        lines.append([one_line(case), _label(tuner, row.solution), *times])
    _line("")
    print_columns(lines)


def _show_winner(tuner: Tuner, winner: str) -> None:
    standings = tuner.standings
    rows = list(standings.rows[winner].values())
    _line(f"\nWinner: {_label(tuner, winner)}")
    _line(f"On {device_label(rows[0])} it is {figure(_speedup(rows))}x as fast as the reference.")
    own_us, best_us = standings.time_us(tuner.own or ""), standings.time_us(winner)
    if tuner.own == winner:
        _line("These are the values that the file has.")
    elif tuner.own and own_us and best_us:
        doubt = "" if standings.is_surely_slower(tuner.own, winner) else ", which is within the noise"
        _line(f"It is {figure(own_us / best_us)}x as fast as with the file's values{doubt}.")
    elif not any(row.failed for row in standings.rows.get(tuner.own or "", {}).values()):
        _line("The file's own values were not timed, and may be faster.")
    if disturbed := standings.disturbed():
        points = count(len(disturbed), "right point")
        warn([f"other work spoilt the times of {points}, so a faster one may be missed. Try --resume."])
    warn(dict.fromkeys(f"{one_line(row.warning, 400)}." for row in rows if row.warning))


def _in_order(standings: Standings) -> list[str]:
    """The winner, the others that were timed from the fastest on, and then the rest."""
    return list(dict.fromkeys(filter(None, [standings.best(), *standings.ranked(), *standings.rows])))


def _speedup(rows: Iterable[Result]) -> float:
    return geometric_mean(row.speedup for row in rows if row.speedup)


def _cell(row: Result | None) -> str:
    if row is None:
        return ""
    if counts(row):
        return duration(row.time_us)
    if row.status is Status.PASS:
        return "not scored" if row.problem_flaw else "not timed"
    return DROPPED if row.reason == DROPPED else row.status.value


def _label(tuner: Tuner, name: str) -> str:
    return one_line(tuner.grid.label(tuner.points[name]))


def _line(text: str) -> None:
    emit(printable(text) + "\n")
