"""Partial gradients: each rank holds a term, and only the whole sum has a norm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base import devices
from .._kernels.batch import Batch
from .._ranks import collectives
from .._ranks.axis import Axis
from .._ranks.layout import Layout
from .batches import Batches
from .plan import Section


def terms_among(
    sections: Sequence[Section], tensors: Sequence[Tensor | None]
) -> dict[int, tuple[Tensor, Layout]]:
    """By the index of their pieces, and in the model's order, which the ranks share."""
    terms = {}
    for section in sections:
        if section.layout.partial:
            for index in section.indices:
                if (tensor := tensors[index]) is not None:
                    terms[index] = tensor, section.layout
    return {index: terms[index] for index in sorted(terms)}


def whole_batches(
    sections: Sequence[Section], tensors: Sequence[Tensor | None], foreach: bool | None
) -> list[Batch]:
    """The batches of `tensors`, with reduced copies in place of Partial ones."""
    terms, wholes = terms_among(sections, tensors), list(tensors)
    for index, whole in zip(terms, completed(list(terms.values())), strict=True):
        wholes[index] = whole
    return Batches(sections, wholes, foreach).items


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
        flat = torch.cat([devices.move(values[index], home).flatten() for index in indices])
        _, layout = terms[indices[0]]
        device = collectives.device_for(axis, home, layout.device_type, layout.device_index)
        whole = collectives.reduce_terms(flat, (axis, device), operation)
        parts = whole.split([values[index].numel() for index in indices])
        for index, part in zip(indices, parts, strict=True):
            values[index] = devices.move(part, values[index].device).view(values[index].shape)
    return [
        torch.view_as_complex(value) if term.is_complex() else value
        for value, (term, _) in zip(values, terms, strict=True)
    ]


def store(term: Tensor, layout: Layout, value: Tensor) -> None:
    """Overwrite `term` so that the ranks' terms reduce to `value` exactly."""
    if any(operation == "sum" and axis.position > 0 for axis, operation in layout.partial):
        term.zero_()
    else:
        term.copy_(value)


def _widened(term: Tensor) -> Tensor:
    dense = term.to_dense().resolve_conj()
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    return real.to(devices.widest(term.device))
