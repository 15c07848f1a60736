"""Pairs the reference's weights with the candidate's."""

from collections.abc import Mapping
from typing import Any

import torch

from harness.protocol.worker import WeightSummary
from harness.runtime.weights import HELD, OWN, named_weights

Summary = Mapping[str, WeightSummary]
# Other buffers, such as masks and tables, belong to the problem.
_LEARNT_BUFFERS = ("running_mean", "running_var", "weight", "bias", "gamma", "beta")


def drawn_differently(expected: Summary, actual: Summary) -> list[str]:
    """Weights with the same name and shape in both models, but other values."""
    return [
        name
        for name, weight in expected.items()
        if name in actual
        and actual[name].get("shape") == weight["shape"]
        and not _equal(weight, actual[name])
    ]


def unmatched(expected: Summary, actual: Summary) -> list[str]:
    """The reference's random parameters that the candidate holds under no name and in no order."""
    return [
        name
        for name, weight in expected.items()
        if weight["parameter"]
        and not _is_constant(weight)
        and (name not in actual or actual[name]["shape"] != weight["shape"])
        and not any(other.get("range") == weight["range"] for other in actual.values())
    ]


def counterparts(names: list[str], expected: Summary, actual: Summary) -> dict[str, str]:
    """The candidate's name for each of these buffers: the same, or else one that starts with the same values.

    Among several of those, one with the same last part comes first, and then the order decides.
    """
    twins = {
        name: name for name in names if name in actual and actual[name]["shape"] == expected[name]["shape"]
    }
    spare = [name for name in actual if name not in expected]
    for name in (name for name in names if name not in twins):
        alike = [
            n
            for n in spare
            if actual[n]["shape"] == expected[name]["shape"] and _equal(actual[n], expected[name])
        ]
        ending = name.rpartition(".")[2]
        if twin := min(alike, key=lambda other: not other.endswith(ending), default=None):
            twins[name] = twin
            spare.remove(twin)
    return twins


def change_defaults(
    model: Any, expected: Summary, actual: Summary, seed: int
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """New values for the weights that start as a constant, by the reference's and the candidate's names.

    Random weights need no change, since a candidate that ignored them has failed already. Weights that the
    candidate names otherwise are found by their values; those that cannot be told apart get the same change.
    """
    generator = torch.Generator().manual_seed(seed)
    for_reference: dict[str, torch.Tensor] = {}
    for_candidate: dict[str, torch.Tensor] = {}
    shared: dict[tuple[str, ...], torch.Tensor] = {}
    for name, tensor in named_weights(model).items():
        weight = expected.get(name)
        if not weight or not tensor.is_floating_point() or not _is_constant(weight):
            continue
        if not (weight["parameter"] or name.endswith(_LEARNT_BUFFERS)):
            continue
        count, default, _ = weight["range"]
        values = default + (torch.rand(count, generator=generator) - 0.5) * max(abs(default), 1)
        values = values.to(tensor.device, tensor.dtype)
        if name in actual:
            if actual[name].get("range") != weight["range"]:
                continue  # folded into something else, in a way that cannot be followed
            others = (n for n in (OWN + name, HELD + name) if n in actual and n not in expected)
            twins = [name, *(n for n in others if actual[n].get("range") == weight["range"])]
        else:
            alike = [
                n
                for n, other in actual.items()
                if n not in expected and other.get("range") == weight["range"]
            ]
            twins = [n for n in alike if actual[n].get("parameter") == weight["parameter"]] or alike
            if count == 1 and abs(default - round(default, 2)) > 1e-6 and not twins:
                continue  # one random number, not a default
            values = shared.setdefault(tuple(twins) or (name,), values)
        for_reference[name] = values
        for_candidate |= dict.fromkeys(twins, values)
    return for_reference, for_candidate


def _is_constant(weight: WeightSummary) -> bool:
    return bool(weight["range"][1] == weight["range"][2])


def _equal(expected: WeightSummary, actual: WeightSummary) -> bool:
    return all(expected[key] == actual.get(key) for key in ("range", "sample"))
