"""Keeps text in a call's arguments, which may be a prompt or a secret, out of a captured problem."""

from collections.abc import Callable
from typing import Any

from torch import nn

from harness.model.trace import Trace, trace

_PLACEHOLDER = "unused-text-"
_MOST_TRIALS = 128  # what is left then counts as needed


def with_texts(change: Callable[[str], str], node: Any) -> Any:
    """Arguments that `signature` takes, with each text changed. The keys of a dict are names, and stay."""
    if type(node) is str:
        return change(node)
    if type(node) in (list, tuple):
        return type(node)(with_texts(change, item) for item in node)
    if type(node) is dict:
        return {key: with_texts(change, item) for key, item in node.items()}
    return node


def texts_in(arguments: Any) -> list[str]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    with_texts(note, arguments)
    return found


def is_placeholder(text: str) -> bool:
    return text.startswith(_PLACEHOLDER)


def trace_if_same(
    known: Trace, module: nn.Module, forward: Callable[..., Any], arguments: Any
) -> Trace | None:
    """The trace of a call with other text, if it runs the operations of `known`."""
    try:
        found = trace(module, forward, *arguments)
    except Exception:  # the module refuses this text
        return None
    is_same = (found.inputs, found.weights, found.body) == (known.inputs, known.weights, known.body)
    return found if is_same and found.containers == known.containers else None


def without_unused_text(
    known: Trace, module: nn.Module, forward: Callable[..., Any], arguments: Any
) -> tuple[Trace, Any]:
    """The trace and the (args, kwargs), with a placeholder for each text that changes no operation."""
    texts = texts_in(arguments)
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts), 1)}  # equal ones stay equal

    def hiding(places: set[int]) -> Any:
        new = (f"{_PLACEHOLDER}{numbers[text]}" if at in places else text for at, text in enumerate(texts))
        return with_texts(lambda _: next(new), arguments)

    hidden: set[int] = set()
    groups = [range(len(texts))] if texts else []
    for _ in range(_MOST_TRIALS):  # by halves, since a batch can have thousands of prompts
        if not groups:
            break
        group = groups.pop(0)
        if found := trace_if_same(known, module, forward, hiding(hidden.union(group))):
            known = found
            hidden.update(group)
        elif half := len(group) // 2:
            groups += [group[:half], group[half:]]
    return known, hiding(hidden)
