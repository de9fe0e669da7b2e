"""The weights, to measure or compare. Quantised storage has no norm, and is left out."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from .._base import devices
from .._kernels.general import plain_norm
from .._kernels.memory import is_freed, is_ordinary
from .._torch.tensors import PLAIN_TYPES


def measurable(shard: Tensor, order: float) -> Tensor | None:
    """This rank's part of a weight, or a tensor that has the same norm, or None."""
    if shard.is_meta or getattr(shard, "quant_state", None) is not None:
        return None
    is_number = shard.is_floating_point() or shard.is_complex()
    if not is_number or shard.itemsize == 1:  # 8-bit floats have their scales elsewhere
        return None
    if type(shard) in PLAIN_TYPES:
        return None if is_ordinary(shard) and is_freed(shard) else shard
    # A subclass may lack an operator, as NF4 does, and says so in any way that it likes.
    with contextlib.suppress(Exception):
        if order <= 0:
            torch.linalg.vector_norm(shard, order)
            return shard
        return plain_norm(shard, order, devices.widest(shard.device))[None]
    return None
