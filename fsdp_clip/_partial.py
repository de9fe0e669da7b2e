"""Partial gradients: each rank holds a term, and only the whole sum has a norm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from . import _collectives, _devices
from ._layout import Axis, Layout
from ._runs import Batch


def terms_of(batches: Sequence[Batch]) -> list[tuple[Tensor, Layout]]:
    return [(t, batch.layout) for batch in batches if batch.layout.partial for t in batch.tensors]


def completed(terms: Sequence[tuple[Tensor, Layout]]) -> list[Tensor]:
    """Reduced copies of `terms`, by one all-reduce for each axis, dtype and operation.

    The copies are float64: terms that cancel leave little of a narrower sum.
    """
    values = [_widened(term) for term, _ in terms]
    rounds: dict[tuple[Axis, str, torch.dtype], list[int]] = {}
    for index, (term, layout) in enumerate(terms):
        for axis, operation in layout.partial:
            rounds.setdefault((axis, operation, term.dtype), []).append(index)
    for (axis, operation, _), indices in rounds.items():
        home = values[indices[0]].device
        flat = torch.cat([_devices.move(values[index], home).flatten() for index in indices])
        parts = _collectives.reduce_terms(flat, axis, operation).split(
            [values[index].numel() for index in indices]
        )
        for index, part in zip(indices, parts, strict=True):
            values[index] = _devices.move(part, values[index].device).view(values[index].shape)
    return [
        torch.view_as_complex(value) if term.is_complex() else value
        for value, (term, _) in zip(values, terms, strict=True)
    ]


def store(term: Tensor, layout: Layout, value: Tensor) -> None:
    """Overwrite `term` so that the ranks' terms reduce to `value` exactly."""
    rank = dist.get_rank()
    if any(operation == "sum" and rank != min(axis.ranks) for axis, operation in layout.partial):
        term.zero_()
    else:
        term.copy_(value)


def _widened(term: Tensor) -> Tensor:
    dense = term.to_dense().resolve_conj()
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    return real.to(_devices.widest(term.device))
