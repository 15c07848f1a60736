"""Whether a GPU still computes."""

import torch

_COUNT = 2**20


def gpu_fault(device: str) -> str | None:
    try:
        total = int(torch.arange(_COUNT, device=device).sum())
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None if total == _COUNT * (_COUNT - 1) // 2 else "a sum came out wrong"
