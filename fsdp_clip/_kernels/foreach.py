"""torch's foreach operators, which an accelerator fuses into a few launches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._base.devices import CPU
from .._torch.tensors import foreach_mul_, foreach_norm
from .batch import Batch, Form
from .fold import fold
from .memory import BLOCK, blocks

_FUSED_ORDERS = (1.0, 2.0, math.inf)
# A fused norm's scratch is the number of tensors times the chunks of the largest. So long
# tensors get a call of their own, and huge ones are cut.
_LONG, _HUGE = 2**20, 2**26
# Before torch 2.9, the fused multiply overflows its offsets at 2^31 elements.
_LONGEST = 2**30
_WIDENED = {torch.complex32: torch.complex64}


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return _WIDENED.get(dtype, dtype if dtype.itemsize >= 4 else torch.float32)


def powers(batch: Batch, order: float, out: Tensor) -> None:
    # For other orders float32 would overflow or underflow, and torch copies a tensor to widen it.
    fused = order in _FUSED_ORDERS
    dtype = at_least_float32(batch.dtype) if fused else out.dtype
    size = _HUGE if fused and batch.form is Form.DENSE else BLOCK
    short: tuple[list[Tensor], list[int]] = batch.tensors, batch.slots
    long: tuple[list[Tensor], list[int]] = [], []
    if max(map(Tensor.numel, batch.tensors)) > min(size, _LONG):
        short = [], []
        for tensor, slot in zip(batch.tensors, batch.slots, strict=True):
            tensors, slots = long if tensor.numel() > _LONG else short
            tensors.extend(blocks(tensor, size))
            slots.extend([slot] * (len(tensors) - len(slots)))
    found = [
        n for each, _ in (short, long) if each for n in norms(each, order, dtype, batch.foreach)
    ]
    powers_from(found, short[1] + long[1], order, out)


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype, foreach: bool) -> list[Tensor]:
    if foreach:
        return list(foreach_norm(tensors, ord=order, dtype=dtype))
    return [vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def powers_from(found: list[Tensor], slots: Sequence[int], order: float, out: Tensor) -> None:
    """Turn the 0-dim norms of single tensors into the powers of their slots."""
    exponent = 1 if order == math.inf else order
    if out.ndim:
        fold(torch.stack(found).to(out.dtype).pow_(exponent), slots, order == math.inf, out)
    elif len(found) == 1 and found[0].dtype is out.dtype:
        torch.pow(found[0], exponent, out=out)
    else:
        torch.pow(vector_norm(torch.stack(found), order, dtype=out.dtype), exponent, out=out)


def scale_(batch: Batch, scales: Tensor) -> None:
    # The fused kernel wants the list's dtype. The CPU's takes float32 without rounding it.
    dtype = at_least_float32(batch.dtype) if batch.device == CPU else batch.dtype
    if scales.dtype is not dtype:
        scales = scales.to(dtype)
    fused = batch.foreach and batch.form is not Form.GAPPED
    if scales.ndim == 0:
        multiply_(batch.tensors, scales, fused)
    else:
        for slot, tensors in batch.by_slot().items():
            multiply_(tensors, scales[slot], fused)


def multiply_(tensors: list[Tensor], factor: Tensor, fused: bool) -> None:
    if not fused:
        for tensor in tensors:
            tensor.mul_(factor)
    elif factor.is_cpu or max(map(Tensor.numel, tensors)) <= _LONGEST:
        foreach_mul_(tensors, factor)
    else:
        foreach_mul_(cut(tensors), factor)


def cut(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [block for tensor in tensors for block in blocks(tensor, _LONGEST)]
