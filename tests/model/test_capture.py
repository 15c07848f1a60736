"""What capture writes, what it leaves out, and that it leaves the model alone."""

import copy
import random
from operator import ipow

import pytest
import safetensors.torch
import torch
import yaml
from torch import nn

import harness
from harness.runtime.models import Setup


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Buffer(torch.randn(50, 6))

    def forward(self, ids, *, mask, scale=1.0, unused=None):
        return {"rows": self.table[ids] * mask[..., None] * scale, "nothing": None}


def mlp(width, inner):
    return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))


def loaded(problem, **variables):
    """The reference's model and inputs, as the judge makes them."""
    dtype = settings(problem).get("dtypes", [None])[0]
    setup = Setup(str(problem.folder / "reference.py"), variables, dtype, "cpu", seed=0, mode="eval")
    reference = setup.load_reference()
    return setup.make_model(reference, reference.Model), lambda seed=0: setup.make_inputs(reference, seed)


def settings(problem):
    return yaml.safe_load((problem.folder / "problem.yaml").read_text())


def test_repeats_merge_and_other_sizes_become_cases(tmp_path, capsys):
    model = nn.Sequential(mlp(8, 16), mlp(8, 16), mlp(8, 24), nn.Dropout(), nn.LayerNorm(8))
    captured = harness.capture(model, (torch.randn(5, 8),), root=tmp_path)
    found = {each.name: each for each in captured.problems}
    assert {name: (each.modules, each.calls) for name, each in found.items()} == {
        "linear_gelu_linear": (("0", "1", "2"), 3),
        "layer_norm": (("4",), 1),
    }
    shapes = settings(found["linear_gelu_linear"])["shapes"]
    assert shapes == [{"rows": 5, "cols": 8, "size1": 16}, {"rows": 5, "cols": 8, "size1": 24}]
    shares = [each.share for each in captured.problems]
    assert shares == sorted(shares, reverse=True) and 0 < sum(shares) <= 1 + 1e-9
    assert all(1 - 1e-9 <= each.gain <= each.limit + 1e-9 for each in captured.problems)
    assert found["layer_norm"].bound == "memory"
    assert capsys.readouterr().out == f"{captured}\n"


def test_modules_that_differ_in_a_constant_are_two_problems(tmp_path):
    model = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8, eps=0.1))
    assert len(harness.capture(model, torch.randn(5, 8), root=tmp_path).problems) == 2


def test_top_and_modules_choose(tmp_path):
    model, x = nn.Sequential(mlp(8, 16), nn.LayerNorm(8)), torch.randn(5, 8)
    captured = harness.capture(model, x, root=tmp_path / "a", top=1)
    assert (len(captured.problems), list(captured.left.values())) == (1, ["it is not among the top 1"])
    for modules, paths in [(nn.Linear, {"0.0", "0.2"}), (["*.1", "1"], {"0.1", "1"}), ("", {""})]:
        captured = harness.capture(model, x, root=tmp_path / "b", modules=modules)
        assert {path for each in captured.problems for path in each.modules} == paths


def test_another_batch_leaves_a_weight_of_the_same_size_alone(tmp_path):
    (problem,) = harness.capture(nn.Linear(8, 5), torch.randn(5, 8), root=tmp_path).problems
    model, inputs = loaded(problem, rows=3)
    assert model(*inputs()).shape == (3, 5)


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(6, 10).bfloat16()[:, :4],
        torch.randn(1, 4).expand(3, 4),
    ],
)
def test_inputs_keep_their_dtype_and_strides(tmp_path, x):
    (problem,) = harness.capture(nn.Tanh(), x, root=tmp_path).problems
    (drawn,) = loaded(problem)[1]()
    assert (drawn.shape, drawn.stride(), drawn.dtype) == (x.shape, x.stride(), x.dtype)


def test_indices_masks_and_tables_are_the_real_ones(tmp_path):
    module, ids = Lookup(), torch.randperm(50)[:24].view(2, 12)
    kwargs = {"mask": ids > 20, "scale": 0.5, "unused": None}
    (problem,) = harness.capture(module, (ids,), kwargs, root=tmp_path).problems
    model, inputs = loaded(problem)
    assert torch.equal(model(ids, ids > 20)["rows"], module(ids, **kwargs)["rows"])
    one, other = inputs(0)[0], inputs(1)[0]
    assert not torch.equal(one, other)
    assert torch.equal(one.sort().values, ids.sort().values)


def test_real_values_serve_other_sizes_unless_they_depend_on_them(tmp_path):
    module = Wrapped(lambda self, x: x * self.count)
    module.count = torch.randn(8)
    model, inputs = loaded(*harness.capture(module, torch.randn(5, 8), root=tmp_path).problems, rows=3)
    torch.testing.assert_close(model(x := inputs()[0]), module(x))
    ids = torch.randperm(50)[:24].view(2, 12)
    (problem,) = harness.capture(Lookup(), ids, {"mask": ids > 20}, root=tmp_path).problems
    with pytest.raises(ValueError, match="ids has real values only for the captured sizes"):
        loaded(problem, rows=3)[1]()


def test_buffers_of_one_shape_keep_their_values_in_each_case(tmp_path):
    modules = [Wrapped(lambda self, x: x * self.count) for _ in range(2)]
    modules[0].count, modules[1].count = torch.randn(2, 8).unbind()
    whole = nn.Sequential(modules[0], nn.Flatten(0), nn.Unflatten(0, (2, 3, 8)), modules[1])
    (problem,) = harness.capture(whole, torch.randn(1, 6, 8), root=tmp_path, modules=Wrapped).problems
    for shape in settings(problem)["shapes"]:
        model, inputs = loaded(problem, **shape)
        torch.testing.assert_close(model(x := inputs()[0]), modules[shape["batch"] - 1](x))


def test_real_data_is_named_and_that_of_an_unused_tensor_is_not_written(tmp_path):
    ids = torch.randperm(50)[:24].view(2, 12)
    kwargs = {"mask": ids > 20, "unused": [ids + 1, "a/private.png"]}
    captured = harness.capture(Lookup(), ids, kwargs, root=tmp_path)
    assert "Real data in lookup: ids, mask, self.table." in repr(captured)
    stored = safetensors.torch.load_file(captured.problems[0].folder / "values.safetensors")
    assert {key.split()[0] for key in stored} == {"ids", "mask", "self.table"}
    assert loaded(*captured.problems)[1]()[2].dtype is torch.int64


class Pool(nn.Module):
    def forward(self, x, prompt, mode, extra):
        assert isinstance(prompt, str) and prompt.strip()
        return x.mean(1) if mode == "mean" else x.sum(1)


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = Pool()

    def forward(self, x, prompts, **kwargs):
        return sum(self.pool(x, prompt, **kwargs) for prompt in prompts)


def written(root):
    return b"".join(file.read_bytes() for file in root.rglob("*") if file.is_file())


@pytest.mark.parametrize("mode", ["mean", "secret mode"])
def test_only_text_that_changes_the_operations_is_written(tmp_path, mode):
    kwargs = {"mode": mode, "extra": {"notes": [f"secret {number}" for number in range(100)]}}
    args = torch.randn(5, 8), ["secret a", "secret b"]
    (problem,) = harness.capture(Pools(), args, kwargs, root=tmp_path).problems
    assert problem.calls == 2 and b"secret" not in written(tmp_path)
    assert (b"'mode': 'mean'" in written(tmp_path)) == bool(problem.real_data) == (mode == "mean")
    model, inputs = loaded(problem)
    torch.testing.assert_close(model(x := inputs()[0]), Pool()(x, "a", **kwargs))


class Wraps(nn.Module):
    def forward(self, x, kind):
        return torch.return_types.max((x * 2, x + 1)) if kind == "named" else (x * 2, x + 1)


def test_text_that_chooses_the_outputs_type_is_needed(tmp_path):
    harness.capture(Wraps(), (torch.randn(5, 8), "named"), root=tmp_path)
    assert b"'named'" in written(tmp_path)


def test_bytes_are_not_written(tmp_path):
    with pytest.raises(harness.UsageError, match="it takes a bytes"):
        harness.capture(Pool(), (torch.randn(5, 8), "a", "mean", b"secret"), root=tmp_path)
    assert not written(tmp_path)


@pytest.mark.parametrize(
    "power", [lambda x: x**2, lambda x: 2**x, lambda x: x.abs() ** x, lambda x: ipow(x + 1, 3)]
)
def test_powers_are_captured(tmp_path, power):
    module = Wrapped(lambda self, x: power(x))
    model, inputs = loaded(*harness.capture(module, torch.randn(5, 8), root=tmp_path).problems)
    torch.testing.assert_close(model(x := inputs()[0]), module(x))


def test_too_few_indices_to_shuffle_make_no_problem(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Tanh())
    assert (
        "cannot be varied enough" in harness.capture(model, torch.tensor([[1], [2]]), root=tmp_path).left["0"]
    )


def test_learnt_weights_are_not_written(tmp_path):
    (problem,) = harness.capture(nn.Linear(8, 5), torch.randn(5, 8), root=tmp_path).problems
    assert {each.name for each in problem.folder.iterdir()} == {"reference.py", "problem.yaml"}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: x + self.count.add_(1), "changes its own"),
        (lambda self, x: x + torch.randn_like(x), "random numbers"),
        (lambda self, x: x * random.random(), "random numbers"),
        (lambda self, x: x.mul_(2), "writes into its input"),
        (lambda self, x: x[x > 0], "shapes depend"),
        (lambda self, x: x * 2 if x.sum() > 0 else x * 3, "values or memory to Python"),
        (lambda self, x: torch.from_numpy(x.numpy() * 2), "values or memory to Python"),
    ],
)
def test_a_module_that_a_trace_would_misstate_is_left_with_its_reason(tmp_path, function, reason):
    captured = harness.capture(nn.Sequential(nn.Tanh(), Wrapped(function)), torch.randn(5, 8), root=tmp_path)
    assert [each.name for each in captured.problems] == ["tanh"]
    assert reason in captured.left["1"]


def test_the_layers_of_a_module_with_a_cache_get_their_turn(tmp_path):
    class Cache:
        def __init__(self):
            self.seen = []

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 8)

        def forward(self, x, cache):
            cache.seen.append(self.project(x))
            return sum(cache.seen)

    arguments = (torch.randn(5, 8), cache := Cache())
    captured = harness.capture(Attention(), arguments, root=tmp_path, modules="*")
    assert [each.modules for each in captured.problems] == [("project",)]
    assert ("takes a Cache" in captured.left[""], cache.seen) == (True, [])


def test_a_parametrization_is_a_part_of_its_layer(tmp_path):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))
    (problem,) = harness.capture(layer, torch.randn(3, 4), root=tmp_path).problems
    assert problem.modules == ("",)


def test_the_model_its_arguments_and_the_generator_are_left_as_they_were(tmp_path):
    counting = Wrapped(lambda self, x: x.add_(self.count.add_(1)) + torch.rand(()))
    model, x = nn.Sequential(counting, nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(5, 8)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    harness.capture(model, x, root=tmp_path)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(each.training and "forward" not in vars(each) for each in model.modules())


def test_no_file_is_overwritten(tmp_path):
    (mine := tmp_path / "problems" / "linear").mkdir(parents=True)
    (mine / "reference.py").write_text("mine")
    model = nn.Linear(8, 5)
    (first,) = harness.capture(model, torch.randn(5, 8), root=tmp_path).problems
    (first.folder / "problem.yaml").write_text("atol: 0.1")
    (again,) = harness.capture(model, torch.randn(5, 8), root=tmp_path).problems
    (other,) = harness.capture(model, torch.randn(6, 8), root=tmp_path).problems
    assert (first.name, again.name, other.name) == ("linear_2", "linear_2", "linear_3")
    assert ((mine / "reference.py").read_text(), settings(again)) == ("mine", {"atol": 0.1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": torch.tanh}, "nn.Module"),
        ({"model": nn.LazyLinear(3)}, "has no values yet"),
        ({"model": nn.Identity()}, "No module of this call"),
        ({"args": {"input": 1}}, "as a tuple"),
        ({"args": torch.randn(5, 7)}, "cannot be called: RuntimeError"),
        ({"top": 0}, "from 1 up"),
        ({"modules": "nothing"}, "no module 'nothing'"),
        ({"modules": 3}, "no module '3'"),
        ({"root": __file__}, "is a file"),
    ],
)
def test_bad_arguments_get_a_usage_error_and_write_nothing(tmp_path, changes, message):
    arguments = {"model": nn.Linear(8, 5), "args": torch.randn(5, 8), "root": tmp_path} | changes
    with pytest.raises(harness.UsageError, match=message):
        harness.capture(**arguments)
    assert not list(tmp_path.iterdir())
