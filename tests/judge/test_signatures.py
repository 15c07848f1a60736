"""Keyword arguments, objects and caches, as inputs and as outputs."""

from collections import namedtuple

import pytest
import torch
from scenarios import DEVICES, run, write_problem

from harness.core.result import Finding
from harness.core.settings import Settings
from harness.judge.audit import audit
from harness.judge.own_check import objection
from harness.judge.reference import Reference
from harness.judge.stress import expect_stressed
from harness.judge.trials import Trial
from harness.runtime.calls import arguments_of, as_inputs
from harness.runtime.models import Setup
from harness.runtime.trees import Outcome, decode, encode_inputs, field_names, flatten, tensors_in

REFERENCE = """\
from dataclasses import dataclass
from typing import NamedTuple

import torch

past = 3


class Cache:
    def __init__(self, keys):
        self.keys, self.steps, self.device = keys, [], keys.device

    def append(self, key):
        self.keys = torch.cat([self.keys, key])
        self.steps.append(len(self.keys))


class Shift(NamedTuple):
    by: torch.Tensor
    unused: None = None


@dataclass(frozen=True, slots=True)
class Output:
    hidden: torch.Tensor
    attention: None = None


class Model(torch.nn.Module):
    def forward(self, x, mask=None, *, shift, cache):
        assert isinstance(cache, Cache) and len(cache.keys) == past and cache.device.type == x.device.type
        cache.append(x)
        return Output(x + shift.by)


def get_inputs():
    cache = Cache(torch.randn(past, 32))
    return (torch.randn(1, 32),), {"mask": None, "shift": Shift(torch.randn(1, 32)), "cache": cache}
"""

TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def add(x, by, y):
    at = tl.arange(0, 32)
    tl.store(y + at, tl.load(x + at) + tl.load(by + at))


def ModelNew(x, mask=None, *, shift, cache):
    assert type(cache) is Cache and type(shift) is Shift and len(cache.keys) == past
    y = torch.empty_like(x)
    add[(1,)](x, shift.by, y)
    cache.append(x)
    return Output(y)
"""
TORCH = """\
def ModelNew(x, mask=None, *, shift, cache):
    assert type(cache) is Cache and len(cache.keys) == past
    cache.append(x)
    return Output(shift.by + x)
"""
SOLUTIONS = {
    "right": TRITON,
    "decoy": TRITON.replace("Output(y)", "Output(x + shift.by)"),
    "timed": TORCH,
    "forgets": TORCH.replace("cache.append(x)", "pass"),
    "appends_wrongly": TORCH.replace("append(x)", "append(x + 1)"),
    "writes": TORCH.replace("cache.append(x)", "old = cache.keys; cache.append(x); old.zero_()"),
}


@pytest.fixture(scope="module", params=DEVICES)
def rows(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("signatures")
    write_problem(root, SOLUTIONS, REFERENCE)
    (root / "problems/tiny/problem.yaml").write_text("max_rounds: 3\nmin_rounds: 3\nallow_torch_only: true\n")
    return run(root, "--device", request.param).rows


@pytest.mark.slow
def test_a_kernel_passes_with_keywords_and_objects_of_the_references_classes(rows):
    assert rows["right"]["status"] == "pass", rows["right"]["message"]
    assert rows["right"]["problem_flaw"] is None
    assert "do not make the answer" in rows["decoy"]["message"]


@pytest.mark.slow
def test_a_cache_does_not_grow_while_it_is_timed(rows):
    assert rows["timed"]["status"] == "torch_only", rows["timed"]["message"]
    assert rows["timed"]["wall_us"] and rows["timed"]["speedup"]


@pytest.mark.slow
def test_what_is_done_to_a_cache_is_compared(rows):
    assert [rows[name]["status"] for name in ("forgets", "appends_wrongly", "writes")] == ["incorrect"] * 3
    assert "cache.keys" in rows["forgets"]["message"]
    assert "the updated cache.keys" in rows["appends_wrongly"]["message"]
    assert rows["writes"]["reason"] == "input_changed"


EXTREMES = """\
from collections import namedtuple

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return {"top": x.max(1), "range": namedtuple("Range", "low high")(x - 1, x + 1)}


def get_inputs():
    return [torch.randn(4, 32)]
"""
NAMED = """\
from collections import namedtuple


def ModelNew(x):
    def named(fields, *values):
        return namedtuple("Own", fields)(*values) if fields else values

    return {{"top": named({!r}, *x.max(1)), "range": named({!r}, x - 1, x + 1)}}
"""


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
def test_the_fields_of_two_named_tuples_must_agree(tmp_path, backward):
    fields = {
        "same": ("values indices", "low high"),
        "plain": ("", ""),
        "swapped": ("", "high low"),
        "torchs_swapped": ("indices values", ""),
    }
    write_problem(tmp_path, {name: NAMED.format(*each) for name, each in fields.items()}, EXTREMES)
    settings = f"{{timing: false, stress: false, trials: 1, backward: {backward}}}"
    (tmp_path / "problems/tiny/problem.yaml").write_text(settings)
    rows = run(tmp_path, "--device", "cpu").rows
    assert [rows[name]["reason"] for name in fields] == ["no_own_kernels"] * 2 + ["structure"] * 2
    assert "output['range'] has the fields (high, low), expected (low, high)" in rows["swapped"]["message"]


def test_named_tuples_in_arguments_have_their_field_names_compared_too():
    pair = namedtuple("Pair", "keys values")(1, 2)
    outcome = Outcome(pair, None, (), {"cache": [pair]})
    assert field_names(outcome) == {"output": ["keys", "values"], "the updated cache[0]": ["keys", "values"]}


def reference_of(tmp_path, source, backward=False, **settings):
    (path := tmp_path / "reference.py").write_text(source)
    setup = Setup(str(path), {}, None, "cpu", 42, "train", backward=backward)
    with torch.no_grad():
        return Reference(setup, Settings(backward=backward, **settings), 2**28)


def test_stress_reaches_into_objects_and_keeps_to_the_domain_of_a_keyword(tmp_path):
    reference = reference_of(tmp_path, REFERENCE, domain={"shift": [-9, 9]})
    (x,), kwargs = arguments_of(expect_stressed(reference, Trial(1, "large")).inputs)
    assert kwargs["shift"].by.abs().max() < 9 < min(x.abs().max(), kwargs["cache"].keys.abs().max())
    assert audit(reference, thorough=True).flaws == []
    with pytest.raises(Finding, match="names no input 'shifts'"):
        expect_stressed(reference_of(tmp_path, REFERENCE, domain={"shifts": [0, 1]}), Trial(1, "large"))


def test_gradients_flow_through_keywords_and_the_cache(tmp_path):
    expectation = reference_of(tmp_path, REFERENCE, backward=True).expect(Trial(42))
    upstream = expectation.inputs[-1]["upstream"]
    hidden, keys = upstream["output['hidden']"], upstream["the updated cache.keys"]
    for index, gradient in enumerate([hidden + keys[3:], hidden, keys[:3]]):
        assert torch.equal(expectation.values[f"the gradient of input {index}"], gradient)


def test_check_output_gets_the_inputs_as_they_were_given(tmp_path):
    check = """
def check_output(inputs, output, expected):
    (x,), kwargs = inputs
    return type(output) is Output and len(kwargs["cache"].keys) == 3 and output.hidden.equal(expected.hidden)
"""
    reference = reference_of(tmp_path, REFERENCE + check)
    expectation = reference.expect(Trial(42))
    assert objection(expectation.values, expectation, reference) is None
    assert objection(expectation.values | {"output['hidden']": torch.zeros(1, 32)}, expectation, reference)


def test_transformers_cache_and_output(tmp_path):
    transformers = pytest.importorskip("transformers")
    source = """
import torch
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

class Model(torch.nn.Module):
    def forward(self, x, cache):
        keys, _ = cache.update(x, -x, 1)
        return BaseModelOutputWithPast(keys.sum(2), cache)

def get_inputs():
    layers = [(torch.randn(1, 2, 3, 4), torch.randn(1, 2, 3, 4)) for _ in range(2)]
    return {"x": torch.randn(1, 2, 1, 4), "cache": DynamicCache(layers)}

def check_output(inputs, output, expected):
    return type(output) is BaseModelOutputWithPast and output[1].get_seq_length(1) == 4
"""
    reference = reference_of(tmp_path, source)
    expectation = reference.expect(Trial(42))
    updated = [path for path in expectation.values if path.startswith("the updated")]
    assert updated == ["the updated cache.layers[1].keys", "the updated cache.layers[1].values"]
    assert not reference.stateful and objection(expectation.values, expectation, reference) is None
    sent = decode(encode_inputs(expectation.inputs), tensors_in(expectation.inputs))
    cache = arguments_of(sent)[1]["cache"]
    assert type(cache) is transformers.DynamicCache and cache.get_seq_length(1) == 3


X = torch.ones(1)


@pytest.mark.parametrize(
    ("forward", "given", "args", "kwargs"),
    [
        (lambda self, x: 0, X, (X,), {}),
        (lambda self, x, n: 0, {"n": 2, "x": X}, (), {"n": 2, "x": X}),
        (lambda self, x, n=1: 0, ([X], {"n": 2}), (X,), {"n": 2}),
        (lambda self, x, n=1: 0, ((X,), {}), (X,), {}),
        (lambda self, x, n=1: 0, [X, {"n": 2}], (X,), {"n": 2}),
        (lambda self, *args, **kwargs: 0, ((X,), {"n": 2}), (X,), {"n": 2}),
        (lambda self, pair, options: 0, ((X, X), {"n": 2}), ((X, X), {"n": 2}), {}),
        (lambda self, pair, cache: 0, ((X, X), {}), ((X, X), {}), {}),
        (lambda self, x, options=None: 0, [X, {"n": 2}], (X, {"n": 2}), {}),
        (lambda self, *args: 0, ((X,), {"n": 2}), ((X,), {"n": 2}), {}),
    ],
)
def test_how_inputs_become_arguments(forward, given, args, kwargs):
    model_class = type("Model", (torch.nn.Module,), {"forward": forward})
    assert arguments_of(as_inputs(given, model_class, "cpu")) == (args, kwargs)


@pytest.mark.parametrize(
    ("given", "words"),
    [(None, "not a NoneType"), ([[X.numpy()]], "from_numpy"), ([(n for n in ())], "generator")],
)
def test_what_cannot_be_an_input_is_named(given, words):
    with pytest.raises(TypeError, match=words):
        as_inputs(given, object, "cpu")


def test_an_object_that_holds_itself_has_an_end():
    node = type("Node", (), {})()
    node.value, node.parent = X, node
    assert list(flatten(node)) == ["output.value", "output.parent"]
