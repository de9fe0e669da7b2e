"""Boil this rank's shards down to parts, a block at a time."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._diagnose import witness
from ..._diagnose.witness import Witnesses
from ..._engine.gradients import Gradients
from ..._ranks.layout import Layout
from .. import roll_call
from .holding import Fingerprint, Part

_FEWEST, _LEAST_VARIANCE = 16, 1e-4  # of distinctive weights: in elements, and in their mean square


def parts_of(gradients: Gradients, order: float, scales: list[float]) -> dict[int, Part]:
    """By piece, for those that have a gradient here. Each carries a loss scale, or 1."""
    maker, pieces = Witnesses(gradients.plan.route, gradients.device, order), gradients.plan.pieces
    weights, rows = gradients.weights(2.0), {}
    for index in _in_a_safe_order(gradients):
        piece = pieces[index]
        is_moved = piece.layout.split != piece.gradient_layout.split or piece.layout.partial
        of_weights = maker.of(None if is_moved else weights[index], piece.layout)
        of_gradient = maker.of(gradients.tensors[index], piece.gradient_layout)
        rows[index] = torch.stack([of_gradient, of_weights])
    table = torch.stack(list(rows.values())).tolist() if rows else []
    return {
        index: _part(gradient, own_weights, order, scales[index])
        for index, (gradient, own_weights) in zip(rows, table, strict=True)
    }


def _part(gradient: list[float], weights: list[float], order: float, scale: float) -> Part:
    norm = witness.norm_from(gradient[witness.POWER], order)
    count, squares = weights[witness.COUNT], weights[witness.SQUARES]
    mean_square = weights[witness.SUM] * weights[witness.SUM] / max(count, 1)
    return Part(
        norm / scale if order else float(norm > 0),
        Fingerprint(tuple(gradient[witness.PROJECTIONS]), gradient[witness.SQUARES]),
        Fingerprint(tuple(weights[witness.PROJECTIONS]), squares),
        is_distinctive=count >= _FEWEST and squares - mean_square > _LEAST_VARIANCE * squares,
    )


def _in_a_safe_order(gradients: Gradients) -> Iterator[int]:
    """Partial gradients are summed by collectives. Those of a mesh come once its ranks agree."""
    by_mesh: dict[frozenset[int], list[tuple[int, Tensor, Layout]]] = {}
    for index, (piece, grad) in enumerate(
        zip(gradients.plan.pieces, gradients.tensors, strict=True)
    ):
        layout = piece.gradient_layout
        if grad is not None and layout.partial:
            by_mesh.setdefault(layout.mesh, []).append((index, grad, layout))
        elif grad is not None and grad.numel():
            yield index
    params = gradients.parameters
    for mesh, waiting in by_mesh.items():
        terms = [
            (params[index].shape, grad.dtype, [(axis.size, op) for axis, op in layout.partial])
            for index, grad, layout in waiting
        ]
        topic = f"partial/{min(mesh)}/{hash(tuple(sorted(mesh)))}"
        if not roll_call.Meeting(topic, _are_alike, len(mesh)).hold(_digest(terms)):
            raise ValueError("the ranks of a mesh have not all passed the same Partial gradients.")
        yield from (index for index, grad, _ in waiting if grad.numel())


def _digest(terms: object) -> int:
    return zlib.crc32(repr(terms).encode())


def _are_alike(digests: list[int], absent: int) -> bool:
    return not absent and len(set(digests)) == 1
