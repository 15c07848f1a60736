"""What a constructor may do while its large tensors are put on the device."""

import pytest
import torch

from harness.runtime.models import _LargeOnDevice


@pytest.mark.slow
def test_a_constructor_can_warm_up_a_compiled_model():
    """Dynamo traces the mode too, and in torch 2.11 cannot follow all of it."""
    with _LargeOnDevice("meta", least=100):
        shifted = torch.compile(lambda x: (x + x) - x.max(), backend="eager", fullgraph=True)
        assert shifted(torch.arange(3.0)).tolist() == [-2, 0, 2]
        assert torch.empty(100).is_meta
