"""Which ranks share one decision to skip a step.

The norm's all-reduce leaves out the replicas, as they have the same norm. A decision must reach
them too: one bad gradient on one replica would otherwise leave the weights different for good.
"""

from __future__ import annotations

from typing import Any

import torch

from . import devices
from .collectives import Peers
from .gradients import Gradients
from .internals import fake_mode, needed_by
from .layout import world_axis, world_size
from .model import Model
from .route import Chain, Route
from .warn import warn_once
from .wrappers import ddp
from .wrappers.ddp import DDP

AFTER_JOIN = "After the join has ended, call model.join(enable=False) on every rank."


def peers_of(gradients: Gradients) -> Peers:
    """All the ranks that share the decision on these gradients."""
    route, joined = gradients.plan.route, _ranks_under_join(gradients)
    axes = (axis for axis in route.everyone if axis in route.common or axis.ranks not in joined)
    return route.all_peers(gradients.device, tuple(axes))


def replicas_of(gradients: Gradients, order: float) -> Chain:
    """The groups of those ranks that the norm's all-reduce leaves out, within this stage."""
    route = gradients.plan.route
    axes = route.replicas if order > 0 else route.everyone
    if axes and (joined := _ranks_under_join(gradients)):
        return tuple(axis for axis in axes if axis.ranks not in joined)
    if len(axes) > 1 and not route.between_stages and not any(axis.foreign for axis in axes):
        return tuple(filter(None, [world_axis()]))  # `PeersCheck` has found that to be one job
    return axes


def units_under_join(model: Model) -> list[Any]:
    """Under DDP's `Join`, a rank that has run out of data answers only DDP's own collectives."""
    wrappers = [wrapper for wrapper in model.wrappers if isinstance(wrapper, DDP)]
    return [unit for wrapper in wrappers for unit in wrapper.units_under_join()]


def _ranks_under_join(gradients: Gradients) -> set[frozenset[int]]:
    units = [] if gradients.plan.route.scope.whole else units_under_join(gradients.model)
    if any(map(ddp.has_left_a_join, units)):
        warn_once(
            "DDP still looks as it does under Join, so each replica decides alone whether to "
            f"skip. {AFTER_JOIN}",
            never_raise=True,
        )
    return {ddp.replicas_of_unit(unit).ranks for unit in units}


@needed_by("a decision among replicas", "pass process_group to the GradClipper")
def require_replicas(model: Model) -> None:
    """Raise if this torch hides where the replicas are. They would decide apart."""
    for wrapper in model.wrappers:
        wrapper.require_replicas()


class PeersCheck:
    """Refuses a decision that would reach some ranks and not others.

    A model that has no group at all decides alone, and so does DDP under `Join`.
    """

    def __init__(self) -> None:
        self._passed: Route | None = None
        self._stages_agree = False

    def __call__(self, model: Model, route: Route, device: torch.device) -> None:
        """In a pipeline, every rank must call this."""
        if route is self._passed or route.scope.whole:
            return
        if route.reached < (ranks := world_size()):
            require_replicas(model)
        reached = self._fewest_reached(route, device, ranks)
        if reached >= ranks:
            self._passed = route
        elif any(axis.size > 1 for axis in route.everyone) and not units_under_join(model):
            raise ValueError(
                f"This GradClipper's decision to skip would reach only {reached} of {ranks} ranks. "
                "If the others are pipeline stages, pass pp_mesh. Pass process_group if that is "
                "not enough, with all the ranks that hold this model: the world, or this job's "
                "ranks if there are several jobs."
            )

    def _fewest_reached(self, route: Route, device: torch.device, ranks: int) -> int:
        """One stage may have fewer groups than the others, and must not raise alone."""
        stages = route.between_stages
        if not stages or stages.size == ranks or self._stages_agree:
            return route.reached
        if fake_mode() or devices.is_capturing(device):  # no value can be read
            return route.reached
        reached = -int(route.peers(device, [stages]).largest([-route.reached]))
        self._stages_agree = reached == ranks
        return reached


def check_can_reach(gradients: Gradients, what: str) -> None:
    """Raise if `what`, which is one rank's own argument, could not reach all the others."""
    plan = gradients.plan
    has_groups = plan.route.everyone or any(layout.axes or layout.mesh for layout in plan.layouts)
    if not has_groups and world_size() > 1:
        raise ValueError(
            f"`{what}` has to reach every rank that holds the model, but these parameters belong "
            "to no group. Pass process_group to the GradClipper, or build it from the DDP module."
        )
    if units_under_join(gradients.model):
        raise ValueError(
            f"`{what}` cannot reach ranks that have run out of data under DDP's Join. Leave it "
            f"out, or give every rank the same number of batches. {AFTER_JOIN}"
        )


def check_all_would_rerun(model: Model, route: Route) -> None:
    """Raise unless all ranks would run a closure again. One that did not would hang the rest."""
    if units_under_join(model):
        raise ValueError(
            "Under DDP's Join, the ranks cannot agree to run a closure again. Leave it out, or "
            f"give every rank the same number of batches. {AFTER_JOIN}"
        )
    if not route.scope.whole and route.reached < world_size():
        raise ValueError(
            f"A closure may have to run again on every rank, but that decision would reach only "
            f"{route.reached} of {world_size()}, and the others would hang. Pass process_group "
            "to the GradClipper, with all the ranks that hold this model."
        )
