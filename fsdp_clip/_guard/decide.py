"""From the norms to a decision. This is a pure function, without a host sync."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine.measure import Norms
from .._engine.scale import coefficient
from .._rules.rule import Rule, RuleState
from .._rules.sigmas import Sigmas
from . import limits
from .state import State


class Decision(NamedTuple):
    thresholds: Tensor  # one for each group, or one in all
    scales: Tensor  # for this replica
    least_scales: Tensor  # for the replica with the largest norms; mostly `scales` itself
    skip_limit: float | Tensor
    finite: Tensor  # the flags are 0-dim
    accepted: Tensor
    clip_state: RuleState  # to be kept if the step is accepted
    skip_state: RuleState  # to be kept if the norm is finite


def decide(norms: Norms, limit: limits.Limit, skip_above: float | Rule, state: State) -> Decision:
    columns = norms.columns
    total = norms.total
    clipped = columns.groups or columns.total
    shared = norms.values[clipped.start : clipped.stop]
    scalable = accepted = finite = total <= norms.largest
    if columns.outsiders:
        scalable = accepted = finite = finite & (norms.values[columns.outsiders.start] < math.inf)

    skip_limit: float | Tensor
    skip_state: RuleState = {}
    if isinstance(skip_above, Sigmas) and skip_above.floor is None:
        skip_above = skip_above._with_floor(_floor_from(limit, total))
    if isinstance(skip_above, Rule):
        skip_limits, skip_state = limits.run(skip_above, total[None], state.skip_rule)
        skip_limit = skip_limits[0]
    else:
        skip_limit = skip_above
    if isinstance(skip_limit, Tensor) or skip_limit < math.inf:
        accepted = accepted & (total <= skip_limit)
    if columns.skip:
        accepted = accepted & (norms.values[columns.skip.start] == 0)

    clip_state: RuleState = {}
    usable: Tensor | None
    if isinstance(limit, Rule):
        thresholds, clip_state = limits.run(limit, shared, state.clip_rule)
        usable = (thresholds >= 0).all()
    else:
        thresholds = limits.as_vector(limit, shared)
        # A tensor on an accelerator cannot be checked beforehand, and NaN must not get through.
        given = limit if isinstance(limit, list) else [limit]
        usable = ~thresholds.isnan().any() if any(map(torch.is_tensor, given)) else None
    if usable is not None:
        scalable, accepted = scalable & usable, accepted & usable

    scales = least = _scales(limit, thresholds, shared, scalable)
    if norms.own is not norms.values:  # as under local SGD, where replicas differ for good reason
        scales = _scales(limit, thresholds, norms.own[clipped.start : clipped.stop], scalable)
    return Decision(thresholds, scales, least, skip_limit, finite, accepted, clip_state, skip_state)


def _floor_from(limit: limits.Limit, like: Tensor) -> float | Tensor:
    """A step that needs no clipping is no spike."""
    if isinstance(limit, Tensor):
        return limits.as_vector(limit, like).nan_to_num(0, 0, 0)
    return limit if isinstance(limit, float) and limit < math.inf else 0.0


def _scales(limit: limits.Limit, thresholds: Tensor, norms: Tensor, scalable: Tensor) -> Tensor:
    if isinstance(limit, Rule):
        scales = torch.where(thresholds < norms, thresholds / (norms + limit._epsilon), 1)
    else:
        scales = coefficient(thresholds, norms)
    return torch.where(scalable, scales, limits.as_vector(1.0, norms))
