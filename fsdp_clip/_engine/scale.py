"""The second half of a call: change the gradients in place, each element once."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _kernels
from .._base import devices
from .._base.devices import move
from .._kernels import foreach
from .._kernels.batch import Batch, Form
from .._torch.tensors import foreach_clamp_, foreach_unscale_
from . import partial
from .batches import Batches
from .shards import Shards
from .sharing import separate

EPSILON = 1e-6


def coefficient(max_norm: float | Tensor, norm: float | Tensor) -> Tensor:
    """torch's min(1, max_norm / (norm + 1e-6)). It is never negative, and NaN stays NaN."""
    if not isinstance(norm, Tensor):
        ratio = min(float(max_norm) / (norm + EPSILON), 1)  # `min` keeps a NaN that comes first
        return torch.scalar_tensor(ratio, dtype=torch.float64, device=devices.CPU)
    if isinstance(max_norm, Tensor):
        max_norm = move(max_norm, norm.device)
    return torch.div(max_norm, norm + EPSILON).clamp_(0, 1)


def scale_(batches: Batches, scale: Tensor) -> None:
    """Multiply by a 0-dim `scale`, or by one for each slot."""
    if not batches.apart and devices.is_host(scale.device) and bool((scale == 1).all()):
        return
    moved = {scale.device: scale}

    def multiply(batch: Batch) -> None:
        if batch.device not in moved:
            moved[batch.device] = move(scale, batch.device)
        _kernels.scale_(batch, moved[batch.device])

    _update(batches, multiply, by_slot=scale.ndim > 0)


def scale_groups_(gradients: Shards, scales: Tensor) -> None:
    """Multiply each group by its own scale, and leave alone what is in none."""
    groups, device = gradients.plan.slots.groups, scales.device
    index = devices.kept((scale_groups_, groups), device, lambda: devices.upload(groups, device))
    scale_(gradients.batches, torch.nn.functional.pad(scales, (0, 1), value=1).take(index))


def unscale_(batches: Batches, loss_scale: Tensor) -> None:
    """Divide by a GradScaler's scale, whose inverse float16 may be unable to hold."""
    inverse = loss_scale.reciprocal()

    def multiply(batch: Batch) -> None:
        factor = move(inverse, batch.device)
        if batch.dtype == torch.float16:
            foreach_unscale_(
                foreach.cut(batch.tensors) if batch.form is Form.DENSE else batch.tensors, factor
            )
        else:
            _kernels.scale_(batch, factor)

    _update(batches, multiply, by_slot=False)


def clamp_(gradients: Shards, bound: float) -> None:
    """Clamp to [-bound, bound]. Partial and sparse gradients are summed first."""

    def clamp(batch: Batch) -> None:
        limit = min(bound, torch.finfo(batch.dtype).max)
        if batch.foreach and batch.form is Form.DENSE:
            foreach_clamp_(foreach.cut(batch.tensors), limit)
        else:
            for tensor in batch.tensors:
                tensor.clamp_(-limit, limit)

    batches = gradients.batches
    if gradients.plan.has_partial:
        terms = partial.terms_of(gradients)
        wholes = partial.completed(terms)
        for (term, layout), value in zip(terms, wholes, strict=True):
            partial.store(term, layout, value.clamp_(-bound, bound))
        batches = gradients.batches_of([not each for each in gradients.are_partial()])
    for tensor in (t for batch in batches.items if batch.form is Form.OTHER for t in batch.tensors):
        if tensor.is_sparse and not tensor.is_coalesced():
            tensor.copy_(tensor.coalesce())
    _update(batches, clamp, by_slot=False)


def _update(batches: Batches, change: Callable[[Batch], None], by_slot: bool) -> None:
    """Call `change` on as few batches as can be, none of which overlap."""
    items, write_back = (batches.items, None) if batches.apart else separate(batches.items, by_slot)
    merged: dict[tuple[object, ...], Batch] = {}
    for batch in items:
        if (other := merged.get(key := batch[:4])) is not None:
            batch = other._replace(
                tensors=other.tensors + batch.tensors, slots=other.slots + batch.slots
            )
        merged[key] = batch
    for batch in merged.values():
        change(batch)
    if write_back:
        write_back()
