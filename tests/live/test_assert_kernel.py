"""harness.testing.assert_kernel, used as a kernel's own tests would use it."""

import copy
import time
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl
from scenarios import REFERENCE

from harness import UsageError, testing
from harness.evaluator.session import Session
from harness.live.weights import weights_beside, weights_of
from harness.testing import assert_kernel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def one_evaluator_serves_all():
    started, start = [], Session.__enter__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "__enter__", lambda session: started.append(session) or start(session))
        yield
    for handle in testing._handles.values():
        handle.close()
    assert len(started) <= 1


@triton.jit
def add_one_kernel(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
    tl.store(y + at, tl.load(x + at, mask=columns < width) + 1, mask=columns < width)


def add_one(x, block=512):
    y = torch.zeros_like(x)
    add_one_kernel[(len(x),)](x, y, x.shape[1], BLOCK=block)
    return y


def draw():
    return [torch.randn(2, 300)]


def test_a_right_kernel_passes_against_a_reference_in_a_file(tmp_path):
    (path := tmp_path / "reference.py").write_text(REFERENCE)
    (result,) = assert_kernel(add_one, path)
    assert (result.status, result.file) == ("pass", __file__)


def test_a_mismatch_is_located():
    with pytest.raises(AssertionError, match=r"incorrect: .*columns 256 to 299 of every row"):
        assert_kernel(lambda x: add_one(x, 256), lambda x: x + 1, inputs=draw)


def test_a_kernel_that_did_not_run_does_not_pass():
    if torch.cuda.is_available():
        pytest.skip("every kernel runs on a GPU")
    with pytest.raises(AssertionError, match="too many for Triton's interpreter"):
        assert_kernel(add_one, lambda x: x + 1, inputs=draw, interpreter_max_elements=1)


def test_a_fault_of_the_inputs_has_its_line():
    def wrong():
        return [torch.randn(-1)]

    with pytest.raises(
        AssertionError, match=rf"problem_error: {__file__}:{wrong.__code__.co_firstlineno + 1}"
    ):
        assert_kernel(torch.relu, torch.relu, inputs=wrong)


def test_min_speedup_is_held_against_the_interval():
    given = {"inputs": draw, "allow_torch_only": True, "min_rounds": 3, "max_rounds": 3}
    (result,) = assert_kernel(lambda x: 1 + x, lambda x: x + 1, min_speedup=1e-6, **given)
    assert result.speedup_low
    with pytest.raises(AssertionError, match=r"speedup of .*x to .*x is not surely 1e\+06x"):
        assert_kernel(lambda x: 1 + x, lambda x: x + 1, min_speedup=1e6, **given)


@pytest.mark.parametrize("given", [{"min_speedup": float("nan")}, {"min_speedup": 2, "timing": False}])
def test_a_speedup_that_could_not_be_checked_is_refused(given):
    with pytest.raises(UsageError, match="min_speedup"):
        assert_kernel(add_one, torch.relu, inputs=draw, **given)


@dataclass
class Cache:
    keys: torch.Tensor

    def append(self, key):
        self.keys = torch.cat([self.keys, key])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x, *, cache):
        assert type(cache) is Cache
        cache.append(x)
        return x * self.weight + self.shift


LAYER = {
    "inputs": lambda: ((torch.randn(1, 8),), {"cache": Cache(torch.randn(3, 8))}),
    "allow_torch_only": True,
}


def test_a_module_and_a_function_follow_the_weights_that_they_share_with_the_reference():
    layer = Layer()

    def function(x, *, cache):
        assert type(cache) is Cache
        cache.append(x)
        return torch.addcmul(layer.shift, x, layer.weight)

    results = assert_kernel([copy.deepcopy(layer), function], layer, **LAYER, dtype="float64")
    assert {result.solution for result in results} == {"Layer", "function"}
    assert layer.weight.dtype is torch.float32 and layer.weight.eq(1).all()  # only copies were changed


def test_a_function_that_ignores_a_weight_of_ones_is_caught():
    layer = Layer()

    def function(x, *, cache):
        cache.append(x)
        return x + layer.shift

    with pytest.raises(AssertionError, match="fragile"):
        assert_kernel(function, lambda x, *, cache: layer(x, cache=cache), **LAYER)


def as_module(function):
    return type("Holder", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()


def test_weights_that_a_module_uses_from_outside_are_stressed_too():
    norm = torch.nn.LayerNorm(8, bias=False)

    def ignores(x):
        return torch.nn.functional.layer_norm(x, (8,), None, norm.bias)

    def right(x):
        return torch.nn.functional.layer_norm(x, (8,)) * norm.weight

    with_view = as_module(lambda x, view=norm.weight.data: torch.nn.functional.layer_norm(x, (8,)) * view)
    with_own = torch.nn.Sequential(as_module(right), torch.nn.PReLU(init=1.0).requires_grad_(False))
    options = {"inputs": lambda: [torch.randn(4, 8)], "allow_torch_only": True}
    for reference in (norm, as_module(norm)):
        assert_kernel(
            [right, as_module(right), with_view, with_own, copy.deepcopy(norm)], reference, **options
        )
        with pytest.raises(AssertionError, match=r"(?s)ignores on .*fragile.*Holder on .*fragile"):
            assert_kernel([ignores, as_module(ignores)], reference, **options)


class Scaled(torch.nn.Module):
    def __init__(self, formula, **attributes):
        super().__init__()
        self.pre, self.post = (torch.nn.Parameter(torch.ones(8)) for _ in range(2))
        vars(self).update(formula=formula, **attributes)

    def forward(self, x):
        return self.formula(x, self.pre, self.post)


def test_holding_another_module_changes_no_verdict():
    def right(x, pre, post):
        return (x * pre).sin() * post

    reference, good = Scaled(right), Scaled(right)
    reference.owner = [torch.nn.Sequential(reference, torch.nn.Linear(8, 8))]
    options = {"inputs": lambda: [torch.randn(4, 8)], "allow_torch_only": True}
    falls_back = [Scaled(right, fallback=reference), lambda x: good(x) if len(x) else reference(x)]
    assert_kernel(falls_back[0], reference, **options)
    del reference.owner
    assert_kernel(falls_back, reference, **options)
    reference.owner = [torch.nn.Sequential(reference, torch.nn.Linear(8, 8))]
    wrong = [Scaled(lambda x, pre, _: right(x, pre, pre)), Scaled(lambda *given: right(*given) + 1)]
    with pytest.raises(
        AssertionError, match=r"(?s)Scaled on .*fragile.*Scaled-2 on \S+ incorrect: output has"
    ):
        assert_kernel(wrong, reference, **options)


def test_a_module_is_judged_with_the_weights_that_it_has():
    layer, options = torch.nn.Linear(8, 8), {"inputs": lambda: [torch.randn(4, 8)], "allow_torch_only": True}
    (turned := copy.deepcopy(layer)).weight.data = layer.weight.data.t().contiguous()
    with pytest.raises(AssertionError, match=r"incorrect.*other values than the reference in weight\b"):
        assert_kernel(turned, layer, **options)
    unmade = type(
        "Unmade", (torch.nn.Linear,), {"__init__": lambda self: torch.nn.Linear.__init__(self, 8, 8)}
    )
    assert_kernel(unmade, layer, **options)


def test_results_come_in_the_order_of_the_candidates():
    def slow(x):
        time.sleep(0.05)
        return x + 1

    candidates = [slow, *(lambda x: x + 1 for _ in range(3))]
    results = assert_kernel(candidates, lambda x: x + 1, lambda: [torch.randn(8)], allow_torch_only=True)
    assert [each.solution for each in results] == ["slow", "lambda", "lambda-2", "lambda-3"]


def test_a_function_has_the_weights_of_the_modules_and_views_that_it_holds():
    layer, other, loose = Layer(), Layer(), torch.nn.Parameter(torch.ones(1))
    assert list(weights_of(len, [layer, layer.weight])) == ["weight", "shift"]
    assert set(weights_of(len, [layer, loose])) == {"held0.weight", "held0.shift", "held1"}
    given = weights_of(layer, [])
    assert list(weights_beside(given, len, [layer.weight.data[None], other.shift])) == ["weight"]
    assert list(weights_beside(given, len, [other])) == ["weight", "shift"]
    assert list(weights_beside(given, len, [other, layer.shift])) == ["shift", "own.weight", "own.shift"]
