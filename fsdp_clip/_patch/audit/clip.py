"""This rank's side of one clip, which may take several calls. It keeps no gradient alive."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..._base.arguments import norm_order
from ..._base.entry import entry_point
from ..._diagnose.unseen import unseen_weights
from ..._engine.gradients import Gradients, named_gradients
from ..._engine.measure import check_order
from ..._engine.missed import out_of_sight
from ..._model import search
from ..._model.hidden import check_hidden_weights
from ..._model.model import Model
from ..._model.selection import Selection
from ..._ranks.axis import axis_of, this_rank
from ..._ranks.layout import UNSCOPED
from ..._torch import accelerator as accelerate
from ..._torch import dtensor
from ..._torch.classes import DTensor
from . import causes, missed, scalers
from .call import Call
from .fingerprints import parts_of
from .holding import Finding, Holding, Line, Part, Place, Section, bounded, line_of
from .measured import Measured


class Clip:
    def __init__(self, first: Call) -> None:
        self._holding = Holding(this_rank(), first.name, first.site, first.norm is not None)
        self._parts: dict[Place, list[tuple[tuple[int, ...], Part]]] = {}
        self._listings: dict[Place, int] = defaultdict(int)
        self._parameters: set[int] = set()
        self._has_order = False
        self._left_out = missed.LeftOut()

    def has_scaled_any_of(self, call: Call) -> bool:
        return not self._parameters.isdisjoint(map(id, call.items))

    def look_at(self, call: Call, measured: Measured) -> None:
        """Before the original changes the gradients. Whatever goes amiss here must not stop it."""
        self._holding.expects_more = False
        self._parameters.update(map(id, call.items))
        try:
            self._look_at(call, measured)
        except Exception as error:
            self._holding.blindness = first_line(error)

    def end_call(self, norm: Any, error: Exception | None) -> None:
        try:
            if error is None:
                self._holding.norm, self._holding.terms = local_value(norm), _terms_of(norm)
            else:
                self._holding.error = first_line(error)
        except Exception as failure:
            self._holding.blindness = f"its norm cannot be read: {first_line(failure)}"

    def holding(self, round: int) -> Holding:
        sections = [
            Section(place, bounded(parts, self._holding.order), self._listings.get(place))
            for place, parts in self._parts.items()
        ]
        return dataclasses.replace(
            self._holding,
            sections=sections,
            round=round,
            findings=self._holding.findings + self._left_out.signs(),
            left_out=len(self._left_out),
        )

    @entry_point
    def _look_at(self, call: Call, measured: Measured) -> None:
        holding, sources = self._holding, [] if call.source is None else [call.source]
        items, copies = missed.with_shards_for_copies(call.items)
        self._find(*copies)
        search.remember(sources)
        selection = Selection(items)
        selection.may_be_filtered = False  # an empty list has no all-reduce to join here
        model = Model(selection)
        check_hidden_weights(model)
        gradients = named_gradients(model, UNSCOPED, checked=False)
        self._read_order(call, model, measured)
        check_order(gradients.plan.route, holding.order)

        signs = []
        if not selection.roots:
            signs = list(missed.signs_of_missed(call, model.parameters))
            self._left_out.take(model.parameters)
        if len(model.parameters) < len(selection.tensors):
            self._find(Finding(causes.TWICE))
        roots = [*selection.roots, *sources]
        unseen = [out_of_sight(gradients), *unseen_weights(roots, gradients.parameters)]
        self._find(*signs, *(Finding(cause, cure="") for cause in unseen if cause))
        self._add_parts(gradients, self._loss_scales(call, gradients))

        holding.cause = holding.cause or causes.layout_cause(call, gradients)
        holding.is_16_bit |= bool(gradients.batches.dtypes & {torch.float16, torch.bfloat16})
        # The patch cures only what it replaces, and only with a list that it accepts.
        holding.is_patchable = call.norm is None and not (signs or missed.FILTERED_COPIES in copies)
        holding.advice = causes.advice_for(call)

    def _find(self, *findings: Finding) -> None:
        self._holding.findings = list(dict.fromkeys([*self._holding.findings, *findings]))[:4]

    def _read_order(self, call: Call, model: Model, measured: Measured) -> None:
        holding = self._holding
        if call.norm is None:
            holding.order = norm_order(call.norm_type)
            if float(call.max_norm) == math.inf:
                holding.excuse = "this call only measures, so the script may go on to add to it."
            return
        grads = {id(param.grad) for param in model.parameters if param.grad is not None}
        holding.expects_more = measured.leaves_some_unscaled(grads)
        if not self._has_order:
            order, self._has_order = measured.order_of(grads), True
            holding.order = 2.0 if order is None else order
            if order is None:
                holding.excuse = (
                    "get_total_norm did not tell the order of this norm, so it may not be 2."
                )

    def _loss_scales(self, call: Call, gradients: Gradients) -> list[float]:
        holding, params = self._holding, gradients.parameters
        if call.accelerator is not None and (own := accelerate.loss_scale(call.accelerator)) != 1:
            return [own] * len(params)
        scale = scalers.loss_scale()
        if any(scale.of(param) != 1 for param in params if param.grad is not None):
            holding.loss_scale = scale.value
            # The threshold may have been scaled to match, or this model's loss not at all.
            if float(call.max_norm) >= scale.value / 100 or scale.unscaled:
                holding.excuse = (
                    f"these gradients may still carry the loss scale of {scale.value:g}. Unless "
                    "max_norm allows for that, call scaler.unscale_(optimizer) before the clip."
                )
        return [scale.of(param) for param in params]

    def _add_parts(self, gradients: Gradients, scales: list[float]) -> None:
        parts, params = parts_of(gradients, self._holding.order, scales), gradients.parameters
        places = {layout: Place.within(layout) for layout in gradients.plan.layouts}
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
    return float(dtensor.local_of(norm).detach() if isinstance(norm, Tensor) else norm)


def _terms_of(norm: Any) -> tuple[tuple[Line, float], ...]:
    if not isinstance(norm, DTensor):
        return ()
    return tuple(
        (line_of(axis_of(norm.device_mesh.get_group(dim))), dtensor.order_of_terms(placement))
        for dim, placement in enumerate(norm.placements)
        if placement.is_partial()
    )
