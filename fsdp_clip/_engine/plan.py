"""A plan is all that a call needs to know apart from the gradients themselves."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple

from .._base import memo
from .._model.describe import describe, marked_layouts
from .._model.description import Description
from .._model.readers import fsdp1
from .._model.survey import Survey
from .._ranks.layout import UNSCOPED, Layout, Scope
from .._ranks.route import route_for
from .columns import Columns, Extras, Slots
from .labels import Labels


class Request(NamedTuple):
    """What a caller wants of a plan."""

    scope: Scope | None = None  # None if nothing is to be measured
    labels: Labels | None = None
    extras: Extras = Extras()
    by_parameter: bool = False  # a piece for each parameter, with its name
    any_subset: bool = False  # the caller sees to it that all ranks pass the same parameters


class Plan:
    """See Note [Invariants]. Making one checks the call, and sends nothing."""

    def __init__(self, description: Description, request: Request) -> None:
        survey, labels, scope = description.survey, request.labels, request.scope
        self.scope, self.pieces = scope, description.pieces
        self.outer_units = description.outer_units
        self.positions = [piece.position for piece in self.pieces]
        self._in_order = self.positions == list(range(len(survey.parameters)))
        self.own_count = sum(position < survey.own_count for position in self.positions)
        self.spans = {index: piece.span for index, piece in enumerate(self.pieces) if piece.span}

        layouts = [piece.layout() for piece in self.pieces]
        self.layouts = (*description.layouts, *marked_layouts(description))
        self.param_layouts = self._indices(layouts)
        self.columns = Columns.of(labels, request.extras, scope, self.own_count < len(self.pieces))
        places = labels.places(description, self.layouts, scope or UNSCOPED) if labels else None
        self.slots = Slots(self.columns, places, self.own_count, len(self.pieces))
        self._place_gradients(self.param_layouts)

    def by_piece(self, by_parameter: list[Any]) -> list[Any]:
        """From an entry for each of the survey's parameters, one for each piece."""
        return by_parameter if self._in_order else [by_parameter[at] for at in self.positions]

    def _indices(self, layouts: list[Layout]) -> list[int]:
        """Add `layouts` to the plan's, and tell where they are."""
        by_id = {id(layout): layout for layout in layouts}  # far fewer to hash
        self.layouts = tuple(dict.fromkeys((*self.layouts, *by_id.values())))
        index = {key: self.layouts.index(layout) for key, layout in by_id.items()}
        return [index[id(layout)] for layout in layouts]

    def _place_gradients(self, layouts: list[int]) -> None:
        self.gradient_layouts = layouts
        self.has_partial = any(layout.partial for layout in self.layouts)
        self.route = route_for(self.layouts if self.scope else (), self.scope or UNSCOPED)
        self.buffers: dict[Hashable, Any] = {}

    def with_moved(self, moved: dict[int, Layout]) -> Plan:
        """The plan for a step in which these pieces' gradients are placed unlike their weights."""
        key = self, *moved.items()
        if (plan := memo.recall(key)) is None:
            plan, layouts = copy.copy(self), list(self.param_layouts)
            for index, layout in zip(moved, plan._indices(list(moved.values())), strict=True):
                layouts[index] = layout
            plan._place_gradients(layouts)
            memo.store(key, plan, size=len(self.pieces))
        return plan


def plan_for(survey: Survey, request: Request) -> Plan:
    labels = request.labels
    named = request.by_parameter or labels is not None
    key = survey.key(named), labels and labels.key(), request.scope, *request[2:]
    plan: Plan | None = memo.recall(key)
    if plan is None:
        description = describe(
            survey, named, request.any_subset or request.scope is None, complete=True
        )
        plan = Plan(description, request)
        owners = [*survey.owners(), *(ref() for ref in plan.outer_units), *filter(None, [labels])]
        memo.store(key, plan, owners, size=len(plan.pieces) + len(owners))
    if plan.outer_units:
        fsdp1.check_reduced([ref() for ref in plan.outer_units])
    return plan
