"""A plan is all that a call needs to know apart from the gradients themselves."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from .._base.passes import pick
from .._model import marks
from .._model.describe import describe, module_layouts
from .._model.hidden import check_hidden_weights
from .._model.model import Model, Placed
from .._model.pieces import Piece
from .._model.tree import MOST_PLANS
from .._model.wrappers import FSDP1
from .._ranks.layout import UNSCOPED, Layout, Scope
from .._ranks.route import route_for
from .._torch import groups
from .buffer import OUTSIDER, UNLABELLED, Columns, Slot, Slots
from .labels import Labels

_T = TypeVar("_T")

_plans_for_lists: deque[Plan] = deque(maxlen=MOST_PLANS)  # a list has no module to keep them on


class Section(NamedTuple):
    """The pieces that have one layout."""

    layout: Layout
    indices: list[int]  # among the plan's pieces
    slots: list[int]


class Plan:
    """See Note [Invariants]. Making one checks the call, and sends nothing.

    Args:
        scope: None if nothing is to be measured.
        columns: What the all-reduce carries, if that is more than the total norm.
        by_parameter: Keep a piece for each parameter, also inside FSDP1's flat parameters.

    Attributes:
        own_count: The first so many pieces are clipped. The rest are an optimizer's outsiders.
    """

    def __init__(
        self,
        model: Model,
        pieces: list[Piece],
        scope: Scope | None,
        columns: Columns | None = None,
        labels: Labels | None = None,
        by_parameter: bool = True,
    ) -> None:
        self.key: object = None
        self.layouts = _distinct_layouts(model, pieces)
        self.has_partial = any(layout.partial for layout in self.layouts)
        self.route = route_for(self.layouts if scope else [], scope or UNSCOPED)

        own = [piece for piece in pieces if piece.position < model.own_count]
        slots = [UNLABELLED] * len(own)
        if labels:
            labels.check_ranks(self.layouts)
            slots = labels.slots_of(model, own, self.route.scope)
        slots += [OUTSIDER] * (len(pieces) - len(own))
        if not by_parameter:
            pieces, slots = _join_members(pieces, slots)
        self.pieces = pieces
        self.own_count = len(slots) - slots.count(OUTSIDER)
        self.columns = columns or Columns.of(pipelined=self.route.scope.pipelined)
        self.slots = Slots(slots, self.columns)
        self.buffers: dict[Hashable, Any] = {}

        self.sections = self._sections(range(self.own_count))
        self.outsider_sections = self._sections(range(self.own_count, len(pieces)))
        self.weight_sections = []
        if self.columns.weights:
            self.weight_sections = self._sections(range(self.own_count), of_weights=True)
        self.spans = {index: piece.span for index, piece in enumerate(pieces) if piece.span}
        self._positions = [piece.position for piece in pieces]

        refs = dict.fromkeys(piece.fsdp1_unit for piece in pieces if piece.came_without_unit)
        self._absent_units = FSDP1([ref() for ref in refs if ref]) if refs else None

    def by_piece(self, by_parameter: list[_T]) -> list[_T]:
        """From an entry for each of the model's parameters, one for each piece."""
        return pick(by_parameter, self._positions)

    def fits(self, key: object) -> bool:
        if key != self.key:
            return False
        # While FSDP1's units live, the ids of their parameters cannot come back for others.
        return self._absent_units is None or None not in self._absent_units.units

    def check_absent_units(self) -> None:
        """Raise if FSDP1 units that were not given have not reduced their gradients."""
        if self._absent_units:
            self._absent_units.check_reduced()

    def _sections(self, indices: range, of_weights: bool = False) -> list[Section]:
        sections: dict[Layout, Section] = {}
        section = None
        for index in indices:
            piece, slot = self.pieces[index], self.slots.of_piece[index]
            layout = piece.layout if of_weights else piece.gradient_layout
            if section is None or layout is not section.layout:
                section = sections.setdefault(layout, Section(layout, [], []))
            section.indices.append(index)
            section.slots.append(self.slots.of_weight(slot) if of_weights else slot)
        return list(sections.values())


def plan_for(
    model: Model,
    moved: Mapping[int, Any],
    scope: Scope | None,
    columns: Columns | None = None,
    labels: Labels | None = None,
    by_parameter: bool = False,
) -> Plan:
    """A kept plan that still fits, or else a new one. `moved` is as for `describe`."""
    key = (
        (scope, columns, by_parameter),
        (groups.epoch(), marks.version()),
        model.signature(labelled=labels is not None),
        (list(moved), Placed.of(list(moved.values()))) if moved else None,
        labels.key() if labels else None,
    )
    kept = _kept_plans(model, labels)
    for plan in tuple(kept):  # another thread may be adding one
        if plan.fits(key):
            break
    else:
        check_hidden_weights(model)
        pieces = describe(model, moved, any_subset=scope is None)
        plan = Plan(model, pieces, scope, columns, labels, by_parameter)
        plan.key = key
        kept.appendleft(plan)
        model.keep_trees()
    plan.check_absent_units()
    return plan


def _kept_plans(model: Model, labels: Labels | None) -> deque[Plan]:
    if labels:
        return labels.plans
    return model.trees[0].plans if model.trees else _plans_for_lists


def _distinct_layouts(model: Model, pieces: list[Piece]) -> list[Layout]:
    """Those of the parameters count too, so that the route does not depend on the gradients."""
    by_id = {id(piece.layout): piece.layout for piece in pieces}  # far fewer to hash
    by_id |= {id(piece.gradient_layout): piece.gradient_layout for piece in pieces}
    return list(dict.fromkeys([*module_layouts(model), *by_id.values()]))


def _join_members(pieces: list[Piece], slots: list[Slot]) -> tuple[list[Piece], list[Slot]]:
    """Make one piece of the neighbours in a flat parameter that count alike."""
    joined: list[Piece] = []
    joined_slots: list[Slot] = []
    for piece, slot in zip(pieces, slots, strict=True):
        span = _common_span(joined[-1], piece) if joined and slot == joined_slots[-1] else None
        if span:
            joined[-1] = dataclasses.replace(joined[-1], span=span)
        else:
            joined.append(piece)
            joined_slots.append(slot)
    return joined, joined_slots


def _common_span(first: Piece, second: Piece) -> tuple[int, int] | None:
    if not (first.span and second.span):
        return None
    if first.position != second.position or first.layout != second.layout:
        return None
    (start, length), (next_start, next_length) = first.span, second.span
    if length == 0:  # it lies on other ranks
        return second.span
    touches = next_length == 0 or next_start == start + length
    return (start, length + next_length) if touches else None
