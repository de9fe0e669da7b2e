"""The second half of a call: change the gradients in place, each element once."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._base import devices
from .._base.arguments import only_measures
from .._base.devices import move
from .._kernels import foreach
from .._kernels.batch import Batch, Form
from .._torch.tensors import foreach_clamp_, foreach_unscale_
from . import partial
from .batches import Batches
from .buffer import Slots
from .gradients import Gradients
from .sharing import separated

EPSILON = 1e-6


def clip_(gradients: Gradients, max_norm: float | Tensor, norm: float | Tensor) -> None:
    if only_measures(max_norm):
        if gradients.factors:
            scale_(gradients.batches, gradients.products)
        return
    if isinstance(norm, Tensor):
        scale = coefficient(max_norm, norm.to(devices.widest(norm.device)))
    else:
        ratio = min(float(max_norm) / (norm + EPSILON), 1)  # `min` keeps a NaN that comes first
        dtype = torch.float64 if gradients.is_double else torch.float32
        scale = torch.scalar_tensor(ratio, dtype=dtype, device=devices.CPU)
    scale_(gradients.batches, scale * gradients.products if gradients.factors else scale)


def coefficient(max_norm: float | Tensor, norm: Tensor) -> Tensor:
    """torch's min(1, max_norm / (norm + 1e-6)). It is never negative, and NaN stays NaN."""
    if isinstance(max_norm, Tensor):
        max_norm = move(max_norm, norm.device)
    return torch.div(max_norm, norm + EPSILON).clamp_(0, 1)


def scale_(batches: Batches, scales: Tensor) -> None:
    """Multiply by a 0-dim `scales`, or by one for each slot."""
    # A kernel passes over a scale of 1, but gradients that overlap would first be copied.
    if not batches.are_apart and devices.is_host(scales.device) and bool((scales == 1).all()):
        return
    by_device = {scales.device: scales}
    for batch in _each_element_once(batches, by_slot=scales.ndim > 0):
        if batch.device not in by_device:
            by_device[batch.device] = move(scales, batch.device)
        batch.kernel.scale_(batch, by_device[batch.device])


def scale_groups_(gradients: Gradients, scales: Tensor) -> None:
    """Multiply each group by its own scale, or all by a 0-dim one, and by their factors.

    A factor that is not finite has made the step a skipped one, and would only spoil its gradients.
    """
    if scales.ndim:
        groups, device = gradients.plan.slots.groups, scales.device
        index = devices.kept((Slots, groups), device, lambda: devices.upload(groups, device))
        scales = torch.nn.functional.pad(scales, (0, 1), value=1).take(index)
    if gradients.factors:
        scales = scales * gradients.products.nan_to_num(1, 1, 1)
    scale_(gradients.batches, scales)


def unscale_(batches: Batches, loss_scale: Tensor) -> None:
    """Divide by a GradScaler's scale, whose inverse float16 may be unable to hold."""
    inverse = loss_scale.reciprocal()
    for batch in _each_element_once(batches, by_slot=False):
        factor = move(inverse, batch.device)
        if batch.dtype == torch.float16:
            tensors = foreach.cut(batch.tensors) if batch.form is Form.DENSE else batch.tensors
            foreach_unscale_(tensors, factor)
        else:
            batch.kernel.scale_(batch, factor)


def clamp_(gradients: Gradients, bound: float) -> None:
    """Clamp to [-bound, bound]. Partial and sparse gradients are summed first."""
    if any(dtype.is_complex for dtype in gradients.batches.dtypes):
        raise ValueError("Complex gradients have no order to clamp by. Use clip_grad_norm_.")
    if bound == math.inf:
        return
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
    for batch in _each_element_once(batches, by_slot=False):
        limit = min(bound, torch.finfo(batch.dtype).max)
        if batch.foreach and batch.form is Form.DENSE:
            foreach_clamp_(foreach.cut(batch.tensors), limit)
        else:
            for tensor in batch.tensors:
                tensor.clamp_(-limit, limit)


def _each_element_once(batches: Batches, by_slot: bool) -> Iterable[Batch]:
    """As few batches as can be, none of which overlap. Change each before asking for the next."""
    if not batches.are_apart:
        return separated(batches.items, by_slot)
    return batches.items if len(batches.items) == 1 else _merged(batches.items)


def _merged(batches: list[Batch]) -> Iterable[Batch]:
    """Layouts do not matter to a change, so batches that differ in nothing else become one."""
    merged: dict[object, Batch] = {}
    for batch in batches:
        if (other := merged.get(batch.kind)) is not None:
            tensors, slots = other.tensors + batch.tensors, other.slots + batch.slots
            batch = other._replace(tensors=tensors, slots=slots)
        merged[batch.kind] = batch
    return merged.values()
