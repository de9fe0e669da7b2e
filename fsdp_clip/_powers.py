"""The local math: each tensor's sum of |x| ** order, or its largest |x| for order inf.

Results are float64, or float32 on a device without it. Temporaries never exceed a block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import compress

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
    device, wide = batch.device, _devices.widest(batch.device)
    on_host, singles = _devices.is_host(device), []
    if on_host and foreach and batch.simple and not batch.labelled:
        ordinary = [(tensor, 0) for tensor in _packed(batch.tensors)]
    else:
        ordinary = list(zip(batch.tensors, batch.slots, strict=True))
    if not batch.simple:
        usual = [is_ordinary(t) and not batch.dtype.is_complex for t, _ in ordinary]
        unusual = [pair for pair, is_usual in zip(ordinary, usual, strict=True) if not is_usual]
        singles = [(_unusual_power(tensor, order, wide), slot) for tensor, slot in unusual]
        ordinary = list(compress(ordinary, usual))

    if on_host:
        limit = _SHORT_SQUARES if order == 2 else _SHORT
        lists = [[pair for pair in ordinary if pair[0].numel() <= limit]]
        singles += [(long_power(t, order), slot) for t, slot in ordinary if t.numel() > limit]
        dtype = wide
    elif order in _FUSED_ORDERS:
        lists = _fusable_lists(ordinary, batch.simple)
        dtype = torch.promote_types(batch.dtype, torch.float32)
    else:  # float32 would overflow or underflow, and torch copies each tensor to widen it
        lists = [[(block, slot) for t, slot in ordinary for block in blocks(t, _BLOCK)]]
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


def _packed(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tiny tensors together, which on the CPU costs less than a norm of each."""
    tiny: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        (tiny if tensor.numel() <= _SHORT else others).append(tensor)
    if len(tiny) < 2:
        return tensors
    count = _BLOCK // max(map(Tensor.numel, tiny))
    return others + [_private.flattened(tiny[i : i + count]) for i in range(0, len(tiny), count)]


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


def _unusual_power(tensor: Tensor, order: float, wide: torch.dtype) -> Tensor:
    """For complex and sparse tensors, and subclasses."""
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
