"""How a tensor lies in memory: whether it has gaps, what it overlaps, and its blocks."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from . import _private
from ._private import PLAIN_TYPES


def is_ordinary(tensor: Tensor) -> bool:
    """Neither sparse nor a subclass, so that its storage and strides say what it holds."""
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided


def is_dense(tensor: Tensor) -> bool:
    """Whether an ordinary tensor fills a stretch of memory, in whatever order of dims."""
    return tensor.is_contiguous() or _in_memory_order(tensor).is_contiguous()


def without_overlap(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Ordinary tensors that hold each element of `tensors` once, and the few that cannot.

    Autograd can give two parameters the same memory, or one a part of another's. The second
    list has the tensors with gaps whose storage holds other gradients too.
    """
    by_storage: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
    apart: list[Tensor] = []
    entangled: list[Tensor] = []
    for sharers in by_storage.values():
        if len(sharers) == 1:
            apart.append(sharers[0] if sharers[0].is_contiguous() else _unexpanded(sharers[0]))
            continue
        dense: dict[torch.dtype, list[Tensor]] = {}
        for tensor in map(_unexpanded, sharers):
            (dense.setdefault(tensor.dtype, []) if is_dense(tensor) else entangled).append(tensor)
        for alike in dense.values():
            apart += _union(alike)
    return apart, entangled


def blocks(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Views of at most `size` elements that together hold the ordinary `tensor`."""
    tensor = tensor if tensor.is_contiguous() else _in_memory_order(tensor)
    if tensor.numel() <= size:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(size)
    elif (row := tensor.numel() // len(tensor)) <= size:
        yield from tensor.split(size // row)
    else:
        for part in tensor:
            yield from blocks(part, size)


def stretch(tensor: Tensor, start: int, stop: int) -> Tensor:
    """The elements from `start` to `stop` of the storage behind `tensor`."""
    base = _private.base_of(tensor)  # often the very stretch, and cheaper than a new view
    if (
        base is not None
        and (base.storage_offset(), base.shape, base.stride()) == (start, (stop - start,), (1,))
        and base.dtype is tensor.dtype
        and base.untyped_storage() is tensor.untyped_storage()  # not after `.data = ...`
    ):
        return base
    return tensor.as_strided((stop - start,), (1,), start)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _unexpanded(tensor: Tensor) -> Tensor:
    """`tensor` without the repeats of `expand`, which torch refuses to write to."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _union(dense: list[Tensor]) -> list[Tensor]:
    spans: list[list[int]] = []
    for start, length in sorted((int(t.storage_offset()), t.numel()) for t in dense):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], start + length)
        else:
            spans.append([start, start + length])
    return [stretch(dense[0], start, stop) for start, stop in spans]
