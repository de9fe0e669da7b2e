"""The second half of the engine: change the gradients in place, each element once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from . import _devices, _partial, _private
from ._devices import move
from ._memory import is_dense, is_ordinary, without_overlap
from ._runs import Batch, Runs

EPSILON = 1e-6


def coefficient(max_norm: float | Tensor, norm: Tensor) -> Tensor:
    """torch's min(1, max_norm / (norm + 1e-6)). It is never negative, and NaN stays NaN."""
    if isinstance(max_norm, Tensor):
        max_norm = move(max_norm, norm.device)
    return (norm + EPSILON).reciprocal_().mul_(max_norm).clamp_(0, 1)


def scale_(runs: Runs, factor: Tensor, foreach: bool | None = None) -> None:
    """Multiply by the 0-dim `factor`, which an accelerator rounds to each gradient's dtype."""
    if _devices.is_host(factor.device) and factor.item() == 1:
        return
    factors = {factor.device: factor}

    def multiply(tensors: list[Tensor], fused: bool) -> None:
        device, dtype = tensors[0].device, tensors[0].dtype
        if device not in factors:
            factors[device] = move(factor, device)
        # The fused kernel wants the list's dtype. The CPU's takes float32 without rounding it.
        if device == _devices.CPU:
            dtype = torch.promote_types(dtype, torch.float32)
        rounded = factors[device].to(dtype)
        if fused:
            _private.foreach_mul_(tensors, rounded)
        else:
            for tensor in tensors:
                tensor.mul_(rounded)

    _update(runs, multiply, foreach)


def unscale_(runs: Runs, loss_scale: Tensor) -> None:
    """Divide by a GradScaler's scale, whose inverse float16 may be unable to hold."""
    inverse = loss_scale.reciprocal()

    def multiply(tensors: list[Tensor], fused: bool) -> None:
        _private.foreach_unscale_(tensors, move(inverse, tensors[0].device))

    halves, others = _split(runs, lambda batch: batch.dtype == torch.float16)
    _update(halves, multiply, None)
    scale_(others, inverse)


def clamp_(runs: Runs, bound: float, foreach: bool | None) -> None:
    """Clamp to [-bound, bound]. Partial and sparse gradients are summed first."""

    def clamp(tensors: list[Tensor], fused: bool) -> None:
        limit = min(bound, torch.finfo(tensors[0].dtype).max)
        if fused:
            _private.foreach_clamp_(tensors, limit)
        else:
            for tensor in tensors:
                tensor.clamp_(-limit, limit)

    partial, others = _split(runs, lambda batch: bool(batch.layout.partial))
    terms = _partial.terms_of(partial.batches)
    for (term, layout), value in zip(terms, _partial.completed(terms), strict=True):
        _partial.store(term, layout, value.clamp_(-bound, bound))
    for tensor in (t for batch in others.batches if not batch.simple for t in batch.tensors):
        if tensor.is_sparse and not tensor.is_coalesced():
            tensor.copy_(tensor.coalesce())
    _update(others, clamp, foreach)


def _split(runs: Runs, chosen: Callable[[Batch], bool]) -> tuple[Runs, Runs]:
    rest = [batch for batch in runs.batches if not chosen(batch)]
    return Runs(list(filter(chosen, runs.batches)), runs.tidy), Runs(rest, runs.tidy)


def _update(runs: Runs, change: Callable[[list[Tensor], bool], None], foreach: bool | None) -> None:
    """Call `change` on lists of one device and dtype, telling it whether foreach may be used."""
    lists: dict[tuple[torch.device, torch.dtype, bool], list[Tensor]] = {}
    entangled: list[Tensor] = []
    if runs.tidy:
        for batch in (batch for batch in runs.batches if batch.tensors):
            lists.setdefault((batch.device, batch.dtype, True), []).extend(batch.tensors)
    else:
        apart, entangled = _each_element_once(t for batch in runs.batches for t in batch.tensors)
        # Changed in copies taken now and written back last, these may overlap anything.
        copies = [tensor.clone() for tensor in entangled]
        for tensor in (*apart, *copies):
            fusable = is_ordinary(tensor) and is_dense(tensor)
            lists.setdefault((tensor.device, tensor.dtype, fusable), []).append(tensor)
    for (device, _, fusable), tensors in lists.items():
        change(tensors, fusable and foreach is not False and _private.supports_foreach(device))
    for index, tensor in enumerate(entangled):
        tensor.copy_(copies[index])


def _each_element_once(gradients: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """`without_overlap`, for gradients of any kind."""
    ordinary, subclasses = [], {}
    for tensor in gradients:
        if tensor.layout is not torch.strided:
            tensor = _private.stored_values(tensor)
        if not is_ordinary(tensor):
            subclasses[id(tensor)] = tensor
        elif tensor.numel():
            # foreach cannot write through a lazy conjugate, and a real factor is blind to one.
            ordinary.append(tensor.conj() if tensor.is_conj() else tensor)
    apart, entangled = without_overlap(ordinary)
    return [*apart, *subclasses.values()], entangled
