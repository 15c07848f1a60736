"""The comparison and its wording, on CPU tensors."""

import contextlib
import gc
import math
import weakref
from types import SimpleNamespace

import pynvml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.result import Finding
from harness.core.settings import Settings
from harness.judge import closeness, slow_call
from harness.judge.mismatch import describe_mismatch, locate
from harness.judge.tolerance import Bounds, bounds_for, magnitude
from harness.runtime.arena import Arena
from harness.runtime.models import Setup, load_module
from harness.runtime.storages import clone_all, map_storages, stored_bytes
from harness.runtime.timer import Samples
from harness.runtime.trees import decode, encode, flatten, map_tensors
from harness.system import gpu_state

VALUES = st.sampled_from([0.0, 1.0, 1.00001, -1.0, 1e-30, 1e30, math.inf, -math.inf, math.nan])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=7))
def test_the_chunked_comparison_agrees_with_allclose(pairs):
    actual, expected = torch.tensor(pairs).T
    bounds = Bounds(1e-6, 1e-4)
    close = torch.isclose(actual, expected, bounds.rtol, bounds.atol, equal_nan=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(closeness, "_CHUNK", 3)
        assert torch.equal(closeness.outside(actual, expected, bounds), ~close)
        assert closeness.error_if_close(actual, expected, bounds) is None or close.all()


@pytest.mark.parametrize(
    ("shape", "where", "words"),
    [
        ((4, 300), (slice(None), slice(256, None)), "columns 256 to 299 of every row"),
        ((4, 300), (3,), "every column of row 3"),
        ((4, 300), (slice(None), slice(3, None, 4)), "columns 3 to 299 in steps of 4 of every row"),
        ((4, 300), ([0, 1], [5, 6]), "scattered within columns 5 to 6 of rows 0 to 1"),
        ((10,), (slice(8, None),), "elements 8 to 9"),
        ((2, 3, 4), (slice(None), 2), "position 2 of axis 1"),
        ((2, 3), (), "everywhere"),
    ],
)
def test_a_mismatch_says_where_it_lies(shape, where, words):
    wrong = torch.zeros(shape, dtype=torch.bool)
    wrong[where] = True
    assert locate(wrong) == words


def test_a_mismatch_names_the_count_and_the_worst_element():
    expected = torch.ones(2, 3)
    actual = torch.tensor([[1, 1, 2.0], [1, 1, 9.0]])
    text = describe_mismatch(actual, expected, actual != expected, Bounds(0.1, 0.1))
    assert "2 of 6 elements" in text
    assert "at [1, 2], is 9, expected 1" in text


def test_the_absolute_tolerance_follows_the_outputs_unless_it_is_given():
    scale = magnitude(torch.tensor([0.0, 0.0, 0.0, 2e-5, 2e-5, 1e9, math.inf]))
    assert bounds_for(torch.float32, scale, Settings()).atol == pytest.approx(2e-9)
    given_here = Settings(atol={"float32": 0.5}, rtol=0.25)
    assert bounds_for(torch.float32, scale, given_here, allowance=7) == Bounds(0.5, 0.25)
    assert bounds_for(torch.int64, scale, given_here) == Bounds(0, 0)


@pytest.mark.parametrize("size", [1, 300])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_mask_over_most_of_an_output_does_not_set_its_tolerance(size, is_added):
    values = size * torch.randn(4000, generator=torch.Generator().manual_seed(0))
    masked = torch.cat([values[:1000], is_added * values[1000:] - 1e4])
    assert magnitude(masked) == pytest.approx(magnitude(values[:1000]), rel=0.05)


@pytest.mark.parametrize("zeros", [0, 1000])
def test_large_values_that_lie_close_together_are_no_mask(zeros):
    values = 1e4 + 50 * torch.randn(4000, generator=torch.Generator().manual_seed(0))
    assert magnitude(torch.cat([values, torch.zeros(zeros)])) == pytest.approx(1e4, rel=0.01)


def test_inputs_keep_their_nesting_and_types():
    tensor = torch.ones(2)
    inputs = [tensor, (1, 2.5, None), {"k": [True, "text"], 3: torch.float16}]
    assert decode(encode(inputs, lambda _: 0), [tensor]) == inputs
    assert flatten((tensor, {"a": [1]})) == {"output[0]": tensor, "output[1]['a'][0]": 1}


@pytest.mark.parametrize(
    "make", [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[0].expand(5, 4), lambda x: x[:0]]
)
def test_strides_survive_the_arena(make):
    tensor = make(torch.arange(12.0).view(3, 4))
    arena, stored = Arena(4096, "cpu"), stored_bytes([tensor])
    arena.data[512 : 512 + len(stored)] = stored
    slot = {
        "offset": 512,
        "bytes": len(stored),
        "storage_offset": tensor.storage_offset(),
        "dtype": "float32",
        "shape": tensor.shape,
        "strides": tensor.stride(),
    }
    for copy in (arena.view(slot), clone_all(tensor)):
        assert torch.equal(copy, tensor)
        assert (copy.stride(), copy.storage_offset()) == (tensor.stride(), tensor.storage_offset())
    arena.close()


def test_tensors_that_share_memory_still_do_after_a_cast():
    whole = torch.arange(12.0).view(3, 4)
    rows, column = map_storages(torch.Tensor.double, [whole[1:], whole[:, 2]])
    rows += 100
    assert (column.dtype, column.tolist(), whole.max()) == (torch.float64, [2, 106, 110], 11)


def test_a_shape_reaches_the_variables_derived_from_it(tmp_path):
    path = tmp_path / "reference.py"
    path.write_text("rows, cols = 2, 3\nshape = (rows, cols * 2)\n")
    assert load_module("shape_example", str(path), variables={"cols": 5}).shape == (2, 10)


def test_a_mapped_tensor_is_freed_without_the_collector():
    gc.disable()
    try:
        copy = weakref.ref(map_tensors(torch.clone, [torch.ones(2)])[0])
        assert copy() is None
    finally:
        gc.enable()


def test_weights_are_not_the_same_draws_as_the_inputs(tmp_path):
    path = tmp_path / "reference.py"
    path.write_text("import torch\nModel = lambda: torch.rand(9)\nget_inputs = lambda: [torch.rand(9)]\n")
    setup = Setup(str(path), {}, None, "cpu", 42, "train")
    reference = setup.load_reference()
    (inputs,), weights = setup.make_inputs(reference, 42), setup.make_model(reference, reference.Model)
    assert torch.equal(inputs, torch.rand(9, generator=torch.Generator().manual_seed(42)))
    assert not torch.equal(inputs, weights.model)


@pytest.mark.parametrize(
    ("busy", "waited_s", "stopped"), [(100, 18, True), (100, 17, False), (0, 50, False), (None, 50, False)]
)
def test_only_a_call_that_keeps_the_gpu_busy_past_its_share_is_stopped(monkeypatch, busy, waited_s, stopped):
    now = [0.0]
    monkeypatch.setattr(slow_call, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(slow_call, "busy_percent", lambda: busy)
    asked = []
    watch = slow_call.SlowCallWatch(Settings(timeout=60), lambda: asked.append(now[0]))
    with pytest.raises(Finding, match="busy for 15 s") if stopped else contextlib.nullcontext():
        for silent_s in range(waited_s + 1):
            now[0] = 55.0 + silent_s  # earlier calls do not count against this one
            watch(silent_s)
    assert asked == ([57.0] if busy else [])  # and nor does the time before it was alone


@pytest.mark.parametrize(("bits", "words"), [(0x01, None), (0x04, "power limit"), (0x40, "heat")])
def test_throttling_is_put_into_words_and_idling_is_not(monkeypatch, bits, words):
    answers = {pynvml.nvmlDeviceGetCurrentClocksThrottleReasons: bits}
    monkeypatch.setattr(gpu_state, "_ask", answers.get)
    assert [words in text for text in gpu_state.disturbances()] == ([True] if words else [])


def test_calls_that_the_host_queued_late_count_only_if_all_are():
    assert Samples([4.0, 90.0, 5.0], [False, True, False]).on_time_us == [4.0, 5.0]
    assert Samples([80.0, 90.0], [True, True]).on_time_us == [80.0, 90.0]
