"""What the functions do with the gradients once they have them, eagerly or inside a graph."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base import devices
from .._base.arguments import only_measures
from .._engine import scale
from .._engine.measure import measure
from .._engine.shards import Shards


def total_norm(
    shards: Shards, order: float, error_if_nonfinite: bool
) -> tuple[float | Tensor, Tensor]:
    """The norm in full precision, and as the caller gets it."""
    norms = measure(shards, order)
    # A few operators on tensors take longer than all the arithmetic for a small model.
    norm = norms.values.tolist()[0] if devices.is_host(shards.device) else norms.values[0]
    if error_if_nonfinite and not float(norm) <= norms.largest:
        raise RuntimeError(  # torch's message, which callers match on
            f"The total norm of order {order} for gradients from `parameters` is non-finite, "
            "so it cannot be clipped. To disable this error and scale the gradients by the "
            "non-finite norm anyway, set `error_if_nonfinite=False`"
        )
    if isinstance(norm, Tensor):
        return norm, norm.to(norms.dtype, copy=True)
    return norm, torch.tensor(norm, dtype=norms.dtype, device=devices.CPU)


def clip_(shards: Shards, limit: float | Tensor, norm: float | Tensor) -> None:
    if not only_measures(limit):
        wide = norm.to(devices.widest(norm.device)) if isinstance(norm, Tensor) else norm
        scale.scale_(shards.batches, scale.coefficient(limit, wide))


def clamp_(shards: Shards, bound: float) -> None:
    if any(dtype.is_complex for _, dtype in shards.batches.kinds):
        raise ValueError("Complex gradients have no order to clamp by. Use clip_grad_norm_.")
    if bound < math.inf:
        scale.clamp_(shards, bound)
