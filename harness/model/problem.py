"""Writes calls that share a trace as one problem: reference.py, problem.yaml and the real values."""

import ast
import contextlib
import hashlib
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import safetensors.torch
import torch
import yaml

from harness.core.errors import UsageError
from harness.core.records import digest
from harness.core.settings import Dtype
from harness.core.text import read_source
from harness.model.code import WIDTH
from harness.model.draws import HELPERS, Draw, arrangement, can_shuffle, expression, input_draw, weight_draw
from harness.model.survey import Call
from harness.model.texts import is_placeholder, texts_in
from harness.runtime.trees import dtype_name

VALUES = "values.safetensors"
_AXES = {
    1: ("count",),
    2: ("rows", "cols"),
    3: ("batch", "length", "width"),
    4: ("batch", "channels", "height", "width"),
}
_HEAD = '''\
"""What {title} computes in eval mode, as harness.capture recorded it.

The constructor is given the weights. harness.apply gives a solution those of each module that it replaces.
"""

{imports}

{variables}'''
_REAL = '''
def real(*key):
    """Values from the model, by a tensor's name and the sizes that they go with."""
    with safe_open(Path(__file__).with_name("{file}"), "pt") as file:
        if (name := " ".join(map(str, key))) not in file.keys():
            raise ValueError(f"{{key[0]}} has real values only for the captured sizes; draw others")
        return file.get_tensor(name).clone()'''
_TAIL = """
# harness.apply needs what follows, to find the modules that this problem stands for.
def as_called({inputs}):
    return {arguments}


CAPTURED = {{
{record}
}}
"""


def draws_of(call: Call) -> tuple[Draw, ...]:
    """For its inputs, then its weights."""
    weights = map(weight_draw, call.trace.weights.values(), call.weights)
    named = zip(call.trace.inputs, call.inputs, strict=True)
    return (*(input_draw(each) if name in call.trace.used else Draw.RANDOM for name, each in named), *weights)


def problem_key(call: Call) -> Any:
    """Equal for calls that differ only in their sizes, which become the cases."""
    tensors = [(each.dim(), each.dtype, arrangement(each)) for each in (*call.inputs, *call.weights)]
    return type(call.module), call.trace.digest, draws_of(call), *tensors


def drafts(calls: Sequence[Call]) -> Iterator["Draft"]:
    """Each has more of the real values than the one before, for code that breaks on others."""
    count, first = len(calls[0].inputs), draws_of(calls[0])
    kept = tuple(each if each is Draw.RANDOM else Draw.FIXED for each in first)
    trace = calls[0].trace

    def real(at: int, draw: Draw) -> Draw:
        if at >= count or draw is not Draw.RANDOM:
            return Draw.FIXED
        if trace.inputs[at] not in trace.used:
            return draw
        return Draw.SHUFFLED if all(can_shuffle(call.inputs[at]) for call in calls) else Draw.FIXED

    all_real = tuple(itertools.starmap(real, enumerate(first)))
    return (Draft(calls, draws) for draws in dict.fromkeys([first, kept, all_real]))


@dataclass(frozen=True)
class Draft:
    """A problem that is not written yet. Each call is a case."""

    calls: Sequence[Call]
    draws: tuple[Draw, ...]

    @cached_property
    def names(self) -> list[str]:
        """Of its inputs, then its weights."""
        trace = self.calls[0].trace
        return [*trace.inputs, *(f"self.{name}" for name in trace.weights)]

    @cached_property
    def dtype(self) -> str | None:
        """The one that all its floats have, if a case can name it."""
        found = {dtype_name(each.dtype) for each in _tensors(self.calls[0]) if each.is_floating_point()}
        return found.pop() if len(found) == 1 and found <= set(get_args(Dtype)) else None

    @cached_property
    def _sizes(self) -> tuple[dict[str, tuple[int, ...]], list[list[str]]]:
        """The variables with their value in each case, and each tensor's shape in terms of them."""
        tensors = list(zip(*map(_tensors, self.calls), strict=True))
        sizes = [list(zip(*(each.shape for each in group), strict=True)) for group in tensors]
        count = len(self.calls[0].inputs)
        first = _AXES.get(len(sizes[0]), ()) if count else ()
        variables: dict[str, tuple[int, ...]] = dict(zip(first, sizes[0], strict=False))

        def name_of(values: tuple[int, ...], axis: int, is_weight: bool) -> str:
            """Sizes can be equal by chance. No weight depends on the batch, the length or an image's size."""
            if is_weight:
                of_first = ["channels"] if "channels" in first else list(first[-1:])
                names = [*of_first, *(name for name in variables if name not in first)]
            else:
                names = [*first[axis : axis + 1], *reversed(variables)]
            if alike := next((name for name in names if variables[name] == values), None):
                return alike
            if set(values) == {1}:
                return "1"
            variables[name := f"size{len(variables) - len(first) + 1}"] = values
            return name

        shapes = [
            [name_of(each, axis, at >= count) for axis, each in enumerate(shape)]
            for at, shape in enumerate(sizes)
        ]
        return variables, shapes

    @property
    def cases(self) -> list[dict[str, int]]:
        return [{name: sizes[at] for name, sizes in self._sizes[0].items()} for at in range(len(self.calls))]

    @cached_property
    def _keys(self) -> list[list[str]]:
        """The variables that pick each tensor's real values: its own sizes, if those tell its cases apart."""
        keys = []
        for at, (shape, draw) in enumerate(zip(self._sizes[1], self.draws, strict=True)):
            own, firsts = [name for name in shape if name != "1"], dict[torch.Size, torch.Tensor]()
            tensors = () if draw is Draw.RANDOM else (_tensors(call)[at] for call in self.calls)
            are_enough = all(torch.equal(firsts.setdefault(each.shape, each), each) for each in tensors)
            keys.append(own if are_enough else list(self._sizes[0]))
        return keys

    @cached_property
    def _values(self) -> dict[str, torch.Tensor]:
        return {
            " ".join([name, *(str(case[each]) for each in key)]): tensor.detach().cpu().contiguous().clone()
            for call, case in zip(self.calls, self.cases, strict=True)
            for name, key, draw, tensor in zip(
                self.names, self._keys, self.draws, _tensors(call), strict=True
            )
            if draw is not Draw.RANDOM
        }

    @property
    def real_data(self) -> tuple[str, ...]:
        """What its files hold of the user's data, besides sizes and numbers."""
        kept = [name for name, draw in zip(self.names, self.draws, strict=True) if draw is not Draw.RANDOM]
        texts = texts_in([self.calls[0].args, self.calls[0].kwargs])
        return (*kept, *([] if all(map(is_placeholder, texts)) else ["the text that it needs"]))

    @cached_property
    def identity(self) -> str:
        """The same when the model is captured again, though its activations and its times differ."""
        call, kinds = self.calls[0], dict(zip(self.names, self.draws, strict=True))
        fixed = {key: v for key, v in self._values.items() if kinds[key.partition(" ")[0]] is Draw.FIXED}
        content = hashlib.sha256(safetensors.torch.save(fixed)).hexdigest()
        return digest(type(call.module).__qualname__, problem_key(call)[1:], self.cases, content)[:16]

    def files(self) -> dict[str, bytes]:
        """reference.py comes last, since a folder is a problem from the moment that it has one."""
        paths = list(dict.fromkeys(path or "the model" for call in self.calls for path in call.paths))
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        settings = {
            "description": f"{type(self.calls[0].module).__name__}, as at {paths[0]}{more}.",
            "shapes": self.cases,
            **({"dtypes": [self.dtype]} if self.dtype else {}),
            "mode": "eval",
        }
        text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=WIDTH)
        values = {VALUES: safetensors.torch.save(self._values)} if self._values else {}
        return {**values, "problem.yaml": text.encode(), "reference.py": self._reference().encode()}

    def _reference(self) -> str:
        call, count = self.calls[0], len(self.calls[0].inputs)
        made = [
            expression(", ".join([repr(name), *key]), draw, tensor, shape, at >= count, cast=not self.dtype)
            for at, (name, key, draw, tensor, shape) in enumerate(
                zip(self.names, self._keys, self.draws, _tensors(call), self._sizes[1], strict=True)
            )
        ]
        makers = [
            _maker("get_inputs", made[:count], call.trace.inputs),
            _maker("get_init_inputs", made[count:], list(call.trace.weights)),
        ]
        helpers = self._helpers()
        return "\n\n\n".join([self._head(), _model(call), *helpers, *makers, self._tail()])

    def _head(self) -> str:
        standard = ["import random"] if Draw.MASK in self.draws else []
        standard += ["from pathlib import Path", ""] if self._values else []
        imports = [*standard, "import torch", "import torch.nn.functional as F"]
        imports += ["from safetensors import safe_open"] if self._values else []
        variables = "\n".join(f"{name} = {size}" for name, size in self.cases[0].items())
        title = "".join(filter(str.isidentifier, type(self.calls[0].module).__name__.split()))
        text = _HEAD.format(
            title=title or "a module",
            imports="\n".join([*imports, "from torch import nn"]),
            variables=variables,
        )
        return text.strip()

    def _helpers(self) -> list[str]:
        needed = {
            "shuffled": Draw.SHUFFLED in self.draws or Draw.MASK in self.draws,
            "real_or_shuffled": Draw.MASK in self.draws,
            "strided": any(arrangement(each).strides for each in _tensors(self.calls[0])),
        }
        real = [_REAL.format(file=VALUES)] if self._values else []
        return [text.strip() for text in (*real, *(HELPERS[name] for name in needed if needed[name]))]

    def _tail(self) -> str:
        trace = self.calls[0].trace
        draws = enumerate(zip(trace.inputs, self.draws, strict=False))
        record = {
            "class": type(self.calls[0].module).__name__,
            "trace": trace.digest,
            "weights": list(trace.weights.values()),
            "fixed_inputs": [at for at, (name, draw) in draws if draw is Draw.FIXED and name in trace.used],
            "id": self.identity,
        }
        lines = "\n".join(f"    {key!r}: {value!r}," for key, value in record.items())
        return _TAIL.format(inputs=", ".join(trace.inputs), arguments=trace.arguments, record=lines).lstrip()


def identity_of(reference: Path) -> str | None:
    """None for a file that capture did not write. The file is not run."""
    with contextlib.suppress(UsageError, SyntaxError, ValueError, TypeError, KeyError):
        for node in ast.parse(read_source(reference)).body:
            match node:
                case ast.Assign([ast.Name("CAPTURED")], value):
                    return str(ast.literal_eval(value)["id"])
    return None


def _tensors(call: Call) -> list[torch.Tensor]:
    return [*call.inputs, *call.weights]


def _model(call: Call) -> str:
    trace, lines = call.trace, ["class Model(nn.Module):"]
    if trace.weights:
        lines += [*_definition("__init__", list(trace.weights)), "        super().__init__()"]
        for name, weight in zip(trace.weights, call.weights, strict=True):
            is_parameter = isinstance(weight, torch.nn.Parameter) and weight.is_floating_point()
            lines.append(f"        self.{name} = nn.{'Parameter' if is_parameter else 'Buffer'}({name})")
        lines.append("")
    lines += [*_definition("forward", trace.inputs), textwrap.indent("\n".join(trace.body), " " * 8)]
    return "\n".join(lines)


def _definition(name: str, parameters: Sequence[str]) -> list[str]:
    line = f"    def {name}({', '.join(['self', *parameters])}):"
    if len(line) <= WIDTH:
        return [line]
    return [f"    def {name}(", *(f"        {each}," for each in ("self", *parameters)), "    ):"]


def _maker(function: str, expressions: list[str], names: Sequence[str]) -> str:
    lines = [f"        {text},  # {name}\n" for text, name in zip(expressions, names, strict=True)]
    return f"def {function}():\n    return [" + (f"\n{''.join(lines)}    ]" if lines else "]")
