"""Counts the arithmetic and the memory traffic that one call cannot do without.

The counts have been compared with formulas on the CPU and on meta tensors only. A GPU picks other operators
for some layers.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.runtime import torch_private
from harness.runtime.torch_private import DispatchMode, OpOverload
from harness.runtime.trees import count_bytes, flatten, tensors_in


def _names(text: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in text.split())


_EMPTY = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# These take no values from their first argument.
_SHAPE_ONLY = _EMPTY | _names(
    "zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full copy fill zero"
)
# These touch only a part of their first argument.
_GATHERS = _names("embedding index index_select gather take")
_BAGS = _names("_embedding_bag _embedding_bag_forward_only")
_SCATTERS = _names("index_put _index_put_impl index_copy index_add scatter scatter_add scatter_reduce")
_FILLS = _SHAPE_ONLY | _SCATTERS | _names("bernoulli uniform normal")
_MOVES = _SHAPE_ONLY | _GATHERS | _BAGS | _SCATTERS
# Like pointwise operators and reductions, these do a few operations an element, so memory bounds them.
_LIGHT = _MOVES | _names(
    "zeros ones full arange eye linspace scalar_tensor rand randn randint bernoulli uniform normal "
    "_to_copy _unsafe_view unsafe_split _local_scalar_dense cat stack repeat repeat_interleave flip roll "
    "tril triu constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "masked_fill masked_select nonzero where floor_divide gelu glu hardswish hardsigmoid leaky_relu elu "
    "softplus mish log_sigmoid_forward _prelu_kernel native_dropout sum mean prod amax amin max min argmax "
    "argmin any all var std var_mean logsumexp linalg_vector_norm cumsum cumprod topk sort _softmax "
    "_safe_softmax _log_softmax nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss "
    "native_layer_norm native_group_norm _fused_rms_norm native_batch_norm cudnn_batch_norm "
    "_native_batch_norm_legit _native_batch_norm_legit_no_training max_pool2d_with_indices "
    "max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "adaptive_max_pool2d upsample_nearest2d upsample_bilinear2d pixel_shuffle hardtanh threshold "
    "_batch_norm_with_update _batch_norm_no_update select slice "
    "_softmax_backward_data _log_softmax_backward_data embedding_dense_backward"
)
# The position of each one's left factor.
_PRODUCTS = dict.fromkeys(_names("mm bmm mv dot _int_mm _scaled_mm"), 0)
_PRODUCTS |= dict.fromkeys(_names("addmm baddbmm addmv _addmm_activation"), 1)
_CONVOLUTIONS = _names("convolution _convolution")
_ATTENTION = _names(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
# About what a GPU can do outside its tensor cores in the time that it moves a byte.
_LIGHT_OPERATIONS_A_BYTE = 10


@dataclass(frozen=True)
class Work:
    """`flops` are those of matrix products, convolutions and attention, so a softmax has 0.

    They are None if the call also does heavy arithmetic of another kind, such as an FFT, a custom kernel, or
    so many pointwise operations that they could bound it.
    `bytes` has what it reads of its inputs and weights, what it writes into them, and its new outputs.
    """

    flops: int | None
    bytes: int
    operators: int = field(default=0, compare=False)  # that move data: about its launches, if it is eager


def count_work(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Work:
    """Makes the call once, with all of its effects."""
    with _unfused(), torch_private.uncompiled(), _Counter() as counter:
        output = call(*args, **kwargs)
    new = [each for each in _dense(flatten(output)) if _storage(each) in counter.made]
    given = _dense((args, kwargs))
    is_all_used = all(counter.read.has(each) or counter.written.has(each) for each in given)
    is_spare = is_all_used and counter.unwritten.isdisjoint(map(_storage, new))
    # Else a kernel that is no operator has filled it, and may have read any input.
    if is_opaque := counter.read_unwritten or bool(counter.unwritten and not is_spare):
        for tensor in given:
            counter.read.add(tensor)
    moved = counter.read.total() + counter.written.total() + sum(map(_bytes, new))
    is_mostly_light = counter.light > max(_LIGHT_OPERATIONS_A_BYTE * moved, counter.flops)
    flops = None if counter.uncounted or is_opaque or is_mostly_light else counter.flops
    return Work(flops, moved, counter.operators)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """A whole transformer layer in one operator has no formula."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


class _Traffic:
    """Each view counts once, and a storage no more than its size."""

    def __init__(self) -> None:
        self._views: defaultdict[tuple[int, int], dict[Any, int]] = defaultdict(dict)

    def add(self, tensor: torch.Tensor, at_most: int | None = None) -> None:
        views = self._views[_storage(tensor), tensor.untyped_storage().nbytes()]
        if at_most is None:
            views[tensor.storage_offset(), _bytes(tensor)] = _bytes(tensor)
        else:
            views[len(views)] = min(at_most, _bytes(tensor))

    def has(self, tensor: torch.Tensor) -> bool:
        return (_storage(tensor), tensor.untyped_storage().nbytes()) in self._views

    def total(self) -> int:
        return sum(min(sum(views.values()), size) for (_, size), views in self._views.items())


class _Counter(DispatchMode):
    """torch's FLOP counter would pass over what it does not know, and make each judge import Triton."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops, self.light, self.operators, self.uncounted = 0, 0, 0, False
        self.made: set[int] = set()
        self.unwritten: set[int] = set()
        self.read_unwritten = False
        self.read, self.written = _Traffic(), _Traffic()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            self.uncounted = True
            return func(*args, **kwargs)
        with self:  # in inference mode, operators such as linear arrive whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        name = torch_private.operator_name(func).removesuffix("_")
        if not (func.is_view or torch.Tag.inplace_view in func.tags or name.startswith("prim::")):
            self.operators += name not in _EMPTY and name != "aten::_unsafe_view"
            self._count_flops(func, name, args, kwargs, result)
            self._count_bytes(name, args, kwargs, result)
        return result

    def _count_flops(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if any(each.layout is not torch.strided or each.is_nested for each in tensors_in(args)):
            self.uncounted = True
        elif name in _PRODUCTS:
            self.flops += 2 * result.numel() * args[_PRODUCTS[name]].shape[-1]
        elif name in _CONVOLUTIONS:
            self.flops += _convolution_flops(args[0], args[1], result, is_transposed=args[6])
        elif name == "aten::convolution_backward":  # as much again for the input, and for the weight
            self.flops += sum(args[10][:2]) * _convolution_flops(args[1], args[2], args[0], args[7])
        elif name.removesuffix("_backward") in _ATTENTION:
            names = (each.name for each in torch_private.operator_arguments(func))
            given = dict(zip(names, args, strict=False)) | kwargs
            self.flops += (1 if name in _ATTENTION else 2) * _attention_flops(given)
        elif _is_light(func, name):
            touched = _dense(args[1:] if name in _MOVES else (args, result))
            self.light += max((each.numel() for each in touched), default=0)
        else:
            self.uncounted = True

    def _count_bytes(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given, results = _dense((args, kwargs)), _dense(result)
        part = None
        if name in _GATHERS:
            part = count_bytes(results)
        elif name in _BAGS:
            part = args[1].numel() * args[0].shape[1] * args[0].element_size()
        elif name in _SCATTERS and given and _storage(given[0]) in map(_storage, results):
            part = _bytes(given[-1])
        for tensor in given[1:] if name in _SHAPE_ONLY else given:
            if _storage(tensor) not in self.made:
                self.read.add(tensor, part if tensor is given[0] else None)
        overwrites = name in _FILLS or (name in _PRODUCTS and kwargs.get("beta") == 0)
        operands = _dense(args[1:] if overwrites else args)  # `out` is a keyword
        self.read_unwritten |= not self.unwritten.isdisjoint(map(_storage, operands))
        for tensor in results:
            self.unwritten.discard(address := _storage(tensor))
            if address not in map(_storage, given):
                self.made.add(address)
                if name in _EMPTY:
                    self.unwritten.add(address)
            elif address not in self.made:
                self.written.add(tensor, part)


def _is_light(func: OpOverload, name: str) -> bool:
    tags = {tag.name for tag in func.tags}
    return bool({name, name.removesuffix("_backward")} & _LIGHT or {"pointwise", "reduction"} & tags)


def _convolution_flops(x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor, is_transposed: bool) -> int:
    return 2 * (x if is_transposed else y).numel() * math.prod(weight.shape[1:])


def _attention_flops(given: dict[str, Any]) -> int:
    """Leaves out the scores that a causal kernel never works out."""
    query, key, value, is_causal = given["query"], given["key"], given["value"], given.get("is_causal")
    queries, keys = query.shape[-2], key.shape[-2]
    diagonal = min(queries, keys)
    scores = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys if is_causal else queries * keys
    return int(2 * math.prod(query.shape[:-2]) * scores * (query.shape[-1] + value.shape[-1]))


def _dense(tree: Any) -> list[torch.Tensor]:
    return [t for t in tensors_in(tree) if t.layout is torch.strided and not t.is_nested and t.numel()]


def _storage(tensor: torch.Tensor) -> int:
    return torch_private.storage_address(tensor.untyped_storage())


def _bytes(tensor: torch.Tensor) -> int:
    """An expanded axis holds its values once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


torch_private.hide_from_dynamo(_Counter.__torch_dispatch__)
