"""Reads a reference and its problem.yaml into a Problem."""

import ast
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.config import check_settings, read_dtype, read_yaml
from harness.core import formula
from harness.core.errors import UsageError, suggest
from harness.core.records import Case, Problem, digest
from harness.core.settings import RUN_WIDE, Settings
from harness.core.text import parse_python, read_source
from harness.discover import axis

MAX_CASES = 1000
_FORMULAS = ("bytes", "flops")
_OWN_KEYS = ("description", "shapes", "dtypes", "sweep", *_FORMULAS)


def read_problem(
    name: str,
    reference: Path,
    config: Mapping[str, Any],
    flags: Mapping[str, Any],
    axes: Mapping[str, list[int]] | None = None,
) -> Problem:
    """A problem.yaml belongs to the reference.py beside it, and to no other file.

    With `axes`, even empty, the cases are the points of the problem's sweep, in its first dtype.
    """
    source = read_source(reference)
    beside = (reference.with_name("problem.yaml"), reference.with_name("problem.yml"))
    path = next((path for path in beside if path.is_file() and reference.name == "reference.py"), None)
    values = read_yaml(path) if path else {}
    own = check_settings(values, str(path), also=_OWN_KEYS)
    if run_wide := sorted(own.keys() & RUN_WIDE):
        raise UsageError(f"{path}: '{run_wide[0]}' applies to a whole run.", "Move it to a config file.")
    variables = _top_level_variables(source) if path or axes is not None else None
    settings = Settings(**{**config, **own, **flags})
    # A config's dtype is only a default, as for any setting.
    dtypes = {**own, **flags}.get("dtype") or values.get("dtypes") or settings.dtype
    cases = _read_cases({**values, "dtypes": dtypes}, variables, path or reference)
    in_file, swept = axis.read_variables(values.get("sweep") or {}, str(path)), None
    if axes is not None:
        sweep = axis.plan(in_file, axes, name)
        points = {"shapes": sweep.shapes(), "dtypes": cases[0].dtype}
        cases, swept = _read_cases(points, variables, path or reference), sweep.axis
    formulas = {key: _read_formula(key, values[key], variables, path) for key in _FORMULAS if key in values}
    content_hash, fault = digest(source, values), _fault(source, reference)
    return Problem(name, reference.absolute(), cases, settings, content_hash, fault, formulas, axis=swept)


def _read_formula(key: str, value: Any, variables: Mapping[str, Any] | None, path: Path | None) -> str:
    try:
        names = formula.names_in(str(value))
    except ValueError as error:
        hint = (
            "Write numbers, variables of reference.py and + - * / // **, such as 2 * rows * cols * itemsize."
        )
        raise UsageError(f"{path}: {key} cannot be {value!r}: {error}.", hint) from None
    known = {formula.ITEMSIZE, *(names if variables is None else variables)}
    if unknown := min(names - known, default=None):
        message = f"{path}: {key} uses '{unknown}', which is no top-level variable of reference.py."
        raise UsageError(message, suggest(unknown, known))
    return str(value)


def _fault(source: str, path: Path) -> str | None:
    """Needs no judge, which a machine with no GPU never starts for CUDA files."""
    try:
        ast.parse(source)
    except SyntaxError as error:
        return f"{path}:{error.lineno}: SyntaxError: {error.msg}"
    except ValueError as error:
        return f"{path}: {error}"
    for name in ("Model", "get_inputs"):
        if not re.search(rf"\b{name}\b|import\s*\*", source):
            return f"{path} defines no {name}; a reference needs Model and get_inputs()"
    return None


def _read_cases(
    values: Mapping[str, Any], variables: Mapping[str, Any] | None, path: Path
) -> tuple[Case, ...]:
    shapes = _as_list(values.get("shapes")) or [{}]
    try:
        dtypes: list[str | None] = [read_dtype(dtype) for dtype in _as_list(values.get("dtypes"))]
    except ValueError as error:
        raise UsageError(f"{path}: dtypes cannot be {values['dtypes']!r}.", f"Give {error}.") from None
    if len(shapes) * len(dtypes or [None]) > MAX_CASES:
        raise UsageError(f"{path} asks for more than {MAX_CASES} cases.", "Split the problem.")
    cases: dict[str, Case] = {}
    for shape in shapes:
        _check_shape(shape, variables, path)
        shape = {name: _like(variables, name, value, path) for name, value in shape.items()}
        for dtype in dtypes or [None]:
            name = "-".join(filter(None, ("x".join(map(_spell, shape.values())), dtype))) or "default"
            if name in cases:
                hint = "Remove one, or give every shape the same variables in the same order."
                raise UsageError(f"{path}: two cases are both called {name}.", hint)
            cases[name] = Case(name, shape, dtype)
    return tuple(cases.values())


def _check_shape(shape: Any, variables: Mapping[str, Any] | None, path: Path) -> None:
    hint = "Write each shape as {rows: 64, cols: 300}, naming top-level variables of reference.py."
    try:
        json.dumps(shape)
    except (TypeError, ValueError):
        raise UsageError(f"{path}: a shape holds a value that is no number, text or list.", hint) from None
    if not isinstance(shape, dict):
        raise UsageError(f"{path}: {shape!r} is not a shape.", hint)
    for name, value in shape.items():
        if variables is not None and name not in variables:
            message = f"{path}: reference.py has no top-level variable '{name}'."
            raise UsageError(message, suggest(str(name), variables))
        if value is None:
            raise UsageError(f"{path}: '{name}' has no value.", hint)


def _like(variables: Mapping[str, Any] | None, name: str, value: Any, path: Path) -> Any:
    """Where the reference has a whole number, 1e3 is one too, and text is a slip."""
    if type((variables or {}).get(name)) is not int:
        return value
    if isinstance(value, str):
        raise UsageError(f"{path}: '{name}' cannot be the text {value!r}.", "Write the number in digits.")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _top_level_variables(source: str) -> dict[str, Any] | None:
    """Each with its value, where that is a constant. None for a reference that does not parse."""
    if (tree := parse_python(source)) is None:
        return None
    variables: dict[str, Any] = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            nodes = ast.walk(statement)
            names = [
                node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            ]
            value = statement.value
            parts = value.elts if isinstance(value, ast.Tuple) and len(names) > 1 else [value]
            constants = [part.value if isinstance(part, ast.Constant) else None for part in parts]
            variables |= dict.fromkeys(names) | dict(zip(names, constants, strict=False))
    return variables


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _spell(value: Any) -> str:
    return "x".join(map(_spell, value)) if isinstance(value, list) else str(value)
