"""From the norms to a decision: scale the gradients, or skip the step.

`decide` is a pure function, and makes no host sync. It works on tensors. For a fixed `max_norm` on
the CPU the same code runs on Python numbers, as a dozen operators take a fifth of a small call.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import devices
from .._core.norms import Norms
from .._core.scale import coefficient
from .loss import Losses
from .options import Limit
from .rules import Rule, RuleState, run_rule, run_skipping_rule
from .state import State

Value = Any  # a tensor, or a Python number or bool in its place


class Decision(NamedTuple):
    """What is to happen in one step. It holds no gradient, so it may outlive the call."""

    norms: Norms
    total: Value  # the total norm
    finite: Value  # the gradients are
    accepted: Value  # the step is to be taken
    skip_limit: Value
    thresholds: Value  # one for each group, or one in all
    scales: Value  # likewise, for this replica
    least_scales: Value  # for the replica with the largest norms; mostly `scales` itself
    clip_state: RuleState  # of the `max_norm` rule, to be kept if the step is accepted
    skip_state: RuleState  # of the `skip_above` rule, to be kept if the norm is finite
    losses: Losses | None  # if an option needs them

    @property
    def is_spike(self) -> Value:
        """Whether the norm or the loss is above its limit."""
        is_above = self.total > self.skip_limit
        if self.losses and self.losses.is_too_high is not None:
            is_above = self.losses.is_too_high | is_above
        return self.finite & is_above

    def reason(self) -> str:
        """Why the step is skipped, if it is. This syncs with the host."""
        if not self.finite:
            return "nonfinite"
        if not self.total <= self.skip_limit:
            return "spike"
        return "loss" if self.losses and self.losses.is_too_high else "requested"

    def loss(self) -> tuple[float | None, float]:
        """The mean loss, if an option needs it, and its limit. This syncs with the host."""
        if self.losses is None:
            return None, math.inf
        return self.losses.mean.item(), float(self.losses.limit)


def decide(
    norms: Norms, limit: Limit, skip_above: float | Rule, state: State, losses: Losses | None
) -> Decision:
    """Decide on a step with these norms. The rules' states are read, but not changed."""
    columns = norms.columns
    is_fixed = isinstance(limit, float) and not columns.groups
    as_numbers = is_fixed and devices.is_host(norms.values.device)
    values = norms.values.tolist() if as_numbers else norms.values

    total = values[columns.total.start]
    finite = total <= norms.largest
    if columns.unclipped:
        finite = finite & (values[columns.unclipped.start] < math.inf)

    scalable = accepted = finite
    skip_limit, skip_state = _skip_limit(skip_above, limit, norms, state)
    if as_numbers:
        skip_limit = float(skip_limit)
    if isinstance(skip_limit, Tensor) or skip_limit != math.inf:
        accepted = accepted & (total <= skip_limit)
    if columns.skip:
        accepted = accepted & (values[columns.skip.start] == 0)
    if losses and (is_too_high := losses.is_too_high) is not None:
        accepted = accepted & (not is_too_high if as_numbers else ~is_too_high)

    by_group = columns.groups or columns.total
    clipped = by_group.start if as_numbers else slice(by_group.start, by_group.stop)
    shared = values[clipped]
    thresholds, usable, clip_state = _thresholds(limit, shared, state)
    if usable is not None:
        scalable, accepted = scalable & usable, accepted & usable

    scales = least = _scales(limit, thresholds, shared, scalable)
    if norms.own is not norms.values:  # as under local SGD, where replicas differ for good reason
        own = norms.own.tolist() if as_numbers else norms.own
        scales = _scales(limit, thresholds, own[clipped], scalable)
    return Decision(
        norms,
        total,
        finite,
        accepted,
        skip_limit,
        thresholds,
        scales,
        least,
        clip_state,
        skip_state,
        losses,
    )


def _skip_limit(
    skip_above: float | Rule, limit: Limit, norms: Norms, state: State
) -> tuple[Value, RuleState]:
    if not isinstance(skip_above, Rule):
        return skip_above, {}
    total = norms.values[: norms.columns.total.stop]
    return run_skipping_rule(
        skip_above, total, state.skip_rule, lambda: _default_floor(limit, total)
    )


def _default_floor(limit: Limit, like: Tensor) -> float | Tensor:
    """A step that needs no clipping is no spike, so the floor is `max_norm` if that is fixed."""
    if isinstance(limit, Tensor):
        return _as_vector(limit, like).nan_to_num(0, 0, 0)
    return limit if isinstance(limit, float) and limit < math.inf else 0.0


def _thresholds(limit: Limit, norms: Value, state: State) -> tuple[Value, Tensor | None, RuleState]:
    """The thresholds, whether they are valid if that is in doubt, and the rule's new state."""
    if isinstance(limit, Rule):
        thresholds, new_state = run_rule(limit, norms, state.clip_rule)
        return thresholds, (thresholds >= 0).all(), new_state
    if not isinstance(norms, Tensor):
        return limit, None, {}
    thresholds = _as_vector(limit, norms)
    # A tensor on an accelerator could not be checked beforehand, and a NaN must not get through.
    has_tensors = any(map(torch.is_tensor, limit if isinstance(limit, list) else [limit]))
    return thresholds, ~thresholds.isnan().any() if has_tensors else None, {}


def _scales(limit: Limit, thresholds: Value, norms: Value, scalable: Value) -> Value:
    """What to multiply the gradients by, which is 1 unless they are `scalable`."""
    if isinstance(limit, Rule):
        scales = torch.where(thresholds < norms, thresholds / (norms + limit._epsilon), 1)
    else:
        scales = coefficient(thresholds, norms)
    if not isinstance(scales, Tensor):
        return scales if scalable else 1.0
    return torch.where(scalable, scales, _as_vector(1.0, norms))


def _as_vector(limit: float | Tensor | list[float | Tensor], like: Tensor) -> Tensor:
    """Fixed thresholds as a vector with the device and dtype of `like`. It may be a cached one."""
    device, dtype = like.device, like.dtype
    limits = limit if isinstance(limit, list) else [limit]
    if any(isinstance(each, Tensor) for each in limits):
        return torch.cat(
            [
                devices.move(each, device).to(dtype)[None]
                if isinstance(each, Tensor)
                else _as_vector(each, like)
                for each in limits
            ]
        )

    def make() -> Tensor:
        if len(limits) == 1:
            return torch.full((1,), float(limits[0]), dtype=dtype, device=device)
        return devices.upload(limits, device, dtype)

    return devices.kept((_as_vector, *limits), device, make)
