"""Complex and sparse tensors and subclasses, one at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._base import devices
from .._torch.tensors import PLAIN_TYPES
from . import foreach
from .batch import Batch
from .memory import BLOCK, blocks, is_dense, is_ordinary


def powers(batch: Batch, order: float, out: Tensor) -> None:
    found = [_norm(tensor, order, out.dtype) for tensor in batch.tensors]
    foreach.powers_from(found, batch.slots, order, out)


def scale_(batch: Batch, scales: Tensor) -> None:
    if scales.ndim == 0 and devices.is_host(scales.device) and scales.item() == 1:
        return
    fusable = all(is_ordinary(tensor) and is_dense(tensor) for tensor in batch.tensors)
    foreach.scale_(batch._replace(foreach=batch.foreach and fusable), scales)


def plain_norm(tensor: Tensor, order: float, wide: torch.dtype) -> Tensor:
    """The norm by the tensor's own operators, as a plain tensor."""
    norm = vector_norm(tensor, order, dtype=wide.to_complex() if tensor.is_complex() else wide)
    if type(norm) in PLAIN_TYPES:
        return norm
    plain = torch.empty((), dtype=wide, device=tensor.device)
    if devices.is_host(tensor.device):
        return plain.fill_(norm.item())
    plain.copy_(norm)
    return plain


def _norm(tensor: Tensor, order: float, wide: torch.dtype) -> Tensor:
    if tensor.is_sparse:  # repeated indices add up, and must not round as they do
        tensor = tensor.to(wide.to_complex() if tensor.is_complex() else wide).coalesce()
    if tensor.layout is not torch.strided:
        tensor = tensor.values()
    if not tensor.numel():
        return torch.zeros((), dtype=wide, device=tensor.device)
    if not is_ordinary(tensor):
        return plain_norm(tensor, order, wide)
    parts = torch.stack([plain_norm(block, order, wide) for block in blocks(tensor, BLOCK)])
    return parts.amax() if order == math.inf else vector_norm(parts, order)
