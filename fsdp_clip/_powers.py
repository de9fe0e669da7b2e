"""The local math: each tensor's sum of |x| ** order, or its largest |x| for order inf.

Results are float64, or float32 on a device without it. Temporaries never exceed a block.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import _devices, _private
from ._host_powers import long_power
from ._memory import blocks, is_dense, is_ordinary
from ._runs import Batch

_FUSED_ORDERS = (1.0, 2.0, math.inf)
_BLOCK = 2**19  # elements copied at a time: 4 MiB as float64

# Up to these sizes one foreach call in float64 is faster than a few operators for each tensor.
_SHORT_SQUARES, _SHORT = 2**15, 2**11

# A fused norm's scratch is the number of tensors times the chunks of the largest. So long
# tensors get a call of their own, and huge ones are cut.
_LONG, _HUGE = 2**20, 2**26

Slotted = tuple[Tensor, int]


def powers(batch: Batch, order: float, foreach: bool) -> Iterator[tuple[Tensor, list[int]]]:
    """Vectors of powers, each with the slots of its entries. One tensor may give several."""
    wide = _devices.widest(batch.device)
    tensors = list(zip(batch.tensors, batch.slots, strict=True))
    singles: list[Slotted] = []
    if not batch.simple:
        singles = [(_unusual_power(t, order, wide), slot) for t, slot in tensors if _is_unusual(t)]
        tensors = [(t, slot) for t, slot in tensors if not _is_unusual(t)]

    lists: Iterable[list[Slotted]]
    if _devices.is_host(batch.device):
        limit = _SHORT_SQUARES if order == 2 else _SHORT
        singles += [(long_power(t, order), slot) for t, slot in tensors if t.numel() > limit]
        short = [pair for pair in tensors if pair[0].numel() <= limit]
        packs = foreach and batch.simple and not batch.labelled
        lists, dtype = _packed(short) if packs else [short], wide
    elif order in _FUSED_ORDERS:
        lists = _fusable_lists(tensors, batch.simple)
        dtype = torch.promote_types(batch.dtype, torch.float32)
    else:  # float32 would overflow or underflow, and torch copies each tensor to widen it
        lists = [[(block, slot) for t, slot in tensors for block in blocks(t, _BLOCK)]]
        dtype = wide

    for pairs in filter(None, lists):
        members = [tensor for tensor, _ in pairs]
        if foreach:
            norms = _private.foreach_norm(members, order, dtype)
        else:
            norms = [vector_norm(tensor, order, dtype=dtype) for tensor in members]
        yield _raised(torch.stack(tuple(norms)).to(wide), order), [slot for _, slot in pairs]
    if singles:
        yield torch.stack([power for power, _ in singles]), [slot for _, slot in singles]


def combined(entries: Tensor, order: float) -> Tensor:
    return entries.amax() if order == math.inf else entries.sum()


def plain_norm(tensor: Tensor, order: float, wide: torch.dtype) -> Tensor:
    """The norm by the tensor's own operators, as a plain tensor."""
    norm = vector_norm(tensor, order, dtype=wide.to_complex() if tensor.is_complex() else wide)
    if type(norm) in _private.PLAIN_TYPES:
        return norm
    plain = torch.empty((), dtype=wide, device=tensor.device)
    if _devices.is_host(tensor.device):
        return plain.fill_(norm.item())
    plain.copy_(norm)
    return plain


def _raised(norms: Tensor, order: float) -> Tensor:
    return norms if order in (1.0, math.inf) else norms.pow_(order)


def _packed(short: list[Slotted]) -> Iterator[list[Slotted]]:
    """Copy tiny tensors together, a pack at a time. On the CPU that beats a norm of each."""
    tiny = [tensor for tensor, _ in short if tensor.numel() <= _SHORT]
    if len(tiny) < len(short):
        yield [pair for pair in short if pair[0].numel() > _SHORT]
    count = _SHORT_SQUARES // max(map(Tensor.numel, tiny), default=1)
    for start in range(0, len(tiny), count):
        yield [(_private.flattened(tiny[start : start + count]), 0)]


def _fusable_lists(tensors: Sequence[Slotted], simple: bool) -> list[list[Slotted]]:
    short, long, gapped = [], [], []
    for tensor, slot in tensors:
        if not (simple or is_dense(tensor)):  # one of these would unfuse its whole list
            gapped += [(block, slot) for block in blocks(tensor, _BLOCK)]
        elif tensor.numel() <= _LONG:
            short.append((tensor, slot))
        else:
            long += [(block, slot) for block in blocks(tensor, _HUGE)]
    return [short, long, gapped]


def _is_unusual(tensor: Tensor) -> bool:
    return tensor.is_complex() or not is_ordinary(tensor)


def _unusual_power(tensor: Tensor, order: float, wide: torch.dtype) -> Tensor:
    if tensor.is_sparse:  # repeated indices add up, and must not round as they do
        tensor = tensor.to(wide.to_complex() if tensor.is_complex() else wide).coalesce()
    if tensor.layout is not torch.strided:
        tensor = tensor.values()
    if not tensor.numel():
        return torch.zeros((), dtype=wide, device=tensor.device)
    if is_ordinary(tensor):
        return _wide_power(tensor, order, wide)
    return _raised(plain_norm(tensor, order, wide), order)


def _wide_power(tensor: Tensor, order: float, wide: torch.dtype) -> Tensor:
    dtype = wide.to_complex() if tensor.is_complex() else wide
    parts = [combined(_raised(b.to(dtype).abs(), order), order) for b in blocks(tensor, _BLOCK)]
    return combined(torch.stack(parts), order)
