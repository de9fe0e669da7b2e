"""Which ranks share one decision, beyond those that the norm's all-reduce already joins."""

from __future__ import annotations

from .._ranks import collectives
from .._ranks.axis import axis_of, world
from .._ranks.cover import Chain
from .._torch import ddp
from .gradients import Gradients


def _under_join(gradients: Gradients) -> set[frozenset[int]]:
    """Under DDP's `Join`, a rank that has run out of data answers only DDP's own collectives."""
    units = (unit for wrapper in gradients.model.wrappers for unit in wrapper.units)
    return {axis_of(ddp.group_of(unit)).ranks for unit in units if ddp.is_under_join(unit)}


def replicas_of(gradients: Gradients, order: float) -> Chain:
    """The groups of this stage that the norm's all-reduce leaves out."""
    route, joined = gradients.plan.route, _under_join(gradients)
    axes = route.replicas if order > 0 else route.everyone
    return tuple(axis for axis in axes if axis.ranks not in joined)


def hops_of(gradients: Gradients) -> list[collectives.Hop]:
    route, joined = gradients.plan.route, _under_join(gradients)
    axes = (axis for axis in route.everyone if axis in route.common or axis.ranks not in joined)
    return route.hops(gradients.device, tuple(axes))


def check_skip_can_reach(gradients: Gradients) -> None:
    route, everyone = gradients.plan.route, world()
    named = route.everyone or any(layout.axes or layout.mesh for layout in gradients.plan.layouts)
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
