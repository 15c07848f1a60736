"""The FLOPs and bytes of one call, against counts worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from harness.runtime.work import Work, count_work


@pytest.fixture(autouse=True, params=[torch.no_grad, torch.inference_mode])
def without_gradients(request):
    with request.param():
        yield


def test_a_chain_of_products_counts_weights_and_no_temporaries():
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 2))
    elements = 4 * 8 + 8 * 16 + 16 * 2 + 2 + 4 * 2
    assert count_work(model, torch.randn(4, 8)) == Work(2 * 4 * (8 * 16 + 16 * 2), 4 * elements)


def test_a_convolution_is_counted():
    work = count_work(nn.Conv2d(3, 5, 3, padding=1, bias=False), torch.randn(2, 3, 8, 8))
    assert work.flops == 2 * (2 * 5 * 8 * 8) * (3 * 3 * 3)


def test_light_work_has_no_flops_and_reads_an_input_once():
    def call(x, unused):
        return F.layer_norm(x.softmax(1) * x, (8,))

    assert count_work(call, torch.randn(4, 8), unused=torch.randn(99)) == Work(0, 2 * 4 * 32)


@pytest.mark.parametrize(("is_causal", "scores"), [(False, 64), (True, 36)])
def test_attention_counts_the_scores_that_it_needs(is_causal, scores):
    q, k, v = torch.randn(3, 2, 4, 8, 16)
    work = count_work(F.scaled_dot_product_attention, q, k, v, is_causal=is_causal)
    assert work == Work(2 * 2 * 4 * scores * (16 + 16), 4 * 4 * q.numel())


def test_a_fused_encoder_layer_is_counted_by_its_parts():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    products = 2 * 8 * (4 * 16 * 16 + 2 * 16 * 32)
    assert count_work(layer, torch.randn(1, 8, 16)).flops == products + 2 * 8 * 8 * 2 * 16
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_table_and_a_cache_count_only_the_rows_that_are_touched():
    assert count_work(nn.Embedding(1000, 8), torch.tensor([1, 2])).bytes == 2 * 8 + 2 * (2 * 8 * 4)
    cache = torch.zeros(1000, 8)
    assert count_work(lambda row: cache[3].copy_(row), torch.randn(8)).bytes == 2 * 8 * 4


def filled_outside_torch(x):
    out = torch.empty_like(x)
    out.numpy()[:] = x.numpy()
    return out


def with_scratch(x):
    scratch, out = torch.empty_like(x), torch.zeros_like(x)
    scratch.numpy()[:] = x.numpy()
    out.numpy()[:] = scratch.numpy()
    return out


def test_a_product_may_overwrite_an_empty_buffer():
    assert count_work(lambda x: torch.empty_like(x).addmm_(x, x, beta=0), torch.randn(8, 8)).flops == 2 * 8**3


def test_a_buffer_that_is_never_used_changes_no_count():
    def with_spare(x):
        return [torch.empty_like(x), x @ x][1]

    assert count_work(with_spare, torch.randn(8, 8)) == Work(2 * 8**3, 2 * 64 * 4)


@pytest.mark.parametrize(
    "call",
    [
        torch.linalg.inv,
        lambda x: torch.fft.fft(x @ x),
        filled_outside_torch,
        with_scratch,
        lambda x: filled_outside_torch(x).relu_(),
        lambda x: filled_outside_torch(x) @ x,
    ],
)
def test_arithmetic_with_no_formula_gives_none(call):
    work = count_work(call, torch.randn(8, 8))
    assert work.flops is None
    assert work.bytes >= 2 * 64 * 4


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 9)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
        (nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Softmax(2), nn.Linear(7, 2)), (3, 4, 5)),
    ],
)
def test_both_passes_have_the_flops_of_torchs_counter(layer, shape):
    def both_passes():
        torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.randn(shape, requires_grad=True)
        with FlopCounterMode(display=False) as forward:
            layer(x)
        assert count_work(layer, x).flops == forward.get_total_flops() > 0
        assert count_work(both_passes).flops == 3 * forward.get_total_flops()


def test_an_empty_tensor_is_counted_and_a_sparse_one_is_not():
    x = torch.randn(4, 4)
    assert count_work(lambda x: torch.cat([torch.empty(0), x]), x) == Work(0, 2 * 64)
    assert count_work(torch.mm, x.to_sparse(), x).flops is None


def test_pointwise_work_that_dwarfs_the_bytes_gives_none():
    def distances(x):
        return (x[:, None] - x[None]).square().sum((1, 2))

    assert count_work(distances, torch.randn(200, 3)) == Work(None, 4 * (600 + 200))


def test_a_compiled_function_is_counted_and_stays_compiled():
    ran = []

    def backend(graph, inputs):
        return lambda *args: ran.append(True) or graph(*args)

    compiled, x = torch.compile(lambda x: (x @ x).relu(), backend=backend), torch.randn(4, 4)
    assert (count_work(compiled, x).flops, ran) == (2 * 4**3, [])
    compiled(x)
    assert ran == [True]
