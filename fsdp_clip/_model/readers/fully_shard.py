"""fully_shard: its sharded parameters are DTensors, but its modules do not always show them."""

from __future__ import annotations

from itertools import chain, filterfalse
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._ranks.axis import Axis, axis_of
from ..._torch import fully_shard
from ..._torch.classes import FSDPModule

if TYPE_CHECKING:
    from ..description import Description
    from ..survey import Survey

UNIT: Any = FSDPModule


def visit(units: list[Any], survey: Survey, checked: bool) -> None:
    groups, unsharded, accumulating = survey.notes.get(UNIT) or _look_inside(units, survey)
    if checked:
        # Copying a list fetches its items from memory all at once, and not one after another.
        if fully_shard.await_reduction(groups, unsharded.copy(), accumulating):
            raise RuntimeError(
                "fully_shard has not reduced these gradients: the last backward ran with gradient "
                "sync off. Call set_requires_gradient_sync(True) before the last backward of a "
                "step, and clip after it."
            )
        fully_shard.wait_for_reductions(groups)
    # After a forward, or without reshard_after_backward, a module shows gradless copies.
    for group in filterfalse(attrgetter("is_sharded"), groups):
        pairs = fully_shard.hidden_shards(group)
        survey.replaced.update((id(shown), sharded) for shown, sharded in pairs)


def _look_inside(units: list[Any], survey: Survey) -> tuple[list[Any], list[Tensor], list[Any]]:
    groups = list(chain.from_iterable(map(fully_shard.param_groups, units)))
    unsharded = [param for group in groups for param in fully_shard.unsharded_parameters(group)]
    accumulating = list(chain.from_iterable(map(fully_shard.accumulating_parameters, groups)))
    found = groups, [param for param in unsharded if param is not None], accumulating
    if len(found[1]) == len(unsharded):  # each is made in its first forward, and then stays
        survey.notes[UNIT] = found
    return found


def describe(unit: Any, description: Description) -> None:
    """The DTensors tell their own layouts."""


def before_reduction(unit: Any) -> list[Tensor | None]:
    groups = fully_shard.param_groups(unit)
    return [param for group in groups for param in fully_shard.unsharded_parameters(group)]


def data_axes(unit: Any) -> list[Axis]:
    meshes = (m for group in fully_shard.param_groups(unit) for m in fully_shard.meshes_of(group))
    return [axis_of(mesh.get_group(index)) for mesh in meshes for index in range(mesh.ndim)]
