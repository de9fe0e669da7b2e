"""Which ranks share one decision, beyond those that the norm's all-reduce already joins."""

from __future__ import annotations

from typing import Any

import torch

from .._base import devices
from .._base.warn import warn_once
from .._model.model import Model
from .._model.wrappers import DDP
from .._ranks import collectives, exchange
from .._ranks.axis import axis_of, world, world_size
from .._ranks.cover import Chain
from .._ranks.route import Route
from .._torch import ddp, modes
from .._torch.absent import needed_by
from .gradients import Gradients

AFTER_JOIN = "After the join has ended, call model.join(enable=False) on every rank."


def ddp_units(model: Model) -> list[Any]:
    return [unit for each in model.wrappers if type(each) is DDP for unit in each.units]


def _joined_units(model: Model) -> list[Any]:
    """Under DDP's `Join`, a rank that has run out of data answers only DDP's own collectives."""
    return list(filter(ddp.is_under_join, ddp_units(model)))


@needed_by("a decision among replicas", "pass process_group to the GradClipper")
def require_replicas(model: Model) -> None:
    """Or the replicas would decide apart, only because this torch does not tell of them."""
    for wrapper in model.wrappers:
        wrapper.require_replicas()


def is_under_join(model: Model) -> bool:
    return bool(_joined_units(model))


def _under_join(gradients: Gradients) -> set[frozenset[int]]:
    if gradients.plan.route.scope.whole:
        return set()
    joined = _joined_units(gradients.model)
    if any(map(ddp.has_left_a_join, joined)):
        warn_once(
            "DDP still looks as it does under Join, so each replica decides alone whether to "
            f"skip. {AFTER_JOIN}",
            never_raise=True,
        )
    return {axis_of(ddp.group_of(unit)).ranks for unit in joined}


def replicas_of(gradients: Gradients, order: float) -> Chain:
    """The groups of this stage that the norm's all-reduce leaves out, or one that has them all."""
    route = gradients.plan.route
    axes = route.replicas if order > 0 else route.everyone
    if axes and (joined := _under_join(gradients)):
        return tuple(axis for axis in axes if axis.ranks not in joined)
    if len(axes) > 1 and not route.between_stages and not any(axis.foreign for axis in axes):
        return tuple(filter(None, [world()]))  # which `ReachCheck` has found to be one job
    return axes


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
        raise ValueError(
            "`skip` has to reach every rank that holds the model, but these parameters name no "
            "group. Pass process_group to the GradClipper, or build it from the DDP module."
        )
    if is_under_join(gradients.model):
        raise ValueError(
            "`skip` cannot reach ranks that have run out of data under DDP's Join. Leave it out, "
            f"or give every rank the same number of batches. {AFTER_JOIN}"
        )


class ReachCheck:
    """Refuses a decision that some ranks would share, and others not hear of.

    A model that names no other rank decides alone, and so does DDP under `Join`.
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
        elif any(axis.size > 1 for axis in route.everyone) and not is_under_join(model):
            raise ValueError(
                f"This GradClipper's decision to skip would reach only {reached} of {ranks} ranks. "
                "If the others are pipeline stages, pass pp_mesh. Pass process_group if that is "
                "not enough, with all the ranks that hold this model: the world, or this job's "
                "ranks if there are several jobs."
            )

    def _fewest_reached(self, route: Route, device: torch.device, ranks: int) -> int:
        """One stage may name fewer groups than the others, and must not raise alone."""
        stages = route.between_stages
        if not stages or stages.size == ranks or self._stages_agree:
            return route.reached
        if modes.fake_mode() or devices.is_capturing(device):  # no value can be read
            return route.reached
        reached = -int(exchange.largest([-route.reached], route.hops(device, (stages,))))
        self._stages_agree = reached == ranks
        return reached
