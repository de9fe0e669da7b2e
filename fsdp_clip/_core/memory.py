"""How a tensor lies in memory."""

from __future__ import annotations

import enum
from collections.abc import Iterator

import torch
from torch import Tensor

from .internals import PLAIN_TYPES


class Form(enum.IntEnum):
    DENSE = enum.auto()  # real, and filling a stretch of memory
    GAPPED = enum.auto()  # real, with gaps or repeats between its elements
    OTHER = enum.auto()  # complex, sparse, or a subclass


BLOCK = 2**19  # elements to copy at a time, which is 4 MiB as float64
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is neither sparse nor a subclass, so that its storage and strides describe it."""
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided


def is_freed(tensor: Tensor) -> bool:
    """Whether an ordinary tensor has elements but no memory, as FSDP leaves its gathered copies."""
    return tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def has_floats(tensor: Tensor) -> bool:
    """Whether it is ordinary, and holds real floats of 16 bits or more that can be read."""
    is_plain = is_ordinary(tensor) and tensor.dtype in _FLOATS and not tensor.is_meta
    return is_plain and tensor.numel() > 0 and not is_freed(tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether an ordinary tensor fills a stretch of memory, in whatever order of dims."""
    return tensor.is_contiguous() or _in_memory_order(tensor).is_contiguous()


def form_of(tensor: Tensor) -> Form:
    if tensor.is_complex() or not is_ordinary(tensor):
        return Form.OTHER
    return Form.DENSE if is_dense(tensor) else Form.GAPPED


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


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
