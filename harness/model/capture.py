"""harness.capture: finds where a model spends its time, and writes those modules as problems."""

import itertools
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.core.errors import UsageError, suggest
from harness.core.settings import Settings
from harness.formats.problem_file import MAX_CASES
from harness.judge.closeness import count_not_finite
from harness.model.calls import Unsuitable, agree
from harness.model.draws import Draw
from harness.model.loading import importing_from
from harness.model.problem import Draft, drafts, identity_of, problem_key
from harness.model.roofline import least_time
from harness.model.state import borrowed, require_model
from harness.model.survey import Call, Survey
from harness.model.swap import as_original
from harness.model.tables import some, table
from harness.results.files import writing
from harness.runtime.models import Setup
from harness.runtime.trees import flatten, tensors_in

_DRAWS = 3  # two indices have only two orders, so of three draws two are alike
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z][a-z]|[A-Z]{3})|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclass(frozen=True)
class CapturedProblem:
    """`gain` is the whole model's speedup if this ran at its `bound`, and `limit` if it took no time."""

    name: str
    folder: Path
    modules: tuple[str, ...]
    calls: int
    share: float
    bound: str | None
    gain: float | None
    limit: float | None
    real_data: tuple[str, ...]  # what its files hold of the model's own tensors and arguments


@dataclass(frozen=True)
class Captured:
    """`left` says, by a module's path, why it is no problem. `seconds` is one call of the model."""

    problems: tuple[CapturedProblem, ...]
    left: Mapping[str, str]
    seconds: float

    def __repr__(self) -> str:
        rows = [
            [
                each.name,
                str(each.calls),
                f"{each.share:.1%}",
                each.bound or "unknown",
                f"{each.gain:.2f}x" if each.gain else "-",
                f"{each.limit:.2f}x" if each.limit else "-",
                some(each.modules),
            ]
            for each in self.problems
        ]
        heads = ["problem", "calls", "share", "bound", "gain at bound", "gain if free", "modules"]
        rest = max(0.0, 1 - sum(each.share for each in self.problems))
        lines = [f"One call takes {self.seconds * 1e3:.3g} ms, and {rest:.1%} of that is in none of these."]
        reasons = defaultdict(list)
        for path, reason in self.left.items():
            reasons[reason].append(path)
        lines += [f"Not captured: {some(paths)}: {reason}." for reason, paths in reasons.items()]
        lines += [
            f"Real data in {each.name}: {', '.join(each.real_data)}."
            for each in self.problems
            if each.real_data
        ]
        return table(heads, rows, lines)


def capture(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    root: str | os.PathLike[str] = ".",
    *,
    top: int = 8,
    modules: str | type[nn.Module] | list[str | type[nn.Module]] | None = None,
) -> Captured:
    """Times `model(*args, **kwargs)` in eval mode, and writes its `top` modules to `root`/problems/.

    `modules` chooses them, by class or by patterns of paths such as "layers.*.mlp". Prints the ranking.
    The model, the arguments and the random generators are left as they were, and so is every existing file.
    """
    require_model(model, "capture")
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        hint = "Call it as capture(model, (x, y), {'mask': mask})."
        raise UsageError("capture() takes `args` as a tuple and `kwargs` as a dict.", hint)
    if type(top) is not int or top < 1:
        raise UsageError(f"capture() cannot write the top {top!r} modules.", "Give a whole number from 1 up.")
    root = Path(os.path.abspath(root))
    if blocked := next((each for each in (root, root / "problems") if each.is_file()), None):
        raise UsageError(f"{blocked} is a file.", "Name a folder as `root`.")
    chosen = None if modules is None else _chosen(model, modules)
    with borrowed(model) as state:
        survey = Survey(model, tuple(args), dict(kwargs or {}), state)
        survey.record(survey.small_modules() if chosen is None else chosen)
        survey.measure()
        as_original(model)
        captured = _write_top(survey, root, top)
    if not captured.problems:
        why = "".join(f"\n{path or 'the model'}: {reason}." for path, reason in captured.left.items())
        hint = "Name modules that the call runs with `modules`, or write a problem with `kernelgauge new`."
        raise UsageError(f"No module of this call can be captured.{why[:2000]}", hint)
    print(captured)
    return captured


def _chosen(model: nn.Module, wanted: Any) -> set[nn.Module]:
    named: dict[str, nn.Module] = dict(model.named_modules())
    chosen: set[nn.Module] = set()
    for each in wanted if isinstance(wanted, list | tuple | set) else [wanted]:
        if isinstance(each, type):
            found = {module for module in named.values() if isinstance(module, each)}
        else:
            found = {module for path, module in named.items() if fnmatchcase(path, str(each))}
        if not found:
            name = getattr(each, "__name__", str(each))
            raise UsageError(f"The model has no module '{name}'.", suggest(name, filter(None, named)))
        chosen |= found
    return chosen


def _write_top(survey: Survey, root: Path, top: int) -> Captured:
    groups = defaultdict(list)
    for call in survey.calls.values():
        groups[problem_key(call)].append(call)
    problems: list[CapturedProblem] = []
    left = dict(survey.unsuitable)
    for calls in sorted(groups.values(), key=lambda calls: -sum(call.seconds for call in calls)):
        paths = tuple(dict.fromkeys(path for call in calls for path in call.paths))
        try:
            if len(problems) == top:
                raise Unsuitable(f"it is not among the top {top}")
            folder = _write(draft := _usable_draft(calls[:MAX_CASES]), root)
        except Unsuitable as reason:
            left |= dict.fromkeys(paths, str(reason))
            continue
        least = {call: least_time(call, survey.device) for call in calls}
        seconds = sum(call.seconds for call in calls)
        rest = survey.seconds - seconds
        bound = least[max(calls, key=lambda call: call.seconds)][1]
        problems.append(
            CapturedProblem(
                name=folder.name,
                folder=folder,
                modules=paths,
                calls=sum(call.count for call in calls),
                share=seconds / survey.seconds,
                bound=bound,
                gain=survey.seconds / (rest + sum(each for each, _ in least.values())) if bound else None,
                limit=survey.seconds / rest if "" not in paths and rest > 0 else None,
                real_data=draft.real_data,
            )
        )
    return Captured(tuple(problems), left, survey.seconds)


def _usable_draft(calls: Sequence[Call]) -> Draft:
    for draft in drafts(calls):
        with tempfile.TemporaryDirectory() as name, importing_from(folder := Path(name)):
            for file, content in draft.files().items():
                (folder / file).write_bytes(content)
            faults = (_fault(draft, at, folder / "reference.py") for at in range(len(calls)))
            if not (fault := next(filter(None, faults), None)):
                return draft
    raise Unsuitable(fault)


def _fault(draft: Draft, at: int, path: Path) -> str | None:
    """Runs one case on the real values, and then on drawn ones as the judge would."""
    call = draft.calls[at]
    tensors = [*call.inputs, *call.weights]
    # An index that a shuffle has put out of range would end the user's CUDA context.
    has_indices = any(
        draw in (Draw.SHUFFLED, Draw.MASK) and each.dtype in (torch.int32, torch.int64)
        for name, draw, each in zip(draft.names, draft.draws, tensors, strict=True)
        if name in call.trace.used
    )
    device = "cuda" if any(each.is_cuda for each in tensors) and not has_indices else "cpu"
    setup = Setup(str(path), draft.cases[at], draft.dtype, device, seed=0, mode="eval")
    expected = call.module.forward(*call.args, **call.kwargs)
    try:
        reference = setup.load_reference()
        actual = reference.Model(*(each.detach().clone() for each in call.weights))(*call.inputs)
        if not agree(actual, expected, Settings()):
            return "its recorded operations do not give its output"
        model = setup.make_model(reference, reference.Model)
        outputs = [tensors_in(flatten(model(*setup.make_inputs(reference, seed)))) for seed in range(_DRAWS)]
    except Exception as error:
        return f"its recorded operations fail ({type(error).__name__}: {error})"
    if max(map(count_not_finite, outputs)) > count_not_finite(tensors_in(flatten(expected))):
        return "it gives NaN or infinity on other values"
    if any(all(map(torch.equal, *pair)) for pair in itertools.combinations(outputs, 2)):
        return "its inputs cannot be varied enough to change its output"
    return None


def _write(draft: Draft, root: Path) -> Path:
    """Into a new folder. One that an earlier capture made for the same problem is kept, with any edits."""
    module = draft.calls[0].module
    parts = list(module.children()) if type(module) is nn.Sequential else [module]
    words = _WORD_START.sub("_", "_".join(type(each).__name__ for each in parts)).lower()
    stem = re.sub(r"[^a-z0-9]+", "_", words).strip("_")[:60] or "module"
    with writing(problems := root / "problems"):
        problems.mkdir(parents=True, exist_ok=True)
        for folder in sorted(problems.iterdir()):
            if identity_of(folder / "reference.py") == draft.identity:
                return folder
        taken = {each.name.partition(".")[0].lower() for each in problems.iterdir()}
        names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        (folder := problems / next(name for name in names if name not in taken)).mkdir()
        for name, content in draft.files().items():
            (folder / name).write_bytes(content)
    return folder
