"""A model's parameters and buffers, summed up so that two processes can compare theirs."""

from typing import Any

import torch

from harness.core.records import digest
from harness.protocol.worker import WeightSummary

# Before a name, where a live object has both a weight of its own and one that it holds from outside.
OWN, HELD = "own.", "held."
_SAMPLE = 64


def named_weights(model: Any) -> dict[str, torch.Tensor]:
    if not isinstance(model, torch.nn.Module):
        return {}
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: tensor for name, tensor in named if has_values(tensor)}


def named_state(model: Any) -> dict[str, torch.Tensor]:
    """Its buffers, but for batch norm's count of calls, whose effect shows in the statistics."""
    named = model.named_buffers() if isinstance(model, torch.nn.Module) else ()
    return {
        name: each for name, each in named if has_values(each) and not name.endswith("num_batches_tracked")
    }


def possible_state(model: Any) -> dict[str, torch.Tensor]:
    """What a candidate may keep in place of a buffer: plain attributes and frozen parameters too."""
    found = {name: each for name, each in named_weights(model).items() if not each.requires_grad}
    for prefix, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and has_values(value):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def has_values(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_complex() or tensor.is_quantized)
    return dense and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta and tensor.numel() > 0


def summarise(named: dict[str, torch.Tensor]) -> dict[str, WeightSummary]:
    """`range` survives a transposition and `sample` does not."""
    return {name: _summarise(tensor) for name, tensor in named.items()}


def fingerprint(tensor: torch.Tensor) -> str | None:
    """The same for the same values in the same order, whatever the shape."""
    if not has_values(tensor):
        return None
    summary = _summarise(tensor)
    return digest(summary["range"], summary["sample"])


def _summarise(tensor: torch.Tensor) -> WeightSummary:
    flat = tensor.detach().reshape(-1)
    flat = flat if flat.element_size() > 1 else flat.float()
    picked = flat[:: max(1, flat.numel() // _SAMPLE) | 1]
    low, high, *sample = torch.cat([torch.stack(torch.aminmax(flat)), picked]).tolist()
    return {
        "parameter": isinstance(tensor, torch.nn.Parameter),
        "shape": list(tensor.shape),
        "range": (flat.numel(), low, high),
        "sample": digest(sample),
    }
