"""A dispatch mode that sees a candidate's operators and changes nothing about how they run."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from harness.runtime import torch_private
from harness.runtime.torch_private import DispatchMode, OpOverload, hide_from_dynamo

EMPTY = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
CONSTANT = frozenset({"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"})
FULL = frozenset({"full", "full_like", "new_full"})


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def is_plain(value: Any) -> bool:
    """Whether this is a dense tensor with real memory. Ask with torch functions disabled."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and (value.is_cpu or value.is_cuda)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value._is_zerotensor())
    )


def operator_name(func: OpOverload) -> str:
    return torch_private.operator_name(func).partition("::")[2]


def written_by(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    schema = torch_private.operator_arguments(func)
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    # Batch norm updates its statistics, though its schema does not say so.
    return [given.get(each.name) for each in schema if each.is_write or each.name.startswith("running_")]


class Watcher(DispatchMode):
    """Hands ATen's operators to `run_aten`, those that are called inside a custom operator too."""

    supports_higher_order_operators = True

    def __enter__(self) -> Self:
        DispatchMode.__enter__(self)  # type: ignore[no-untyped-call]
        return self

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would quietly run eagerly

    def run_aten(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if func.namespace == "aten":
            return self.run_aten(func, args, kwargs)
        if (kernel := _next_kernel(func, (args, kwargs))) is None:
            return func(*args, **kwargs)
        with self:  # a mode is off while it handles an operator
            return kernel(*args, **kwargs)


def _next_kernel(func: OpOverload, arguments: Any) -> Callable[..., Any] | None:
    """The kernel that torch would run next, where that is certain."""
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
    with torch_private.without_torch_function():
        if not tensors or not all(map(is_plain, tensors)):
            return None
        on_gpu = any(tensor.is_cuda for tensor in tensors)
    return torch_private.backend_kernel(func, on_gpu)


hide_from_dynamo(Watcher.__torch_dispatch__)
