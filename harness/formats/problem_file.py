"""Reads a reference and its problem.yaml into a Problem."""

import ast
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.config import check_settings, combine, read_yaml
from harness.config.values import read_dtype
from harness.core import formula
from harness.core.errors import UsageError, suggest
from harness.core.records import Case, Problem, digest
from harness.core.settings import RUN_WIDE
from harness.core.text import BadCoding, parse_python, read_source, shown, syntax_tree
from harness.formats import axis
from harness.formats.base import Options
from harness.formats.outline import Outline

_REFERENCE = "reference.py"
MAX_CASES = 1000
DEFAULT = "default"  # the shape, or the dtype, that the reference is written with
_FORMULAS = ("bytes", "flops")
_OWN_KEYS = ("description", "shapes", "dtypes", "sweep", *_FORMULAS)


def settings_files(reference: Path) -> list[Path]:
    """Where its settings may be. A problem.yaml belongs to the reference.py beside it, and to no other."""
    names = ("problem.yaml", "problem.yml") if reference.name == _REFERENCE else ()
    return list(map(reference.with_name, names))


def unused_settings(reference: Path) -> list[str]:
    """A warning for a problem.yaml that was probably meant for this Python file."""
    if reference.suffix != ".py" or (owner := reference.with_name(_REFERENCE)).exists():
        return []
    return [
        f"{path} is not used, since it belongs to a {_REFERENCE}. Rename {reference.name} to use it."
        for path in settings_files(owner)
        if path.is_file()
    ]


def read_problem(
    name: str,
    reference: Path,
    config: Mapping[str, Any],
    flags: Mapping[str, Any],
    axes: Mapping[str, list[int]] | None = None,
) -> Problem:
    """With `axes`, even empty, the cases are the points of the problem's sweep, in its first dtype."""
    try:
        source, fault = read_source(reference), None
    except BadCoding as error:  # like a syntax error, it costs only this problem's rows
        source, fault = "", f"{error.message} {error.hint}"
    path = next(filter(Path.is_file, settings_files(reference)), None)
    values = read_yaml(path) if path else {}
    problem = make_problem(name, reference, source, values, Options(config, flags, axes), path)
    return replace(problem, fault=fault or problem.fault, source=None)  # the judge reads the file


def make_problem(
    name: str,
    reference: Path,
    source: str,
    values: Mapping[str, Any],
    options: Options,
    values_file: Path | None = None,
) -> Problem:
    """`source` is Python with Model and get_inputs(), and `values` has the keys of a problem.yaml.

    Errors in the values name `values_file`, or else `reference`.
    """
    path, flags, axes = values_file or reference, options.flags, options.axes
    fault = _fault(source, reference)
    own = check_settings(values, str(path), also=_OWN_KEYS)
    if run_wide := sorted(own.keys() & RUN_WIDE):
        raise UsageError(f"{path}: '{run_wide[0]}' applies to a whole run.", "Move it to a config file.")
    variables = _top_level_variables(source) if source and (values or axes is not None) else None
    settings = combine({"the config": options.config, str(path): own, "the given settings": flags})
    if settings.stress and settings.domain:
        _check_domain(settings.domain, source, reference)
    # A config's dtype is only a default, as for any setting.
    dtypes = {**own, **flags}.get("dtype") or values.get("dtypes") or settings.dtype
    cases = _read_cases({**values, "dtypes": dtypes}, variables, path)
    in_file, swept = axis.read_variables(values.get("sweep") or {}, str(path)), None
    if axes is not None:
        sweep = axis.plan(in_file, axes, name)
        points = {"shapes": sweep.shapes(), "dtypes": cases[0].dtype}
        cases, swept = _read_cases(points, variables, path), sweep.axis
    formulas = {key: _read_formula(key, values[key], variables, path) for key in _FORMULAS if key in values}
    content_hash = digest(source, values)
    return Problem(
        name, reference.absolute(), cases, settings, content_hash, fault, formulas, axis=swept, source=source
    )


def checked_variables(problem: Problem, given: Mapping[str, Any]) -> dict[str, Any]:
    """The values of --set, by the rules for a shape."""
    if problem.fault:  # its rows say what is wrong
        return dict(given)
    variables = _top_level_variables(problem.source or read_source(problem.reference))
    origin = f"--set for {problem.name}"
    _check_shape(dict(given), variables, origin)
    for name, value in given.items():
        if isinstance(value, list) and type((variables or {}).get(name)) in (int, float):
            hint = "Give one number. `sweep --axis` tries several."
            raise UsageError(f"{origin}: '{name}' cannot be {shown(value)}.", hint)
    return {name: _like(variables, name, value, origin) for name, value in given.items()}


def _read_formula(key: str, value: Any, variables: Mapping[str, Any] | None, path: Path) -> str:
    try:
        names = formula.names_in(str(value))
    except ValueError as error:
        hint = (
            "Write numbers, variables of the reference and + - * / // **, such as 2 * rows * cols * itemsize."
        )
        raise UsageError(f"{path}: {key} cannot be {shown(value)}: {error}.", hint) from None
    known = {formula.ITEMSIZE, *(names if variables is None else variables)}
    if unknown := min(names - known, default=None):
        message = f"{path}: {key} uses '{unknown}', which is no top-level variable of the reference."
        raise UsageError(message, suggest(unknown, known))
    return str(value)


def _check_domain(domain: Mapping[str, Any], source: str, reference: Path) -> None:
    """Where the code shows forward's parameters. The judge checks the rest, but only after a build."""
    tree, outline = parse_python(source), Outline(source)
    if tree is None or outline.count_bindings("Model") != 1 or outline.assigns("forward"):
        return
    models = [each for each in tree.body if isinstance(each, ast.ClassDef) and each.name == "Model"]
    methods = [each for model in models if not model.decorator_list for each in model.body]
    forwards = [each for each in methods if isinstance(each, ast.FunctionDef) and each.name == "forward"]
    if len(forwards) != 1 or forwards[0].decorator_list or forwards[0].args.vararg:
        return
    if forwards[0].args.kwarg or forwards[0].args.kwonlyargs:
        return
    names = [each.arg for each in forwards[0].args.posonlyargs + forwards[0].args.args][1:]
    for key in domain:
        if key not in (*names, *map(str, range(len(names)))):
            raise UsageError(f"{reference}: domain names no input {shown(key)}.", suggest(key, names))


def _fault(source: str, path: Path) -> str | None:
    """Needs no judge, which a machine with no GPU never starts for CUDA files."""
    try:
        syntax_tree(source)
    except SyntaxError as error:
        return f"{path}:{error.lineno}: SyntaxError: {error.msg}"
    except ValueError as error:
        return f"{path}: {error}"
    except (RecursionError, MemoryError):
        raise UsageError(f"{path} is nested too deeply.", "Flatten it.") from None
    outline = Outline(source)
    for name in ("Model", "get_inputs"):
        if not outline.may_define(name):
            return f"{path} defines no {name}; a reference needs Model and get_inputs()"
    return None


def _read_cases(
    values: Mapping[str, Any], variables: Mapping[str, Any] | None, path: Path
) -> tuple[Case, ...]:
    shapes = _as_list(values.get("shapes")) or [{}]
    try:
        dtypes = [None if each == DEFAULT else read_dtype(each) for each in _as_list(values.get("dtypes"))]
    except ValueError as error:
        hint = f"Give {error}, or {DEFAULT}."
        raise UsageError(f"{path}: dtypes cannot be {shown(values['dtypes'])}.", hint) from None
    if len(shapes) * len(dtypes or [None]) > MAX_CASES:
        raise UsageError(f"{path} asks for more than {MAX_CASES} cases.", "Split the problem.")
    cases: dict[str, Case] = {}
    for shape in shapes:
        _check_shape(shape, variables, path)
        shape = {name: _like(variables, name, value, path) for name, value in shape.items()}
        for dtype in dtypes or [None]:
            name = case_name(spell(list(shape.values())), dtype)
            if name in cases:
                hint = "Remove one, or give every shape the same variables in the same order."
                raise UsageError(f"{path}: two cases are both called {name}.", hint)
            cases[name] = Case(name, shape, dtype)
    return tuple(cases.values())


def _check_shape(shape: Any, variables: Mapping[str, Any] | None, path: Path | str) -> None:
    hint = "Write each shape as {rows: 64, cols: 300}, naming top-level variables of the reference."
    try:
        json.dumps(shape)
    except (TypeError, ValueError):
        raise UsageError(f"{path}: a shape holds a value that is no number, text or list.", hint) from None
    if not isinstance(shape, dict):
        raise UsageError(f"{path}: {shown(shape)} is not a shape.", hint)
    for name, value in shape.items():
        if variables is not None and name not in variables:
            message = f"{path}: the reference has no top-level variable '{name}'."
            raise UsageError(message, suggest(str(name), variables))
        if value is None:
            raise UsageError(f"{path}: '{name}' has no value.", hint)
        if any(isinstance(each, int) and each.bit_length() > 64 for each in _as_list(value)):
            raise UsageError(
                f"{path}: '{name}' cannot be {shown(value)}.", "Give a number that fits 64 bits."
            )


def _like(variables: Mapping[str, Any] | None, name: str, value: Any, path: Path | str) -> Any:
    """Where the reference has a whole number, 1e3 is one too, and text is a slip."""
    if type((variables or {}).get(name)) is not int:
        return value
    if isinstance(value, str):
        raise UsageError(
            f"{path}: '{name}' cannot be the text {shown(value)}.", "Write the number in digits."
        )
    if isinstance(value, float) and not abs(value) < 2**64:
        raise UsageError(f"{path}: '{name}' cannot be {value}.", "Give a number that fits 64 bits.")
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


def case_name(shape: str, dtype: str | None) -> str:
    return "-".join(filter(None, (shape, dtype))) or DEFAULT


def spell(value: Any) -> str:
    return "x".join(map(spell, value)) if isinstance(value, list) else str(value)
