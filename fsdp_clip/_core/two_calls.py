"""Refuse a clip in two calls whose norm `get_total_norm` cannot have measured whole.

A gradient shows neither FSDP1 nor a mark, and after a forward FSDP hides some gradients. Scripts
correct that by hand between the two calls, so only a result that is untouched is refused.
"""

from __future__ import annotations

import math
import weakref
from bisect import bisect_right
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gradients import Gradients
from .internals import fake_mode, is_distributed, version_of
from .layout import UNSCOPED
from .memory import Form, form_of
from .pieces import Piece
from .route import route_for


class _NormOrigin(NamedTuple):
    """How `get_total_norm` has computed one of its results."""

    version: int
    value: Tensor  # a copy, as a collective changes a tensor without a new version
    order: float
    pipelined: bool
    # The stretches of memory that were read: their starts, their sizes, and into how many shards
    # their tensors were taken to be split.
    stretches: list[tuple[int, int, int]]

    def shards_at(self, address: int) -> int | None:
        """Into how many shards the tensor at `address` counted as split. Sort `stretches` first."""
        index = bisect_right(self.stretches, address, key=itemgetter(0))
        start, size, shards = self.stretches[index - 1] if index else (0, 0, 0)
        return shards if address < start + size else None


# By the result's storage, which its views share.
_results: weakref.WeakKeyDictionary[Any, _NormOrigin] = weakref.WeakKeyDictionary()


def remembered(result: Tensor, measured: Gradients, order: float) -> Tensor:
    """A copy of `result` that `check_norm` will recognise."""
    if not is_distributed() or fake_mode():
        return result
    with torch.inference_mode(False):  # or it would count no versions
        result, value = result.clone(), result
    stretches: list[tuple[int, int, int]] = []
    for batch in measured.batches.items:
        if batch.form is not Form.OTHER:
            shards = batch.layout.shards
            stretches += [(each.data_ptr(), each.nbytes, shards) for each in batch.tensors]
    pipelined = measured.plan.route.scope.pipelined
    measurement = _NormOrigin(_version(result), value, order, pipelined, stretches)
    _results[result.untyped_storage()] = measurement
    return result


def _version(norm: Tensor) -> int:
    try:
        return version_of(norm)
    except AttributeError:  # the value tells too, at the price of a host sync
        return 0


def untouched(norm: Tensor) -> _NormOrigin | None:
    """The origin of `norm`, if `get_total_norm` returned it and nothing shows a change since."""
    measurement = _results.get(norm.untyped_storage()) if type(norm) is Tensor else None
    return measurement if measurement and _version(norm) == measurement.version else None


def check_norm(gradients: Gradients, norm: Tensor) -> None:
    """Raise if `norm` has missed some gradients. It may communicate, so that all ranks raise."""
    if (measurement := untouched(norm)) is None:
        return
    model, plan = gradients.model, gradients.plan
    has_marks = any(layout.marked for layout in plan.layouts)
    has_flat_shards = any(map(_is_flat_shard, plan.pieces)) or (
        model.owners.flattened and any(layout.split for layout in plan.layouts)
    )
    if not (has_marks or has_flat_shards or model.replaced):
        return

    measurement.stretches.sort()
    hidden = set(map(id, model.replaced.values()))
    was_left_out = was_local = False
    for piece, grad in zip(plan.pieces, gradients.tensors, strict=True):
        if grad is not None and grad.numel():
            is_known = form_of(grad) is not Form.OTHER
            shards = measurement.shards_at(grad.data_ptr()) if is_known else None
            if is_known and hidden and id(model.parameters[piece.position]) in hidden:
                was_left_out |= shards is None
            if piece.layout.marked or _is_flat_shard(piece):
                was_local |= shards != piece.layout.shards
    value, before = norm.item(), measurement.value.item()
    was_changed = value != before and not math.isnan(before)

    route = route_for(plan.layouts, UNSCOPED)
    peers = route.peers(gradients.device, (*route.by_row, *route.common))
    facts = peers.largest([was_left_out, was_local, was_changed, value, -value]).tolist()
    was_left_out, was_local, was_changed, highest, negated_lowest = facts
    # An all-reduce by hand may have changed nothing: the maxima were equal, or all norms are 0.
    is_right_anyway = highest == -negated_lowest and (measurement.order == math.inf or not highest)
    if was_left_out or (was_local and not (was_changed or is_right_anyway)):
        cause = "FSDP has hidden some of them since the last forward"
        if not was_left_out:
            cause = "it cannot see that FSDP1 or a mark splits them over ranks"
        raise ValueError(
            f"get_total_norm has not measured these gradients whole, as {cause}. Call "
            "clip_grad_norm_(model, max_norm) in place of the two calls."
        )


def _is_flat_shard(piece: Piece) -> bool:
    return piece.is_flattened and bool(piece.layout.split)
