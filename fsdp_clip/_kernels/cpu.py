"""Real tensors on the CPU, where torch's own norms are either slow or inexact.

Its kernels add up in one float32 accumulator a lane: after 64M elements the 2-norm is 0.6% off
and the 1-norm 29%. Asked for a wider dtype, they copy the whole tensor first.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator
from itertools import compress

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._torch.tensors import flattened, foreach_mul_, foreach_norm, row_moments
from . import foreach
from .batch import Batch, Form
from .memory import BLOCK, blocks, is_dense

# Squares are added in float32 along short rows, and the rows in float64. 256 additions to a lane
# keep the norm within 7.6e-6. The 16-bit kernel costs more for each row, so it goes that far.
_ROW = 512
_ROW_16_BIT = 256 * (8 if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 4)
_SPAN = 2**25  # elements to an operator when it reads in place, which bounds the rows' results
# Up to these sizes one foreach call in float64 is faster than a few operators for each tensor.
_SHORT_SQUARES, _SHORT = 2**15, 2**11
_PACK = 2**16  # elements of tiny tensors to copy together


def powers(batch: Batch, order: float, out: Tensor) -> None:
    tensors, slots, sizes = batch.tensors, batch.slots, list(map(Tensor.numel, batch.tensors))
    found: list[Tensor] = []
    if max(sizes) > (limit := _SHORT_SQUARES if order == 2 else _SHORT):
        short, long = [size <= limit for size in sizes], [size > limit for size in sizes]
        found = _long_norms(list(compress(tensors, long)), order)
        slots = [*compress(slots, long), *compress(slots, short)]
        tensors, sizes = list(compress(tensors, short)), list(compress(sizes, short))
    if out.ndim == 0 and batch.foreach and batch.form is Form.DENSE:
        for pack in _packs(tensors, sizes):
            found += foreach_norm(pack, ord=order, dtype=torch.float64)
    elif tensors:
        found += foreach.norms(tensors, order, torch.float64, batch.foreach)
    foreach.powers_from(found, slots, order, out)


def scale_(batch: Batch, scales: Tensor) -> None:
    """Reading a scale is free here, so a scale of 1 saves the write."""
    if scales.ndim == 0:
        if scales.item() == 1:
            return
        if scales.dtype is batch.dtype and batch.foreach and batch.form is Form.DENSE:
            foreach_mul_(batch.tensors, scales)
        else:
            foreach.scale_(batch, scales)
        return
    factors = list(map(scales.tolist().__getitem__, batch.slots))
    changed = [factor != 1 for factor in factors]
    tensors = list(compress(batch.tensors, changed))
    # torch rounds a Python number to the tensor's dtype, which would bias 16-bit gradients.
    if tensors and batch.foreach and batch.form is Form.DENSE and batch.dtype.itemsize >= 4:
        foreach_mul_(tensors, list(compress(factors, changed)))
    else:
        slots = list(compress(batch.slots, changed))
        foreach.scale_(batch._replace(tensors=tensors, slots=slots), scales)


def _packs(tensors: list[Tensor], sizes: list[int]) -> Iterator[list[Tensor]]:
    """Copy tiny tensors together, a pack at a time. That beats taking the norm of each."""
    if max(sizes, default=0) > _SHORT:
        yield [tensor for tensor in tensors if tensor.numel() > _SHORT]
        tensors = [tensor for tensor in tensors if tensor.numel() <= _SHORT]
        sizes = [size for size in sizes if size <= _SHORT]
    if tensors:
        count = len(tensors) if sum(sizes) <= _PACK else _PACK // max(sizes)
        for start in range(0, len(tensors), count):
            yield [flattened(tensors[start : start + count])]


def _long_norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    """The norm of each, as a 0-dim float64 tensor."""
    if order == math.inf:
        return list(map(_largest, tensors))
    if order not in (1.0, 2.0) or tensors[0].dtype == torch.float64:
        return [_norm_in_float64(tensor, order) for tensor in tensors]
    found = list(map(_two_norm if order == 2 else _one_norm, tensors))
    return [
        norm if math.isfinite(value) else _norm_in_float64(tensor, order)  # float32 may overflow
        for tensor, norm, value in zip(tensors, found, torch.stack(found).tolist(), strict=True)
    ]


def _largest(tensor: Tensor) -> Tensor:
    """aminmax reads ten times as fast as the inf norm."""
    ends = [end for block in _flat_blocks(tensor) for end in block.aminmax()]
    return torch.stack(ends).abs_().amax().double()


def _norm_in_float64(tensor: Tensor, order: float) -> Tensor:
    parts = [copy.abs_().pow_(order).sum() for copy in _copies(tensor, torch.float64)]
    return torch.stack(parts).sum().pow_(1 / order)


def _one_norm(tensor: Tensor) -> Tensor:
    """Unlike torch's 1-norm, `sum` adds pairwise."""
    parts = [copy.abs_().sum() for copy in _copies(tensor, torch.float32)]
    return torch.stack(parts).sum(dtype=torch.float64)


def _two_norm(tensor: Tensor) -> Tensor:
    parts = [part for block in _flat_blocks(tensor) for part in _row_wise(block)]
    return parts[0] if len(parts) == 1 else vector_norm(torch.stack(parts))


def _row_wise(flat: Tensor) -> Iterator[Tensor]:
    """The 2-norm of the whole rows of `flat`, and of what is left over."""
    length, is_float32 = flat.numel(), flat.dtype == torch.float32
    # Each operator is slow after a long read, so a row that leaves nothing over is worth finding.
    row = _row_for(length) if is_float32 else _ROW_16_BIT
    if rest := length % row:
        yield vector_norm(flat[-rest:], dtype=torch.float64)
        flat = flat[:-rest]
    rows = flat.view(-1, row)
    if is_float32:
        yield vector_norm(vector_norm(rows, dim=1), dtype=torch.float64)
    elif length >= row:  # the norm of 16-bit rows would come back rounded to 16 bits
        mean, variance = row_moments(rows)
        yield variance.addcmul_(mean, mean).sum(dtype=torch.float64).mul_(row).sqrt_()


@functools.lru_cache(maxsize=1024)
def _row_for(length: int) -> int:
    return next((row for row in range(_ROW, _ROW // 2, -8) if length % row == 0), _ROW)


def _flat_blocks(tensor: Tensor) -> Iterator[Tensor]:
    if is_dense(tensor):
        return (block.view(-1) for block in blocks(tensor, _SPAN))
    return _copies(tensor, tensor.dtype)


def _copies(tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Each block in turn, flat, in memory that the next one overwrites."""
    scratch = _scratch(threading.get_ident()).view(dtype)
    for block in blocks(tensor, BLOCK):
        copy = scratch[: block.numel()]
        copy.view(block.shape).copy_(block)
        yield copy


@functools.lru_cache(maxsize=4)
def _scratch(thread: int) -> Tensor:
    """Kept, because fresh memory of this size can cost ten times the math in page faults."""
    with torch.inference_mode(False):
        return torch.empty(BLOCK, dtype=torch.float64, device="cpu")
