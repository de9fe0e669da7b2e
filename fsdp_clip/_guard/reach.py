"""Which ranks share one decision, beyond those that the norm's all-reduce already joins."""

from __future__ import annotations

from .._engine.gradients import Gradients
from .._ranks import collectives
from .._ranks.axis import axis_of, world
from .._ranks.cover import Chain
from .._torch import ddp


def _under_join(gradients: Gradients) -> set[frozenset[int]]:
    """Under DDP's `Join`, a rank that has run out of data answers only DDP's own collectives."""
    units = (unit for _, units in gradients.survey.units for unit in units)
    return {axis_of(ddp.group_of(unit)).ranks for unit in units if ddp.is_under_join(unit)}


def replicas_of(gradients: Gradients, order: float) -> Chain:
    """The groups of this stage that the norm's all-reduce leaves out."""
    route, joined = gradients.plan.route, _under_join(gradients)
    axes = route.left_out if order > 0 else route.reach
    return tuple(axis for axis in axes if axis.ranks not in joined)


def hops_of(gradients: Gradients) -> list[collectives.Hop]:
    route, joined = gradients.plan.route, _under_join(gradients)
    axes = (axis for axis in route.reach if axis in route.legs or axis.ranks not in joined)
    return route.hops(gradients.device, tuple(axes))


def check_skip_can_reach(gradients: Gradients) -> None:
    route, everyone = gradients.plan.route, world()
    named = route.reach or any(layout.axes or layout.mesh for layout in gradients.plan.layouts)
    if not named and everyone and everyone.size > 1:
        raise ValueError(
            "`skip` has to reach every rank that holds the model, but these parameters name no "
            "group. Pass process_group to the GradClipper, or build it from the DDP module."
        )
    if _under_join(gradients):
        raise ValueError(
            "`skip` cannot reach ranks that have run out of data under DDP's Join. Leave it out, "
            "or give every rank the same number of batches."
        )
