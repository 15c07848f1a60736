"""Captures three models, judges solutions for them in one real run, and puts those back."""

import copy
import json
import pickle
import shutil
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from scenarios import DEVICES, kernelgauge, stored_rows
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import harness
from harness import Result
from harness.model import swap
from harness.model.aliases import aliases
from harness.results.reads_file import HEADER, row_id

pytestmark = pytest.mark.slow

SAME = "class ModelNew(Model):\n    pass\n"
LINEAR = """\
import torch

{head}


class ModelNew(Model):
    def __init__(self, weight, bias):
        super().__init__(weight, bias)
        {init}

    def forward(self, x):
        return {forward}
"""
IN_CPP = """\
from torch.utils.cpp_extension import load_inline

SOURCE = "torch::Tensor copy_of(torch::Tensor weight) { return weight.clone(); }"
copy_of = load_inline("copies", SOURCE, functions="copy_of").copy_of
"""
OF_LINEAR = {
    "in_cpp": (IN_CPP, "", "x @ copy_of(self.weight).t() + self.bias"),
    "packed": ("from _helper import ONE", "self.packed = weight.t() * ONE", "x @ self.packed + self.bias"),
    "wrong": ("", "", "x @ self.weight.t()"),
    "shared": ("KEPT = {}", "KEPT.update(self._parameters)", "x @ KEPT['weight'].t() + KEPT['bias']"),
    "fussy": ("import os", "", "fussy(self, x)"),
    "by_columns": ("", "", "(self.weight @ x.t() + self.bias[:, None]).t()"),
}
# It is judged as a plain linear layer, and each test chooses what else it does.
FUSSY = """
def kept(self, key, make):
    if getattr(self, "key", None) != key:
        self.key, self.kept = key, make(self.weight)
    return self.kept


def at_address(self):
    address = kept(self, 0, torch.Tensor.data_ptr)
    assert address == self.weight.data_ptr(), "this pointer would dangle"
    return self.weight


KEEPS = {
    "when_told": lambda self: kept(self, 0, torch.clone) if "IS_LATER" in os.environ else self.weight,
    "by_version": lambda self: kept(self, (self.weight.data_ptr(), self.weight._version), torch.clone),
    "address": at_address,
}


def fussy(self, x):
    habit = os.environ.get("HABIT")
    if habit == "imports":
        import _helper
    if habit == "switches":
        torch.set_float32_matmul_precision("high")
    if habit == "folds" and not hasattr(self, "is_folded"):
        self.is_folded = self.weight.mul_(2) is not None
    if habit in KEEPS:
        return x @ KEEPS[habit](self).t() + self.bias
    y = x @ self.weight.t() / (2 if habit == "folds" else 1) + self.bias
    y[0, 0] += habit == "errs"
    return y
"""
CONFIG = "allow_torch_only: true\ntrials: 1\nstress: false\nmin_rounds: 3\nmax_rounds: 3\n"


def convolutional():
    def block(before, after):
        norm = nn.BatchNorm2d(after)
        norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), norm, nn.ReLU(inplace=True))

    return nn.Sequential(block(3, 8), nn.MaxPool2d(2), block(8, 16), nn.Flatten()), torch.randn(2, 3, 8, 8)


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(2, 6, 16)


class Lookup(nn.Module):
    """Random positions would leave its table."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(6, 8))
        self.register_buffer("positions", torch.arange(6.0))

    def forward(self, x):
        return x + nn.functional.embedding(self.positions.long(), self.table)


def lookup():
    return nn.Sequential(Lookup()), torch.randn(6, 8)


def linears():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(10, 8)


@dataclass
class Judged:
    root: Path
    device: str

    def model(self, make):
        """With other weights than those that were captured."""
        model, x = make()
        return model.to(self.device).eval(), x.to(self.device)

    def run_with(self, folder, case=None, **speedups):
        """A copy of the run with only these solutions of `linear`, so that no clock ranks them."""
        shutil.copytree(self.root / "results" / "run", folder := folder / "run")
        rows, reads = [], (folder / "reads.jsonl").read_text()
        for row in map(Result.from_dict, stored_rows(folder)):
            if row.problem == "linear" and row.solution in speedups:
                rows.append(replace(row, case=case or row.case, speedup=speedups[row.solution]))
                reads = reads.replace(row_id(row), row_id(rows[-1]))
        (folder / "results.jsonl").write_text("".join(json.dumps(row.to_dict()) + "\n" for row in rows))
        (folder / "reads.jsonl").write_text(reads)
        return folder


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=DEVICES)
def judged(request, tmp_path_factory):
    found = Judged(root := tmp_path_factory.mktemp("model"), request.param)
    for make in (convolutional, encoder, lookup, linears):
        for problem in harness.capture(*found.model(make), root=root).problems:
            (folder := root / "solutions" / problem.name).mkdir(parents=True)
            (folder / "same.py").write_text(SAME)
    for name, (head, init, forward) in OF_LINEAR.items():
        (folder / f"{name}.py").write_text(LINEAR.format(head=head, init=init, forward=forward))
    (folder / "fussy.py").write_text((folder / "fussy.py").read_text() + FUSSY)
    (folder / "_helper.py").write_text("ONE = 1\n")
    (root / "config.yaml").write_text(CONFIG)
    done = kernelgauge(root, "run", "--config", "config.yaml", "--device", found.device, "-o", "results/run")
    failed = [row["solution"] for row in stored_rows(root / "results" / "run") if not row["speedup"]]
    assert failed == ["wrong"], done.stdout + done.stderr
    return found


@pytest.fixture
def swapped(judged, tmp_path):
    """A model whose solution holds a copy of its weights, and which would show a stale one."""
    model, x = judged.model(linears)
    applied = harness.apply(model, judged.run_with(tmp_path, packed=2), min_speedup=0)
    assert [each.modules for each in applied.replaced] == [("0", "1")]
    return model, x, applied


def by_hand(model, x):
    for layer in model:
        x = nn.functional.linear(x, layer.weight, layer.bias)
    return x


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, prompt, mode):
        y = self.linear(x)
        return y.sum(1) if mode == "sum" else y.mean(1)


def test_text_that_was_left_out_of_a_problem_is_traced_before_a_solution_gets_the_call(tmp_path, monkeypatch):
    model, x = Prompted().eval(), torch.randn(4, 8)
    original = copy.deepcopy(model)
    harness.capture(model, (x, "secret"), {"mode": "mean"}, root=tmp_path, modules=Prompted)
    assert "secret" not in (tmp_path / "problems/prompted/reference.py").read_text()
    (folder := tmp_path / "solutions/prompted").mkdir(parents=True)
    (folder / "same.py").write_text(SAME)
    (tmp_path / "config.yaml").write_text(CONFIG)
    kernelgauge(tmp_path, "run", "--config", "config.yaml", "--device", "cpu", "-o", "results/run")
    applied = harness.apply(model, tmp_path / "results/run", min_speedup=0)

    def is_replaced(prompt, mode="mean"):
        before = applied.solution_calls
        torch.testing.assert_close(model(x, prompt, mode=mode), original(x, prompt, mode))
        return applied.solution_calls > before

    with torch.enable_grad():
        assert not is_replaced("secret")
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert not is_replaced("secret")
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert is_replaced("secret") and is_replaced("secret")
    assert not is_replaced("secret", "sum") and not is_replaced("secret", "sum") and not is_replaced(None)
    with torch.inference_mode():
        x = x.clone()
        assert is_replaced("another")
    assert [is_replaced(str(number)) for number in range(40)] == [True] * 29 + [False] * 11
    assert is_replaced("secret")
    model.linear.weight.add_(1), original.linear.weight.add_(1)
    assert not is_replaced("secret")


def test_an_output_allows_the_views_that_an_expanded_one_did():
    wanted = torch.randn(4, 5, 6).permute(2, 0, 1)[:, None].expand(6, 2, 4, 5)
    template = torch.empty_strided(wanted.shape, wanted.stride(), device="meta")
    output = swap.Entry(wanted.contiguous, [], {}, template)([])
    assert torch.equal(output.view(6, 2, 20), wanted.view(6, 2, 20))


class Parts(nn.Module):
    def forward(self, x):
        y = x.exp()
        return {"y": y, "same": y.clone(), "x": x.clone(), "first": y[:, 0]}


PARTS = """\
class ModelNew(Model):
    def forward(self, x):
        y = x.exp()
        return {{"first": {}, "x": x, "same": y, "y": y}}
"""


def test_a_write_into_an_output_changes_what_it_did_before(tmp_path):
    model = Parts().eval()
    harness.capture(nn.Sequential(model), (torch.randn(4, 8),), root=tmp_path, modules=Parts)
    (folder := tmp_path / "solutions/parts").mkdir(parents=True)
    (tmp_path / "config.yaml").write_text(CONFIG)
    for name, first in {"view": "y[:, 0]", "no_view": "y[:, 0].clone()"}.items():
        (folder / f"{name}.py").write_text(PARTS.format(first))
        kernelgauge(
            tmp_path, "run", f"parts/{name}", "--config", "config.yaml", "--device", "cpu", "-o", name
        )

    def after_writes():
        parts = model(x := torch.arange(32.0).view(4, 8) / 32)
        for number, each in enumerate(parts.values()):
            each += 2**number
        return x, list(parts.items())

    expected = after_writes()
    assert "shares memory" in repr(harness.apply(model, tmp_path / "no_view", min_speedup=0))
    applied = harness.apply(model, tmp_path / "view", min_speedup=0)
    x, items = after_writes()
    assert (applied.solution_calls, list(dict(items))) == (1, list(dict(expected[1])))
    torch.testing.assert_close((x, dict(items)), (expected[0], dict(expected[1])))


def test_chunks_that_interleave_are_no_aliases():
    left, right = (whole := torch.zeros(4, 6)).chunk(2, dim=1)
    assert not aliases((left, right), [whole[:0], whole.clone()])
    assert aliases((left, right), [whole[1, 3].view(1).view(torch.uint8)]) == {("output[1]", 0)}


def test_a_patched_class_runs_its_new_forward(swapped, monkeypatch):
    model, x, applied = swapped
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x + 1)
    assert torch.equal(model(x), x + 1 + 1) and not applied.solution_calls


def test_audit_accepts_what_capture_writes(judged):
    done = kernelgauge(judged.root, "audit", "--device", judged.device)
    lines = [line.split() for line in done.stdout.splitlines()]
    names = ["conv2d_batch_norm2d_relu"] * 2 + ["linear", "lookup", "max_pool2d", "transformer_encoder_layer"]
    assert (done.returncode, [(line[0], line[-1]) for line in lines]) == (0, [(name, "ok") for name in names])


@pytest.mark.parametrize(("make", "calls"), [(convolutional, 3), (encoder, 1)])
def test_outputs_are_unchanged_and_the_model_comes_back(judged, make, calls):
    model, x = judged.model(make)
    expected, names = model(x), list(model.state_dict())
    with harness.apply(model, judged.root / "results" / "run", min_speedup=0) as applied:
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)
        assert (applied.solution_calls, applied.original_calls) == (calls, 0)
        assert list(model.state_dict()) == names
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.parametrize("which", range(2))
def test_parameters_and_buffers_are_summed(judged, which):
    model, x = judged.model(lookup)
    applied = harness.apply(model, judged.root / "results" / "run", min_speedup=0)
    torch.testing.assert_close(model(x), x + model[0].table)
    weight = [*model.parameters(), *model.buffers()][which]
    weight.data.copy_(weight.roll(1, 0))
    model(x)
    assert (applied.solution_calls, applied.original_calls) == (1, 1)


def test_the_fastest_solution_that_works_is_taken(judged, tmp_path, capsys):
    model, x = judged.model(linears)
    run = judged.run_with(tmp_path, wrong=None, shared=4, packed=3, same=2)
    applied = harness.apply(model, run, min_speedup=0)
    assert [(each.solution, each.speedup) for each in applied.replaced] == [("packed", 3)]
    assert {what.split()[0]: why for what, why in applied.left.items() if "/" in what} == {
        "linear/wrong": "it is incorrect",
        "linear/shared": "its instances share their weights",
    }
    assert capsys.readouterr().out == f"{applied}\n"
    torch.testing.assert_close(model(x), by_hand(model, x))


@pytest.mark.parametrize(
    ("speedup", "reason"), [(2, "its speedup is 2.00x"), (1e9, "over the module itself")]
)
def test_a_solution_must_be_fast_enough_for_the_judge_and_here(judged, tmp_path, speedup, reason):
    model, _ = judged.model(linears)
    applied = harness.apply(model, judged.run_with(tmp_path, same=speedup), min_speedup=1e6)
    assert not applied.replaced and reason in repr(applied)


def test_an_output_gets_the_originals_strides(judged, tmp_path):
    model, x = judged.model(linears)
    applied = harness.apply(model, judged.run_with(tmp_path, by_columns=2), min_speedup=0)
    assert (model(x).is_contiguous(), applied.solution_calls) == (True, 2)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x[:3],
        torch._neg_view,
        lambda x: x.t().contiguous().t(),
        lambda x: x.new_ones(81)[1:].view(10, 8),
    ],
)
def test_other_shapes_strides_and_alignments_run_the_original(swapped, other):
    model, x, applied = swapped
    torch.testing.assert_close(model[0](other(x)), by_hand(model[:1], other(x)))
    assert (applied.solution_calls, applied.original_calls) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train(),
        lambda model: model.half().float(),
        lambda model: model.load_state_dict(linears()[0].state_dict()),
        lambda model: [setattr(each, "weight", nn.Parameter(each.weight * 2)) for each in model],
    ],
)
def test_a_changed_model_runs_the_original(swapped, change):
    model, x, applied = swapped
    change(model)
    torch.testing.assert_close(model(x), by_hand(model, x))
    assert (applied.solution_calls, "the originals" in repr(applied)) == (0, True)


@pytest.mark.parametrize("is_training", [False, True])
def test_training_that_torch_does_not_count_as_a_write_is_seen(swapped, is_training):
    """Batch norm's statistics and fused optimizers write as unseen as `.data` does."""
    model, x, applied = swapped
    for step in (0, 1e-2):
        with torch.set_grad_enabled(not is_training):
            model.train(is_training)(x)
        for layer in model:
            layer.weight.data[3, 3] += step
        torch.testing.assert_close(model.eval()(x), by_hand(model, x))
    assert applied.solution_calls == 2


def test_a_write_through_data_runs_the_original(swapped):
    """This is how a LoRA is merged."""
    model, x, applied = swapped
    model[0].weight.data += 1
    row = model[1].weight.data.detach()[3]
    torch.testing.assert_close(model(x), by_hand(model, x))
    assert (applied.solution_calls, applied.original_calls) == (1, 1)
    row += 1
    torch.testing.assert_close(model(x), by_hand(model, x))
    assert applied.solution_calls == 1


@pytest.mark.parametrize("solution", ["packed", "same", "in_cpp"])
@pytest.mark.parametrize(
    "alias",
    [
        lambda layer: layer.state_dict()["weight"].data,
        lambda layer: layer.weight[0].data,
        lambda layer: torch.from_dlpack(layer.weight.detach()),
    ],
)
def test_no_way_of_writing_leaves_a_solution_stale(judged, tmp_path, solution, alias):
    model, x = judged.model(linears)
    taken_before = alias(model[0])
    applied = harness.apply(model, judged.run_with(tmp_path, **{solution: 2}), min_speedup=0)
    taken_before.add_(1)
    torch.testing.assert_close(model(x), by_hand(model, x))
    assert applied.solution_calls == 1


@pytest.mark.parametrize("habit", ["when_told", "by_version", "address"])
def test_nothing_that_a_solution_keeps_of_its_weights_goes_stale(judged, tmp_path, monkeypatch, habit):
    monkeypatch.setenv("HABIT", habit)
    model, x = judged.model(linears)
    applied = harness.apply(model, judged.run_with(tmp_path, fussy=2), min_speedup=0)
    monkeypatch.setenv("IS_LATER", "1")  # as a clock would, it tells the solution from outside
    torch.testing.assert_close(model(x), by_hand(model, x))
    for layer in model:
        layer.weight.data += 1
    torch.testing.assert_close(model(x), by_hand(model, x))
    assert (applied.solution_calls, applied.original_calls) == (2, 2)


@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[:1].expand(8, 8)])
def test_another_view_of_a_weights_memory_runs_the_original(judged, tmp_path, view):
    model, x = judged.model(linears)
    applied = harness.apply(model, judged.run_with(tmp_path, same=2), min_speedup=0)
    model[0].weight.data = view(model[0].weight.data)
    torch.testing.assert_close(model(x), by_hand(model, x))
    assert applied.solution_calls == 1


@pytest.mark.parametrize(("frozen", "calls"), [(False, 1), (True, 2)])
def test_weights_are_summed_unless_they_are_frozen(judged, tmp_path, frozen, calls):
    model, x = judged.model(linears)
    applied = harness.apply(model, judged.run_with(tmp_path, same=2), min_speedup=0, frozen=frozen)
    model[0].weight.data += 1
    model(x)
    assert applied.solution_calls == calls
    assert ("waits for the GPU" in repr(applied)) == (x.is_cuda and not frozen)


@pytest.mark.gpu
@pytest.mark.parametrize(("frozen", "calls"), [(False, (0, 1)), (True, (1, 0))])
def test_a_cuda_graph_holds_a_solution_only_if_weights_are_frozen(frozen, calls):
    layer, x = nn.PReLU(device="cuda").eval(), torch.randn(8, device="cuda")
    entries = {swap.key_of((x,), {}): swap.Entry(layer, [layer.weight], {})}
    swapped, graph = swap.Swap(layer, entries, frozen), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = layer(x)
        with torch.cuda.graph(graph):
            output = swapped(x)
    graph.replay()
    assert torch.equal(output, expected) and (swapped.solution_calls, swapped.original_calls) == calls


def test_a_swapped_weight_is_seen(swapped):
    model, x, _ = swapped
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight * 2))
    torch.testing.assert_close(model(x), by_hand(model, x))


def test_a_write_to_a_weight_that_was_made_in_inference_mode_runs_the_original(judged, tmp_path):
    with torch.inference_mode():
        model, x = judged.model(linears)
        applied = harness.apply(model, judged.run_with(tmp_path, packed=2), min_speedup=0)
        model[0].weight.add_(1)
        torch.testing.assert_close(model(x), by_hand(model, x))
    assert (applied.solution_calls, applied.original_calls) == (1, 1)


def test_a_model_can_be_compiled_and_exported(swapped):
    model, x, applied = swapped
    torch.testing.assert_close(torch.compile(model, backend="eager")(x), by_hand(model, x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), by_hand(model, x))
    torch.testing.assert_close(torch.export.export(model[0], (x,)).module()(x), by_hand(model[:1], x))
    assert (applied.solution_calls, applied.original_calls) == (2, 3)
    applied.undo()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), by_hand(model, x))


def test_a_compiled_model_calls_its_solutions_until_a_weight_changes(swapped):
    model, x, applied = swapped
    compiled = torch.compile(lambda x: model(x) + model[1].bias.data, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), by_hand(model, x) + model[1].bias)
        model[0].weight.data += 1
    assert (applied.solution_calls, applied.original_calls) == (3, 1)


def test_a_change_inside_an_attribute_and_a_global_hook_run_the_original(judged):
    model, x = judged.model(convolutional)
    model[1].config = SimpleNamespace(sizes=[2])
    applied = harness.apply(model, judged.root / "results" / "run", min_speedup=0)
    model[1].config.sizes[0] = 3
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        model(x)
    assert (applied.solution_calls, applied.original_calls) == (0, 3)


def with_tangent(model, x):
    with forward_ad.dual_level():
        model(forward_ad.make_dual(x, x))


def counting_flops(model, x):
    with FlopCounterMode(display=False):
        model(x)


@pytest.mark.parametrize("call", [lambda model, x: torch.vmap(model)(x[None]), with_tangent, counting_flops])
def test_what_has_to_see_each_operator_runs_the_original(swapped, call):
    model, x, applied = swapped
    call(model, x)
    assert (applied.solution_calls, applied.original_calls) == (0, 2)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("imports", "imports _helper in each call"),
        ("switches", "for the whole program"),
        ("errs", "does not give the module's output"),
        ("folds", None),
    ],
)
def test_a_solutions_habits_do_not_reach_the_model(judged, tmp_path, monkeypatch, habit, reason):
    monkeypatch.setenv("HABIT", habit)
    model, x = judged.model(linears)
    expected = model(x)
    applied = harness.apply(model, judged.run_with(tmp_path, fussy=3, same=2), min_speedup=0)
    assert [each.solution for each in applied.replaced] == ["fussy" if habit == "folds" else "same"]
    assert habit == "folds" or reason in repr(applied)
    assert torch.get_float32_matmul_precision() == "highest"
    torch.testing.assert_close((model(x), by_hand(model, x)), (expected, expected))


def test_a_helper_is_read_from_its_file_whatever_the_process_has_imported(judged, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "_helper", older := ModuleType("_helper"))
    older.ONE = 2
    applied = harness.apply(judged.model(linears)[0], judged.run_with(tmp_path, packed=2), min_speedup=0)
    assert (len(applied.replaced), sys.modules["_helper"]) == (1, older)
    assert "its solutions are not in the run" in applied.left["max_pool2d"]


@pytest.mark.parametrize(
    "options", [{"set": {"rows": 3}}, {"sweep": {"options": {"rows": [3, 4], "cols": [8]}}}]
)
def test_a_shape_of_set_or_of_a_sweep_is_served(judged, tmp_path, options):
    run = judged.run_with(tmp_path, same=2, case="3x8-float32")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"command": record["command"] | options}))
    model, x = judged.model(linears)
    applied = harness.apply(model, run, min_speedup=0)
    model(x[:3].clone()), model(x), model(x)
    assert (applied.solution_calls, applied.original_calls) == (2, 4)


def test_a_solution_that_holds_a_weight_shares_its_memory(judged, tmp_path):
    model, x = judged.model(linears)
    unwatched = model[0].weight.data
    applied = harness.apply(model, judged.run_with(tmp_path, same=2), min_speedup=0, frozen=True)
    unwatched.mul_(2)
    torch.testing.assert_close(model(x), by_hand(model, x))
    assert applied.solution_calls == 2


def test_a_second_apply_takes_the_place_of_the_first(judged, swapped, tmp_path):
    model, x, first = swapped
    with harness.apply(model, judged.run_with(tmp_path / "second", same=2), min_speedup=0) as second:
        first.undo()
        model(x)
    assert (first.solution_calls, second.solution_calls, "forward" in vars(model[0])) == (0, 2, False)


def test_gradients_and_autocast_run_the_original(swapped):
    model, x, applied = swapped
    with torch.enable_grad():
        model(x).sum().backward()
    with torch.autocast(x.device.type, torch.bfloat16):
        assert model(x).dtype is torch.bfloat16
    assert (applied.solution_calls, model[0].weight.grad is not None) == (0, True)


def test_a_copy_and_a_pickle_run_the_original(swapped):
    model, x, applied = swapped
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other[0].weight.mul_(2)
        torch.testing.assert_close(other(x), by_hand(other, x))
    assert applied.solution_calls == 0


@pytest.mark.parametrize("copy_of", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_the_original_with_its_own_weights(swapped, copy_of):
    model, x, applied = swapped
    other = copy_of(model[0])
    other._parameters = {name: weight * 2 for name, weight in model[0].named_parameters()}
    torch.testing.assert_close((other(x), model(x)), (by_hand([other], x), by_hand(model, x)))
    assert (applied.solution_calls, applied.original_calls) == (2, 0)


def test_a_module_that_computes_something_else_is_left(judged):
    model, x = judged.model(convolutional)
    model[0][1].eps = 0.5
    model[2][0].register_forward_hook(lambda *_: None)
    expected = model(x)
    applied = harness.apply(model, judged.root / "results" / "run", min_speedup=0)
    assert [each.modules for each in applied.replaced] == [("1",)]
    assert "does not run the operations" in repr(applied) and "has a hook" in repr(applied)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    "file", ["solutions/linear/packed.py", "solutions/linear/_helper.py", "problems/linear/reference.py"]
)
def test_a_file_that_changed_since_its_verdict_is_refused(judged, tmp_path, file):
    model, path = judged.model(linears)[0], judged.root / file
    text = path.read_text()
    try:
        path.write_text(f"{text}\nEDITED = True\n")
        with pytest.raises(harness.UsageError, match="has changed since the verdict"):
            harness.apply(model, judged.run_with(tmp_path, packed=2), min_speedup=0)
    finally:
        path.write_text(text)
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_changed_file_that_no_text_names_is_named(judged, tmp_path):
    run = judged.run_with(tmp_path, same=2)
    entry = {"row": row_id(Result.from_dict(stored_rows(run)[0])), "origin": "", "uses": [0], "sets": [[0]]}
    (run / "reads.jsonl").write_text(HEADER + json.dumps(entry | {"files": [["/a/table.bin", "1"]]}) + "\n")
    with pytest.raises(harness.UsageError, match=r"/a/table\.bin, which was opened while linear/same"):
        harness.apply(judged.model(linears)[0], run)


def test_a_problem_that_capture_did_not_write_is_not_run(judged, tmp_path):
    path = judged.root / "problems" / "linear" / "reference.py"
    text = path.read_text()
    try:
        path.write_text(text.replace("CAPTURED = ", "raise SystemExit\nOTHER = "))
        applied = harness.apply(judged.model(linears)[0], judged.run_with(tmp_path, same=2))
    finally:
        path.write_text(text)
    assert "no such problem from harness.capture" in applied.left["linear"]


def test_the_points_of_tune_are_refused(judged, tmp_path):
    record = json.loads((path := judged.run_with(tmp_path, same=2) / "run.json").read_text())
    record["command"]["name"] = "tune"
    path.write_text(json.dumps(record))
    with pytest.raises(harness.UsageError, match="the points of `tune`"):
        harness.apply(judged.model(linears)[0], path.parent)


def test_bad_arguments_get_a_usage_error(tmp_path):
    model = linears()[0]
    for arguments, message in [
        ((model, tmp_path), "holds no run"),
        ((model, []), "a list"),
        ((3, "."), "int"),
    ]:
        with pytest.raises(harness.UsageError, match=message):
            harness.apply(*arguments)
    with pytest.raises(harness.UsageError, match="min_speedup"):
        harness.apply(model, tmp_path, min_speedup=float("nan"))
