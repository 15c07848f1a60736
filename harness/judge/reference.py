"""One case's reference model, and what it gives on each trial."""

import contextlib
import copy
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.judge.closeness import count_not_finite, outside, same_bytes
from harness.judge.codes import is_quantized
from harness.judge.tolerance import bounds_for, magnitude
from harness.judge.trials import Trial
from harness.protocol.worker import Description
from harness.runtime import torch_private
from harness.runtime.backward import missing_gradient
from harness.runtime.calls import as_given
from harness.runtime.models import REFERENCE, Setup, cast_floats, line_in, seed_all, written_in
from harness.runtime.storages import map_storages
from harness.runtime.trees import (
    FieldNames,
    count_bytes,
    describe,
    encode_inputs,
    field_names,
    flatten,
    map_tensors,
    raw_bytes,
    tensors_in,
    with_leaves,
)
from harness.runtime.weights import has_values, named_state, named_weights, summarise

_POOLED_SEEDS = 6
_CHEAP_COPY_BYTES = 2**28
_STEADY_GRADIENTS = (
    "with `backward: true`, the inputs' values may decide neither shapes nor which gradients exist"
)


@dataclass
class Expectation:
    """`values` has the outputs by path, and under "input N" each input that the reference changed."""

    trial: Trial
    inputs: list[Any]
    values: dict[str, Any]
    descriptions: dict[str, Description]
    changed_inputs: list[int]
    returned_inputs: list[int]
    random: bool
    model: Any
    tree: Any = None  # as the reference returned it, with no leaves
    field_names: FieldNames = field(default_factory=dict)
    dense: dict[str, list[int]] = field(default_factory=dict)  # the strides of outputs without gaps
    kept_by_model: set[str] = field(default_factory=set)  # outputs that its next call may overwrite
    scales: dict[str, float] = field(default_factory=dict)
    least_scales: dict[str, float] = field(default_factory=dict)
    truth: dict[str, Any] | None = None
    rounding: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)  # see precision.py

    def scale(self, path: str) -> float:
        if path not in self.scales:
            self.scales[path] = magnitude(as_real(self.values[path]))
        return max(self.scales[path], self.least_scales.get(path, 0.0))


def as_real(value: Any) -> torch.Tensor:
    """Any comparable leaf as a real tensor. A Python float is held to float32's precision."""
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Reference:
    """Keeps expectations for the problem's next candidates, up to `budget_bytes`."""

    def __init__(self, setup: Setup, settings: Settings, budget_bytes: int) -> None:
        self.setup = setup
        self.settings = settings
        self._budget_bytes = budget_bytes
        self._kept: dict[Trial, Expectation] = {}
        self._pooled: dict[str, float] = {}
        self._latest: Expectation | None = None
        self.in_place = True  # until the first call shows otherwise
        self._wrote_to_inputs = False
        self.left_out: set[str] = set()
        self.allowed_noise = False
        with self.blamed():
            self._module = setup.load_reference()
            self.own_check = _own_check(self._module)
            if self.own_check and setup.backward:
                raise ValueError("check_output cannot judge gradients; remove it, or set `backward: false`")
            self.model = self.fresh_model()
            self.weights = summarise(named_weights(self.model))
            state = {name: tensor.clone() for name, tensor in named_state(self.model).items()}
            first = self._evaluate(Trial(setup.seed), self.draw(setup.seed), self.model)
            self.updated_state = _changed_since(state, self.model)
            del state
            self.in_place = bool(first.changed_inputs or self._wrote_to_inputs)
            self.stateful = not self._repeats(first)
        self.repeatable = not (self.stateful or first.random)
        self.descriptions = first.descriptions
        tensors = ((path, each) for path, each in first.values.items() if isinstance(each, torch.Tensor))
        self.quantized = {path for path, each in tensors if is_quantized(each)}
        self.not_finite = count_not_finite(tensors_in(first.values))
        numbers = (path for path, value in first.values.items() if isinstance(value, torch.Tensor | float))
        self.own_scales = {path: first.scale(path) for path in numbers}
        self.input_bytes = sum(raw_bytes(tensor).numel() for tensor in tensors_in(first.inputs))
        returned = {f"input {index}" for index in first.returned_inputs}
        self.output_bytes = count_bytes([first.values[path] for path in first.values.keys() - returned])
        floats = (t.dtype for t in tensors_in([first.inputs, first.values]) if t.is_floating_point())
        self.float_dtype = next(floats, torch.float32)
        self.keep(first)

    @property
    def footprint_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + count_bytes(named_weights(self.model))

    @property
    def variables(self) -> dict[str, Any]:
        return vars(self._module)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """An exception in here is the problem's fault."""
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError, Finding):
            raise
        except (Exception, SystemExit) as error:
            files = written_in(self.setup.reference)
            where = next((f"{file}:{line}" for file in files if (line := line_in(error, file))), files[0])
            message = f"{where}: {type(error).__name__}: {error}"
            raise Finding(Status.PROBLEM_ERROR, "reference_failed", message, phase="reference") from error

    def held_bytes(self) -> int:
        kept = [*self._kept.values(), *([self._latest] if self._latest else [])]
        return count_bytes(
            [named_weights(self.model), [[each.inputs, each.values, each.truth] for each in kept]]
        )

    def restart(self) -> None:
        """A model that keeps state starts afresh with each candidate, and then sees the same calls."""
        sys.modules[REFERENCE] = self._module  # another case has run the file since, and made its own classes
        if self.stateful:
            self.model = self.fresh_model()

    def fresh_model(self) -> Any:
        with self.blamed():
            return self.setup.make_model(self._module, self._module.Model)

    def draw(self, seed: int, all_on_device: bool = False) -> list[Any]:
        self._latest = None
        with self.blamed():
            return self.setup.make_inputs(self._module, seed, all_on_device)

    def recall(self, trial: Trial) -> Expectation | None:
        return self._latest if self._latest and self._latest.trial == trial else self._kept.get(trial)

    def expect(self, trial: Trial) -> Expectation:
        """On the problem's own inputs."""
        return self.recall(trial) or self.keep(self.evaluate(trial, self.draw(trial.seed)))

    def evaluate(self, trial: Trial, inputs: list[Any], model: Any = None) -> Expectation:
        model = self.model if model is None else model
        with self.blamed():
            before = _copy(model) if self.stateful else model
            expectation = self._evaluate(trial, inputs, model)
        expectation.model = before
        return expectation

    def pooled_scale(self, path: str) -> float:
        """An output's magnitude over several seeds. A lone sum may be near zero by chance."""
        if path not in self._pooled and not self.stateful:
            seeds = range(self.setup.seed, self.setup.seed + _POOLED_SEEDS)
            scales = sorted(self.expect(Trial(seed)).scale(path) for seed in seeds)
            self._pooled[path] = scales[len(scales) // 2]
        return self._pooled.get(path, 0.0)

    def truth(self, expectation: Expectation) -> dict[str, Any]:
        """The same values in float64, else in float32 without TF32; empty if neither can be had.

        It is slow, so it is made only once a candidate differs from the reference.
        """
        if expectation.truth is None:
            usable = self.settings.truth == "precise" and expectation.model is not None
            size = count_bytes([expectation.inputs, expectation.values])
            dtypes = (torch.float64, torch.float32)[size > self._budget_bytes :] if usable else ()
            expectation.truth = {}
            for dtype in dtypes:
                try:
                    with float32_as("ieee"):
                        expectation.truth = self.evaluate_in(dtype, expectation, expectation.inputs)
                    break
                except torch.OutOfMemoryError:
                    if dtype is torch.float32:  # with no truth, an exact kernel could fail against TF32
                        expectation.truth = None
                        raise
                except Exception:  # the reference fixes a dtype, or an operator lacks this one
                    continue
        return expectation.truth

    def keep(self, expectation: Expectation) -> Expectation:
        size = count_bytes([expectation.inputs, expectation.values])
        if self.stateful:
            return expectation
        if self.held_bytes() + size <= self._budget_bytes:
            self._kept[expectation.trial] = expectation
        else:
            self._latest = expectation
        return expectation

    def _evaluate(self, trial: Trial, inputs: list[Any], model: Any) -> Expectation:
        encode_inputs(inputs)  # refuses what cannot be sent to a worker
        private = map_storages(self._private, inputs)
        seed_all(trial.seed, "call")
        random_state = _random_state()
        versions = [torch_private.write_count(tensor) for tensor in tensors_in(private)]
        outputs = flatten(tree := model(*private))
        # An in-place ReLU changes no positive value, yet would change a stress trial's.
        self._wrote_to_inputs |= versions != [
            torch_private.write_count(tensor) for tensor in tensors_in(private)
        ]
        if self.setup.device == "cuda":
            torch.cuda.synchronize()  # so that a failed kernel is seen here
        after = tensors_in(private)
        pairs = enumerate(zip(tensors_in(inputs), after, strict=True))
        changed = [
            i for i, (old, new) in pairs if old is not new and not same_bytes(raw_bytes(old), raw_bytes(new))
        ]
        descriptions = {path: describe(leaf) for path, leaf in outputs.items()}
        for path, description in descriptions.items():
            if description["kind"] not in ("tensor", "scalar", "empty list"):
                raise TypeError(f"{path} is a {description['kind']}; return dense tensors or numbers")
            if missing := missing_gradient(path, description):
                raise ValueError(f"{missing}; {_STEADY_GRADIENTS}")
        returned = {(tensor.data_ptr(), tensor.numel()) for tensor in tensors_in(outputs)}
        values = outputs | {f"input {i}": after[i] for i in changed}
        tensors = {path: leaf for path, leaf in outputs.items() if isinstance(leaf, torch.Tensor)}
        own = _storages_of(model, *(each for each in vars(self._module).values() if torch.is_tensor(each)))
        return Expectation(
            trial=trial,
            inputs=inputs,
            values=map_tensors(self._snapshot, values),
            descriptions=descriptions,
            changed_inputs=changed,
            returned_inputs=[i for i in changed if (after[i].data_ptr(), after[i].numel()) in returned],
            random=not torch.equal(random_state, _random_state()),
            model=model,
            tree=with_leaves(tree, dict.fromkeys(outputs)) if self.own_check else None,
            field_names=field_names(tree),
            dense={path: list(each.stride()) for path, each in tensors.items() if _is_dense(each)},
            kept_by_model={
                path for path, each in tensors.items() if each.untyped_storage().data_ptr() in own
            },
        )

    def _private(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy for the model to work on, saved where it is large and the model is known not to write."""
        spare = not self.in_place and count_bytes(tensor) > _CHEAP_COPY_BYTES
        return tensor if spare else tensor.clone()

    def _snapshot(self, tensor: torch.Tensor) -> torch.Tensor:
        """An output may be a view of a buffer that the next call changes. A large one is copied only then."""
        small = count_bytes(tensor) <= _CHEAP_COPY_BYTES
        copy_it = small or tensor.untyped_storage().data_ptr() in _storages_of(self.model)
        return tensor.detach().to(self.setup.device, copy=copy_it).contiguous()

    def evaluate_in(self, dtype: torch.dtype, expectation: Expectation, inputs: list[Any]) -> dict[str, Any]:
        """The expectation's tensors again, with the model and `inputs` in another precision."""
        floats = [t for t in tensors_in([inputs, expectation.values]) if t.is_floating_point()]
        if expectation.random and (dtype is torch.float64 or any(t.dtype != dtype for t in floats)):
            raise ValueError("random draws depend on the dtype")
        model = copy.deepcopy(expectation.model)
        cast_floats(model, dtype)
        inputs = map_storages(
            lambda t: t.to(dtype) if t.is_floating_point() and t.dtype != dtype else self._private(t),
            inputs,
        )
        seed_all(expectation.trial.seed, "call")
        values = flatten(model(*inputs))
        values |= {f"input {i}": tensors_in(inputs)[i] for i in expectation.changed_inputs}
        truth = {}
        for path, plain in expectation.values.items():
            if isinstance(plain, torch.Tensor) and values[path].shape == plain.shape:
                narrow = plain.is_floating_point() and plain.element_size() < 4
                truth[path] = (
                    values[path].to(plain.device, torch.float32 if narrow else plain.dtype).contiguous()
                )
        return truth

    def evaluate_mixed(self, dtype: torch.dtype, expectation: Expectation) -> dict[str, Any]:
        """The expectation's outputs again, under autocast."""
        model = copy.deepcopy(expectation.model) if self.stateful else expectation.model
        seed_all(expectation.trial.seed, "call")
        with torch.autocast(self.setup.device, dtype):
            return flatten(model(*map_storages(self._private, expectation.inputs)))

    def _repeats(self, first: Expectation) -> bool:
        """Other inputs come between, since a moving average of one batch does not move."""
        self.model(*self.draw(first.trial.seed + 1))
        seed_all(first.trial.seed, "call")
        again = flatten(self.model(*map_storages(self._private, first.inputs)))
        for path, description in first.descriptions.items():
            if describe(again.get(path)) != description:
                return False
            if description["kind"] == "tensor":
                old = as_real(first.values[path])
                new = as_real(again[path]).to(old.device)
                bounds = bounds_for(old.dtype, first.scale(path), Settings())
                if not torch.equal(new, old) and outside(new, old, bounds).any():
                    return False
        return True


def _own_check(module: object) -> Callable[[list[Any], Any, Any], Any] | None:
    check = getattr(module, "check_output", None)
    if not check or check is subprocess.check_output:  # imported for another purpose
        return None
    return lambda inputs, output, expected: check(as_given(inputs), output, expected)


def _storages_of(model: Any, *more: Any) -> set[int]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    held = tensors_in([*map(vars, modules), *more])
    dense = (tensor for tensor in held if has_values(tensor) or tensor.is_complex())
    return {tensor.untyped_storage().data_ptr() for tensor in dense}


def _is_dense(tensor: torch.Tensor) -> bool:
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).is_contiguous()


def _changed_since(before: dict[str, torch.Tensor], model: Any) -> list[str]:
    return [
        name
        for name, now in named_state(model).items()
        if name in before
        and now.shape == before[name].shape
        and not same_bytes(raw_bytes(now.contiguous()), raw_bytes(before[name].contiguous()))
    ]


def _copy(model: Any) -> Any:
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError):
        return None


def _random_state() -> torch.Tensor:
    return torch.cat([each.get_state() for each in (torch.default_generator, *torch.cuda.default_generators)])


@contextlib.contextmanager
def float32_as(arithmetic: Literal["ieee", "tf32"]) -> Iterator[None]:
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = arithmetic
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
