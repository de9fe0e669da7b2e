"""Which ranks share one decision, beyond those that the norm's all-reduce already joins."""

from __future__ import annotations

from typing import Any

from .._base.warn import warn_once
from .._model.model import Model
from .._ranks import collectives
from .._ranks.axis import axis_of, world_size
from .._ranks.cover import Chain
from .._torch import ddp
from .._torch.absent import needed_by
from .gradients import Gradients

AFTER_JOIN = "After the join has ended, call model.join(enable=False) on every rank."


def _joined_units(model: Model) -> list[Any]:
    """Under DDP's `Join`, a rank that has run out of data answers only DDP's own collectives."""
    units = (unit for wrapper in model.wrappers for unit in wrapper.units)
    return list(filter(ddp.is_under_join, units))


@needed_by(
    "a decision among replicas", "leave out skip, closure, on_skip, incident_log and watch_ranks"
)
def require_replicas(model: Model) -> None:
    """Or the replicas would decide apart, only because this torch does not tell of them."""
    for wrapper in model.wrappers:
        wrapper.require_replicas()


def is_under_join(model: Model) -> bool:
    return bool(_joined_units(model))


def _under_join(gradients: Gradients) -> set[frozenset[int]]:
    return {axis_of(ddp.group_of(unit)).ranks for unit in _joined_units(gradients.model)}


def replicas_of(gradients: Gradients, order: float) -> Chain:
    """The groups of this stage that the norm's all-reduce leaves out."""
    route, joined = gradients.plan.route, _under_join(gradients)
    axes = route.replicas if order > 0 else route.everyone
    return tuple(axis for axis in axes if axis.ranks not in joined)


def hops_of(gradients: Gradients) -> list[collectives.Hop]:
    route, joined = gradients.plan.route, _under_join(gradients)
    axes = (axis for axis in route.everyone if axis in route.common or axis.ranks not in joined)
    return route.hops(gradients.device, tuple(axes))


def hops_to_agree(gradients: Gradients) -> list[collectives.Hop]:
    """Over these, all ranks end up with the same facts."""
    return hops_of(gradients) * gradients.plan.route.rounds_to_agree


def check_skip_can_reach(gradients: Gradients) -> None:
    route = gradients.plan.route
    named = route.everyone or any(layout.axes or layout.mesh for layout in gradients.plan.layouts)
    if not named and world_size() > 1:
        require_replicas(gradients.model)
        raise ValueError(
            "`skip` has to reach every rank that holds the model, but these parameters name no "
            "group. Pass process_group to the GradClipper, or build it from the DDP module."
        )
    if is_under_join(gradients.model):
        raise ValueError(
            "`skip` cannot reach ranks that have run out of data under DDP's Join. Leave it out, "
            f"or give every rank the same number of batches. {AFTER_JOIN}"
        )


def warn_if_ranks_are_left_out(gradients: Gradients) -> None:
    """For a decision that is meant for all ranks. Separate jobs look the same, so it only warns."""
    route = gradients.plan.route
    if route.scope.whole is None and route.reached < world_size():
        require_replicas(gradients.model)
        groups = " and ".join(map(str, dict.fromkeys(route.everyone))) or "no other rank"
        warn_once(
            f"This GradClipper's decision to skip reaches only {route.reached} of {world_size()} "
            f"ranks: from here, {groups}. If the others hold this model too, as along a "
            "sequence-parallel axis, they would step while these skip. Pass process_group, with "
            "all the ranks that hold this model.",
            never_raise=True,
        )
    if any(map(ddp.has_left_a_join, _joined_units(gradients.model))):
        warn_once(
            "DDP still looks as it does under Join, so each replica decides alone whether to "
            f"skip. {AFTER_JOIN}",
            never_raise=True,
        )
