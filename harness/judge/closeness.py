"""allclose on every element, in chunks so that outputs of many gigabytes need little more memory."""

from collections.abc import Iterator

import torch

from harness.judge.tolerance import BITS, Bounds

_CHUNK = 2**25


def _wide_dtype(tensors: tuple[torch.Tensor, ...]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype is torch.float64 for tensor in tensors) else torch.float32


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat pieces, floats widened to at least float32."""
    floats = tensors[0].is_floating_point()
    wide = _wide_dtype(tensors)
    for pieces in zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in tensors), strict=True):
        if pieces[0].numel():
            yield tuple(piece.to(wide) if floats else piece for piece in pieces)


def marked_rows(
    mask: torch.Tensor, *floats: torch.Tensor
) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    """In pieces, the rows along the last axis in which `mask` marks anything, widened as `chunks` does."""
    wide = _wide_dtype(floats)
    mask, *rows = (tensor.reshape(-1, mask.shape[-1]) for tensor in (mask, *floats))
    for chosen in mask.any(1).nonzero()[:, 0].split(max(_CHUNK // 4 // mask.shape[1], 1)):
        picked = [each.view(BITS[each.itemsize])[chosen].view(each.dtype).to(wide) for each in rows]
        yield mask[chosen], picked


def same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    """For two byte tensors of one length, aligned as allocations are."""
    whole = left.numel() // 8 * 8 if left.storage_offset() % 8 == right.storage_offset() % 8 == 0 else 0
    if whole and not all(
        torch.equal(*pair) for pair in chunks(*(t[:whole].view(torch.int64) for t in (left, right)))
    ):
        return False
    return torch.equal(left[whole:], right[whole:])


def error_if_close(actual: torch.Tensor, expected: torch.Tensor, bounds: Bounds) -> float | None:
    """The quick test: the largest error if all is finite and within bounds, else None."""
    if not expected.is_floating_point():
        return 0.0 if all(torch.equal(*pair) for pair in chunks(actual, expected)) else None
    peaks = []
    for got, wanted in chunks(actual, expected):
        error = (got - wanted).abs_()
        peaks.append(torch.stack([error.max(), error.sub_(wanted.abs(), alpha=bounds.rtol).max()]))
    largest, excess = torch.stack(peaks).cpu().amax(0).tolist() if peaks else (0.0, 0.0)
    return float(largest) if excess <= bounds.atol else None


def outside(actual: torch.Tensor, expected: torch.Tensor, bounds: Bounds) -> torch.Tensor:
    """Which elements are out of bounds. NaN matches only NaN, and infinity only itself."""
    wrong = torch.empty(expected.numel(), dtype=torch.bool, device=expected.device)
    for mask, (got, wanted) in zip(wrong.split(_CHUNK), chunks(actual, expected), strict=False):
        if expected.is_floating_point():
            torch.logical_not(torch.isclose(got, wanted, bounds.rtol, bounds.atol, equal_nan=True), out=mask)
        else:
            torch.ne(got, wanted, out=mask)
    return wrong.view(expected.shape)


def largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Over the elements where both are finite."""
    errors = (
        (got - wanted if got.is_floating_point() else got.double() - wanted.double()).abs_()
        for got, wanted in chunks(actual, expected)
    )
    return max((float(error.nan_to_num_(0.0, 0.0).max()) for error in errors), default=0.0)


def worst_element(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> int:
    """The flat index of the wrong element that is furthest off. NaN is furthest."""
    worst, index = -1.0, 0
    pieces = zip(wrong.reshape(-1).split(_CHUNK), chunks(actual, expected), strict=True)
    for number, (mask, (got, wanted)) in enumerate(pieces):
        error = (got.double() - wanted.double()).abs_().nan_to_num_(torch.inf).masked_fill_(~mask, -1.0)
        peak, at = error.max(0)
        if float(peak) > worst:
            worst, index = float(peak), number * _CHUNK + int(at)
    return index


def count(mask: torch.Tensor) -> int:
    return sum(int(piece.count_nonzero()) for piece in mask.reshape(-1).split(_CHUNK))


def count_not_finite(tensors: list[torch.Tensor]) -> int:
    """A finite sum shows in one pass that there is nothing to count."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.element_size() > 1]
    suspects = [tensor for tensor in floats if not tensor.sum(dtype=torch.float32).isfinite()]
    return sum(count(~piece.isfinite()) for tensor in suspects for (piece,) in chunks(tensor))
