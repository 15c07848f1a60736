import pytest
import torch
from scenarios import DEVICES

from harness.model.checksums import checksums_of

pytestmark = pytest.mark.parametrize("device", DEVICES)


def is_same(checksums):
    return checksums.guarded(lambda: None)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("change", [lambda w: w * 2, torch.neg, lambda w: w.flip(1), lambda w: w.flip(0)])
def test_a_change_that_a_plain_sum_would_miss_is_seen(device, dtype, change):
    weight = torch.rand(4, 4096, dtype=dtype, device=device) + 1
    checksums = checksums_of([weight])
    weight.add_(0)
    assert checksums.guarded(lambda: "output") == (True, "output")
    weight.copy_(change(weight))
    assert not is_same(checksums) and not is_same(checksums)


@pytest.mark.parametrize(("start", "size"), [(0, 1), (3, 14), (0, 2**15), (15, 2**15 + 2), (7, 100_001)])
def test_each_end_of_each_weight_counts(device, start, size):
    memory = torch.zeros(2, 2**17, dtype=torch.uint8, device=device)
    weights = [torch.empty(0, device=device), *memory[:, start : start + size]]
    for weight in weights[1:]:
        for place in (0, size // 2, size - 1):
            checksums = checksums_of(weights)
            memory[:, start + size + 16 :] += 1
            assert is_same(checksums)
            weight[place] ^= 0x80
            assert not is_same(checksums)


@pytest.mark.parametrize("view", [torch.t, torch.conj, lambda w: w.conj().imag, lambda w: w[3, 3]])
def test_a_weight_may_be_any_view(device, view):
    memory = torch.randn(8, 8, dtype=torch.complex64, device=device)
    checksums = checksums_of([view(memory)])
    assert is_same(checksums)
    memory[3, 3] += 1j
    assert not is_same(checksums)


def test_a_weights_memory_can_still_be_freed(device):
    checksums_of([weight := torch.ones(8, device=device)])
    assert not weight.untyped_storage().resize_(0).nbytes()
