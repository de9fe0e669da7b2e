"""The second half of a call: change the gradients in place, each element once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .. import _kernels
from .._base import devices
from .._base.arguments import only_measures
from .._base.devices import move
from .._kernels import foreach
from .._kernels.batch import Batch, Form
from .._torch.tensors import foreach_clamp_, foreach_unscale_
from . import partial
from .batches import Batches
from .gradients import Gradients
from .sharing import separate

EPSILON = 1e-6


def clip_(gradients: Gradients, max_norm: float | Tensor, norm: float | Tensor) -> None:
    if only_measures(max_norm):
        return
    if isinstance(norm, Tensor):
        norm = norm.to(devices.widest(norm.device))
    scale_(gradients.batches, coefficient(max_norm, norm))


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
    if devices.is_host(scale.device) and scale.ndim == 0 and scale.item() == 1:
        return
    moved = {scale.device: scale}

    def multiply(batch: Batch) -> None:
        if batch.device not in moved:
            moved[batch.device] = move(scale, batch.device)
        _kernels.scale_(batch, moved[batch.device])

    _update(batches, multiply, by_slot=scale.ndim > 0)


def scale_groups_(gradients: Gradients, scales: Tensor) -> None:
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
            tensors = foreach.cut(batch.tensors) if batch.form is Form.DENSE else batch.tensors
            foreach_unscale_(tensors, factor)
        else:
            _kernels.scale_(batch, factor)

    _update(batches, multiply, by_slot=False)


def clamp_(gradients: Gradients, bound: float) -> None:
    """Clamp to [-bound, bound]. Partial and sparse gradients are summed first."""
    if any(dtype.is_complex for dtype in gradients.batches.dtypes):
        raise ValueError("Complex gradients have no order to clamp by. Use clip_grad_norm_.")
    if bound == math.inf:
        return

    def clamp(batch: Batch) -> None:
        limit = min(bound, torch.finfo(batch.dtype).max)
        if batch.foreach and batch.form is Form.DENSE:
            foreach_clamp_(foreach.cut(batch.tensors), limit)
        else:
            for tensor in batch.tensors:
                tensor.clamp_(-limit, limit)

    batches = gradients.batches
    if gradients.plan.has_partial:
        terms = list(partial.terms_among(gradients.plan.sections, gradients.tensors).values())
        for (term, layout), value in zip(terms, partial.completed(terms), strict=True):
            partial.store(term, layout, value.clamp_(-bound, bound))
        batches = gradients.batches_of(
            [not p.gradient_layout.partial for p in gradients.plan.pieces]
        )
    for tensor in (t for batch in batches.items if batch.form is Form.OTHER for t in batch.tensors):
        if tensor.is_sparse and not tensor.is_coalesced():
            tensor.copy_(tensor.coalesce())
    _update(batches, clamp, by_slot=False)


def _update(batches: Batches, change: Callable[[Batch], None], by_slot: bool) -> None:
    """Call `change` on as few batches as can be, none of which overlap."""
    if batches.are_apart():
        for batch in _merged(batches.items):
            change(batch)
    else:
        items, write_back = separate(batches.items, by_slot)
        for batch in items:
            change(batch)
        write_back()


def _merged(batches: list[Batch]) -> Iterable[Batch]:
    """Layouts do not matter to a change, so batches that differ in nothing else become one."""
    merged: dict[object, Batch] = {}
    for batch in batches:
        if (other := merged.get(batch.kind)) is not None:
            tensors, slots = other.tensors + batch.tensors, other.slots + batch.slots
            batch = other._replace(tensors=tensors, slots=slots)
        merged[batch.kind] = batch
    return merged.values()
