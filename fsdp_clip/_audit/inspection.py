"""Inspect this rank's side of one clip, and sum it up for the other ranks."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core import search
from .._core.arguments import Selection, norm_order
from .._core.gradients import Gradients, named_gradients
from .._core.internals import DTensor, Partial, entry_point, local_of, specs_of
from .._core.layout import UNSCOPED, Layout, axis_of, this_rank
from .._core.missing import check_hidden_weights, unlisted_weights
from .._core.model import Model
from .._core.norms import check_order
from .._diagnostics.fingerprints import Column, Fingerprinter, norm_from
from . import via_store
from .call import ClipCall, MeasuredTensors, accelerate_loss_scale, current_loss_scale
from .missing import FILTERED_COPIES, LeftOut, signs_of_missed, with_shards_for_copies
from .summary import (
    CompactAxis,
    Fingerprint,
    MeshPosition,
    Part,
    PartGroup,
    Problem,
    RankSummary,
    bounded,
    compact,
)


class Inspection:
    """One clip, which may take several calls. It keeps no gradient alive."""

    def __init__(self, first: ClipCall) -> None:
        self._summary = RankSummary(this_rank(), first.name, first.site, first.norm is not None)
        self._parts: dict[MeshPosition, list[tuple[tuple[int, ...], Part]]] = {}
        self._listings: dict[MeshPosition, int] = defaultdict(int)
        self._parameters: set[int] = set()
        self._has_order = False
        self._left_out = LeftOut()

    def has_scaled_any_of(self, call: ClipCall) -> bool:
        return not self._parameters.isdisjoint(map(id, call.items))

    def look_at(self, call: ClipCall, measured: MeasuredTensors) -> None:
        """Inspect a call before the original changes the gradients. This never raises."""
        self._summary.expects_more = False
        self._parameters.update(map(id, call.items))
        try:
            self._look_at(call, measured)
        except Exception as error:
            self._summary.failure_to_look = first_line(error)

    def end_call(self, norm: Any, error: Exception | None) -> None:
        try:
            if error is None:
                self._summary.norm, self._summary.terms = local_value(norm), _terms_of(norm)
            else:
                self._summary.error = first_line(error)
        except Exception as failure:
            self._summary.failure_to_look = f"its norm cannot be read: {first_line(failure)}"

    def summary(self, round: int) -> RankSummary:
        sections = [
            PartGroup(place, bounded(parts, self._summary.order), self._listings.get(place))
            for place, parts in self._parts.items()
        ]
        return dataclasses.replace(
            self._summary,
            sections=sections,
            round=round,
            problems=self._summary.problems + self._left_out.signs(),
            left_out=len(self._left_out),
        )

    @entry_point
    def _look_at(self, call: ClipCall, measured: MeasuredTensors) -> None:
        summary, sources = self._summary, [] if call.source is None else [call.source]
        items, copies = with_shards_for_copies(call.items)
        self._add_problems(*copies)
        search.remember(sources)
        selection = Selection(items)
        selection.may_be_filtered = False  # an empty list has no all-reduce to join here
        model = Model(selection)
        check_hidden_weights(model)
        gradients = named_gradients(model, UNSCOPED, checked=False)
        self._read_order(call, model, measured)
        check_order(gradients.plan.route, summary.order)

        signs = []
        if not selection.roots:
            signs = list(signs_of_missed(call, model.parameters))
            self._left_out.take(model.parameters)
        if len(model.parameters) < len(selection.tensors):
            self._add_problems(Problem(_TWICE))
        roots = [*selection.roots, *sources]
        unseen = [gradients.why_out_of_reach(), *unlisted_weights(roots, gradients.parameters)]
        self._add_problems(*signs, *(Problem(cause, cure="") for cause in unseen if cause))
        self._add_parts(gradients, self._loss_scales(call, gradients))

        summary.cause = summary.cause or _layout_cause(call, gradients)
        summary.is_16_bit |= bool(gradients.batches.dtypes & {torch.float16, torch.bfloat16})
        # The patch cures only what it replaces, and only with a list that it accepts.
        summary.is_patchable = call.norm is None and not (signs or FILTERED_COPIES in copies)
        summary.advice = _advice_for(call)

    def _add_problems(self, *problems: Problem) -> None:
        self._summary.problems = list(dict.fromkeys([*self._summary.problems, *problems]))[:4]

    def _read_order(self, call: ClipCall, model: Model, measured: MeasuredTensors) -> None:
        summary = self._summary
        if call.norm is None:
            summary.order = norm_order(call.norm_type)
            if float(call.max_norm) == math.inf:
                summary.caveat = "this call only measures, so the script may go on to add to it."
            return
        grads = {id(param.grad) for param in model.parameters if param.grad is not None}
        summary.expects_more = measured.leaves_some_unscaled(grads)
        if not self._has_order:
            order, self._has_order = measured.order_of(grads), True
            summary.order = 2.0 if order is None else order
            if order is None:
                summary.caveat = (
                    "get_total_norm did not tell the order of this norm, so it may not be 2."
                )

    def _loss_scales(self, call: ClipCall, gradients: Gradients) -> list[float]:
        """The loss scale on each piece's gradient, or 1."""
        summary, params = self._summary, gradients.parameters
        if call.accelerator is not None and (own := accelerate_loss_scale(call.accelerator)) != 1:
            return [own] * len(params)
        scale = current_loss_scale()
        if any(scale.of(param) != 1 for param in params if param.grad is not None):
            summary.loss_scale = scale.value
            # The threshold may have been scaled to match, or this model's loss not at all.
            if float(call.max_norm) >= scale.value / 100 or scale.unscaled:
                summary.caveat = (
                    f"these gradients may still carry the loss scale of {scale.value:g}. Unless "
                    "max_norm allows for that, call scaler.unscale_(optimizer) before the clip."
                )
        return [scale.of(param) for param in params]

    def _add_parts(self, gradients: Gradients, scales: list[float]) -> None:
        parts, params = _parts_of(gradients, self._summary.order, scales), gradients.parameters
        places = {layout: MeshPosition.within(layout) for layout in gradients.plan.layouts}
        for index, piece in enumerate(gradients.plan.pieces):
            place, grad = places[piece.gradient_layout], gradients.tensors[index]
            own = self._parts.setdefault(place, [])
            if grad is None:
                continue
            if index in parts:
                own.append((tuple(grad.shape), parts[index]))
            if isinstance(params[index], DTensor) and not piece.layout.marked:
                self._listings[place] += hash(tuple(params[index].shape))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def local_value(norm: Any) -> float:
    return float(local_of(norm).detach() if isinstance(norm, Tensor) else norm)


def _terms_of(norm: Any) -> tuple[tuple[CompactAxis, float], ...]:
    if not isinstance(norm, DTensor):
        return ()
    return tuple(
        (compact(axis_of(norm.device_mesh.get_group(dim))), _order_of_terms(placement))
        for dim, placement in enumerate(norm.placements)
        if placement.is_partial()
    )


_ORDERS = {"sum": 1.0, "max": math.inf, "min": -math.inf}


def _order_of_terms(placement: Any) -> float:
    """A norm that is placed as this Partial is the norm, of this order, of the ranks' values."""
    return _ORDERS[placement.reduce_op] if type(placement) is Partial else placement.norm_type


_TWICE = "its list has some parameters twice, so they count twice and are scaled twice."


def _layout_cause(call: ClipCall, gradients: Gradients) -> str | None:
    """The likeliest cause in the layout, in case the call's norm turns out to be wrong."""
    plan, model = gradients.plan, gradients.model
    layouts = [section.layout for section in plan.sections]
    if model.selection.roots and any(len(layout.split) > 1 or layout.marked for layout in layouts):
        return "FSDP1's method reduces over one group, but this model is split over others too."
    if model.tensors and any(piece.is_flattened and piece.layout.split for piece in plan.pieces):
        return "FSDP1's parameters are plain shards, so each rank measured only its own."
    if len(model.parameters) < len(model.tensors):
        return _TWICE
    if call.norm is not None:
        return None
    grads = [param.grad for param in model.parameters if param.grad is not None]
    if len({spec and id(spec.mesh) for spec in specs_of(grads)}) > 1:
        return "the gradients lie on different meshes, or only some are DTensors."
    if any(layout.marked or layout.partial for layout in layouts):
        return "some gradients are split or summed over ranks in a way that it does not follow."
    return None


def _advice_for(call: ClipCall) -> str:
    """What else the script must do to call fsdp_clip in the place of this call."""
    if call.accelerator is not None and accelerate_loss_scale(call.accelerator) != 1:
        return " Before our function, call accelerator.unscale_gradients()."
    return ""


_FEWEST, _LEAST_VARIANCE = 16, 1e-4  # of distinctive weights: in elements, and in their mean square


def _parts_of(gradients: Gradients, order: float, scales: list[float]) -> dict[int, Part]:
    """The `Part` of each piece that has a gradient here. `scales` are their loss scales."""
    maker, pieces = (
        Fingerprinter(gradients.plan.route, gradients.device, order),
        gradients.plan.pieces,
    )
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
    norm = norm_from(gradient[Column.POWER], order)
    count, squares = weights[Column.COUNT], weights[Column.SQUARES]
    mean_square = weights[Column.SUM] * weights[Column.SUM] / max(count, 1)
    return Part(
        norm / scale if order else float(norm > 0),
        Fingerprint(tuple(gradient[Column.PROJECTIONS]), gradient[Column.SQUARES]),
        Fingerprint(tuple(weights[Column.PROJECTIONS]), squares),
        is_distinctive=count >= _FEWEST and squares - mean_square > _LEAST_VARIANCE * squares,
    )


def _in_a_safe_order(gradients: Gradients) -> Iterator[int]:
    """The pieces' indices. Partial ones need collectives, so they come once their ranks agree."""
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
        if not via_store.StoreGather(topic, _are_alike, len(mesh)).gather(_digest(terms)):
            raise ValueError("the ranks of a mesh have not all passed the same Partial gradients.")
        yield from (index for index, grad, _ in waiting if grad.numel())


def _digest(terms: object) -> int:
    return zlib.crc32(repr(terms).encode())


def _are_alike(digests: list[int], absent: int) -> bool:
    return not absent and len(set(digests)) == 1
