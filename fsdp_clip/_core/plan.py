"""A plan is all that a call needs to know beside the gradients. It is kept between calls."""

from __future__ import annotations

import dataclasses
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import marks
from .arguments import Holders
from .describe import describe, layouts_around, module_layouts
from .internals import groups_version
from .labels import Labels
from .layout import UNSCOPED, Layout, Scope
from .missing import MissingCheck, check_hidden_weights
from .model import MOST_PLANS, Model, contents_of, placements_of
from .pieces import Piece
from .route import route_for
from .slots import UNCLIPPED, UNLABELLED, Columns, Slot, Slots


class Section(NamedTuple):
    """The pieces that have one layout."""

    layout: Layout
    indices: list[int]  # among the plan's pieces, in ascending order
    slots: list[int]


class Plan:
    """The pieces of one model, with their route and their slots. See Note [Invariants].

    Args:
        scope: None if nothing is to be measured.
        columns: What the all-reduce carries, if that is more than the total norm.
        by_parameter: Keep a piece for each parameter, also inside FSDP1's flat parameters.
        multiplied: The modules that have a factor of their own in `multiply_by`.

    Attributes:
        own_count: The first so many pieces are clipped. Only an optimizer holds the rest.
    """

    def __init__(
        self,
        model: Model,
        pieces: list[Piece],
        scope: Scope | None,
        columns: Columns | None = None,
        labels: Labels | None = None,
        by_parameter: bool = True,
        multiplied: Sequence[nn.Module] = (),
    ) -> None:
        self.layouts = _distinct_layouts(model, pieces, measures=scope is not None)
        self.has_partial = any(layout.partial for layout in self.layouts)
        self.route = route_for(self.layouts if scope else [], scope or UNSCOPED)

        own = [piece for piece in pieces if piece.position < model.own_count]
        slots = [UNLABELLED] * len(own)
        if labels:
            labels.check_ranks(self.layouts)
            slots = labels.slots_of(model, own, self.route.scope)
        if multiplied:
            pairs = zip(slots, _holders_of(multiplied, model, own), strict=True)
            slots = [slot._replace(holders=holders) for slot, holders in pairs]
        slots += [UNCLIPPED] * (len(pieces) - len(own))
        if not by_parameter and any(piece.span for piece in pieces):
            pieces, slots = _join_members(pieces, slots)
        self.pieces = pieces
        self.own_count = len(slots) - slots.count(UNCLIPPED)
        self.missing = MissingCheck(pieces[: self.own_count])
        self.columns = columns or Columns.of(pipelined=self.route.scope.pipelined)
        self.slots = Slots(slots, self.columns)
        self.buffers: dict[Hashable, Any] = {}

        self.sections = self._sections(range(self.own_count))
        self.unclipped_sections = self._sections(range(self.own_count, len(pieces)))
        self.weight_sections = []
        if self.columns.weights:
            values = [index for index in range(self.own_count) if not pieces[index].is_packed]
            self.weight_sections = self._sections(values, of_weights=True)
        # The parts of FSDP1's flat parameters to cut out, as their padding need not be zero.
        self._spans = [
            (index, *piece.span)
            for index, piece in enumerate(pieces)
            if piece.span and piece.span != (0, model.parameters[piece.position].numel())
        ]
        self._positions = [piece.position for piece in pieces]
        self._is_in_order = self._positions == list(range(len(model.parameters)))

    def cut(self, by_parameter: list[Any]) -> list[Tensor | None]:
        """Turn a list of local tensors, or None, by parameter into one by piece."""
        tensors = by_parameter
        if not self._is_in_order:
            tensors = [by_parameter[position] for position in self._positions]
        for index, start, length in self._spans:
            if tensors[index] is not None:
                tensors[index] = tensors[index].narrow(0, start, length)
        return tensors

    def _sections(self, indices: Iterable[int], of_weights: bool = False) -> list[Section]:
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


class KeptPlan(NamedTuple):
    key: object
    plan: Plan
    # The key names meshes by their ids, which cannot come back for others while these live.
    anchors: list[weakref.ref[Any]]

    def fits(self, key: object) -> bool:
        return key == self.key and not [ref for ref in self.anchors if ref() is None]


_kept_for_lists: deque[KeptPlan] = deque(maxlen=MOST_PLANS)  # they have no module to keep them on


def plan_for(
    model: Model,
    moved: Mapping[int, Any],
    scope: Scope | None,
    columns: Columns | None = None,
    labels: Labels | None = None,
    by_parameter: bool = False,
    multiplied: Sequence[nn.Module] = (),
) -> Plan:
    """A kept plan that still fits, or else a new one. `moved` is as for `describe`."""
    key = (
        (scope, columns, by_parameter),
        (groups_version(), marks.version),
        model.signature(labelled=labels is not None or bool(multiplied)),
        (list(moved), placements_of(list(moved.values()))) if moved else None,
        labels.key() if labels else None,
        list(map(contents_of, multiplied)),
    )
    kept: deque[KeptPlan] = model.trees[0].plans if model.trees else _kept_for_lists
    if labels:
        kept = labels.plans
    for each in tuple(kept):  # another thread may be adding one
        if each.fits(key):
            return each.plan

    check_hidden_weights(model)
    pieces = describe(model, moved, checked=scope is not None)
    plan = Plan(model, pieces, scope, columns, labels, by_parameter, multiplied)
    meshes = {id(spec.mesh): spec.mesh for spec in (*model.specs, *moved.values()) if spec}
    kept.appendleft(KeptPlan(key, plan, list(map(weakref.ref, meshes.values()))))
    model.keep_trees()
    return plan


def _distinct_layouts(model: Model, pieces: list[Piece], measures: bool) -> list[Layout]:
    """All layouts that the route must cover. It must not depend on which gradients exist."""
    by_id = {id(piece.layout): piece.layout for piece in pieces}  # far fewer to hash
    by_id |= {id(piece.gradient_layout): piece.gradient_layout for piece in pieces}
    named = *layouts_around(model, measures), *module_layouts(model)
    return list(dict.fromkeys([*named, *by_id.values()]))


def _join_members(pieces: list[Piece], slots: list[Slot]) -> tuple[list[Piece], list[Slot]]:
    """Make one piece of the neighbours in a flat parameter that have the same layout and slot."""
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
    if first.is_packed != second.is_packed:
        return None
    (start, length), (next_start, next_length) = first.span, second.span
    if length == 0:  # it lies on other ranks
        return second.span
    touches = next_length == 0 or next_start == start + length
    return (start, length + next_length) if touches else None


def _holders_of(modules: Sequence[nn.Module], model: Model, pieces: list[Piece]) -> list[Holders]:
    """For each piece, which of `modules` hold it. One in a flat parameter goes by its module."""
    contents = []
    for module in modules:
        params = model.real_parameters(module.parameters())
        contents.append({*map(id, module.modules()), *map(id, params)})
    keys = [piece.owner if piece.span else id(model.parameters[piece.position]) for piece in pieces]
    return [tuple(place for place, ids in enumerate(contents) if key in ids) for key in keys]
