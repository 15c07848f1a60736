"""Lays live objects out as a reference and solutions, for as long as they are judged."""

import functools
import hashlib
import inspect
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import MachineError, UsageError
from harness.core.result import Result
from harness.languages.triton.sending import function_of
from harness.live.refusals import with_advice
from harness.live.sending import Sender
from harness.live.weights import Weights, weights_beside, weights_of
from harness.runtime.calls import signature_of

_HEAD = '''\
"""Stands for live objects, which are in the files beside it: {digest}."""

{imports}from harness.runtime import sent

'''
_INPUTS_HINT = "Give a function that draws new arguments at each call: inputs=lambda: [torch.randn(64, 64)]."


def judge_live(
    judge_files: Callable[[str, list[str]], list[Result]], reference: Any, candidates: Any, inputs: Any
) -> list[Result]:
    """The reference and each candidate may be a path or an object."""
    candidates = _checked(reference, candidates, inputs)
    with tempfile.TemporaryDirectory(prefix="kernelgauge-") as name:
        # Each has a folder to itself: a judge can read only the reference's, and a worker no other's.
        folder, paths, homes = Path(name).resolve(), [], dict[str, str | None]()
        taken = {Path(each).stem for each in candidates if not callable(each)}
        try:
            is_live = callable(reference)
            problem, weights = _write_reference(folder, reference, inputs) if is_live else (reference, {})
            for index, each in enumerate(candidates):
                if callable(each):
                    path = folder / f"candidate-{index}" / f"{_new_name(each, taken)}.py"
                    are_made = is_live and not any(isinstance(one, type) for one in (reference, each))
                    _write_candidate(path, each, weights, keeps_weights=are_made)
                    homes[str(path)] = _written_in(each)
                paths.append(str(path) if callable(each) else os.fspath(each))
        except OSError as error:
            message = f"Cannot write the objects to {folder}: {error.strerror or error}."
            raise MachineError(message, "Set TMPDIR to a folder with room for their tensors.") from None
        results = judge_files(os.fspath(problem), paths)
    results = [replace(each, message=each.message and with_advice(each.message)) for each in results]
    return [replace(each, file=homes.get(each.file or "", each.file)) for each in results]


def _checked(reference: Any, candidates: Any, inputs: Any) -> list[Any]:
    listed = list(candidates) if isinstance(candidates, list | tuple) else [candidates]
    for role, each in (("reference", reference), *(("candidate", each) for each in listed)):
        if function_of(each):
            hint = "Give a function that allocates the output, launches the kernel and returns the output."
            raise UsageError(f"The {role} is a bare kernel, which cannot be called without a grid.", hint)
        if not (callable(each) or isinstance(each, str | os.PathLike)):
            hint = "Give a function, an nn.Module or a path."
            raise UsageError(f"The {role} cannot be of the type {type(each).__name__}.", hint)
    if not listed:
        raise UsageError("There is no candidate.", "Give a function, an nn.Module or a path.")
    if not callable(reference) and inputs is not None:
        raise UsageError(f"{reference} has its own get_inputs().", "Leave `inputs` out.")
    if callable(reference) and not callable(inputs):
        given = "missing" if inputs is None else f"a {type(inputs).__name__}, not a function"
        raise UsageError(f"`inputs` is {given}.", _INPUTS_HINT)
    parameters = signature.parameters.values() if (signature := inputs and _signature(inputs)) else ()
    for each in parameters:
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise UsageError(f"`inputs` is called with no arguments, but needs `{each.name}`.", _INPUTS_HINT)
    return listed


def _write_reference(parent: Path, reference: Any, inputs: Any) -> tuple[Path, Weights]:
    (folder := parent / "reference" / _new_name(reference, set())).mkdir(parents=True)
    model, drawing = Sender(folder, "reference"), Sender(folder, "inputs")
    model.send(reference, f"The reference {folder.name}", functools.partial(weights_of, reference))
    drawing.send((inputs, _signature(reference)), "`inputs`")
    text = (
        _HEAD.format(digest=_digest(folder), imports="")
        + f"Model = sent.model_class(__file__, 'reference', {_written_in(reference) or folder.name!r})\n"
        + f"get_inputs = sent.inputs_of(__file__, Model, {_written_in(inputs) or 'inputs'!r})\n"
    )
    (path := folder / "reference.py").write_text(text, encoding="utf-8")
    return path, model.weights


def _write_candidate(path: Path, candidate: Any, weights: Weights, keeps_weights: bool) -> None:
    """With `keeps_weights` it is never given the reference's, which would hide a fault in its own."""
    path.parent.mkdir()
    sender = Sender(path.parent, "candidate")
    sender.send(
        candidate, f"The candidate {path.stem}", functools.partial(weights_beside, weights, candidate)
    )
    imports = "".join(f"import {name}\n" for name in sender.language_modules)  # as a file would show them
    builds_late = bool(sender.names & {"load_inline", "load"})
    arguments = f"{_written_in(candidate) or path.stem!r}, {builds_late}, {keeps_weights}"
    text = _HEAD.format(digest=_digest(path.parent), imports=imports)
    path.write_text(f"{text}ModelNew = sent.model_class(__file__, 'candidate', {arguments})\n", "utf-8")


def _digest(folder: Path) -> str:
    """Makes a row's hashes cover the objects."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _called(value: Any) -> Any:
    """The function that a call of it, or of an instance of it, comes to."""
    if isinstance(value, functools.partial):
        return _called(value.func)
    if isinstance(value, type | torch.nn.Module):
        return inspect.unwrap(getattr(value, "forward", value.__call__))
    return inspect.unwrap(value) if inspect.isroutine(value) else value.__call__


def _written_in(value: Any) -> str | None:
    code = getattr(_called(value), "__code__", None)
    return code and code.co_filename


def _signature(reference: Any) -> inspect.Signature | None:
    """Only the names and the kinds, which tell keywords from a dict that is an argument."""
    if isinstance(reference, type):
        signature = signature_of(reference)
    else:
        try:
            signature = inspect.signature(getattr(reference, "forward", reference))
        except (TypeError, ValueError):  # it is built in
            return None
    bare = (
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else None)
        for each in signature.parameters.values()
    )
    return inspect.Signature(list(bare))


def _new_name(value: Any, taken: set[str]) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    name = re.sub(r"\W", "", str(getattr(value, "__name__", type(value).__name__)))[:60] or "function"
    names = (name if count == 1 else f"{name}-{count}" for count in range(1, len(taken) + 2))
    taken.add(name := next(each for each in names if each not in taken))
    return name
