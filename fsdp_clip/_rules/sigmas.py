"""A threshold that lies some standard deviations above the recent norms."""

from __future__ import annotations

import copy
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.arguments import operand, whole_number
from . import window
from .rule import Rule, RuleState, unless_zero

_FIRST = 16  # values to record before there is a threshold
_LEAST_SIGMA = 0.05  # as a share of the mean, or a very steady run would skip on noise


@dataclass(frozen=True)
class Sigmas(Rule):
    """The mean of the recent norms plus `k` standard deviations. It is made for `skip_above`.

    A norm above the threshold is recorded as the threshold, so that one spike does not hide the
    next, and a lasting rise is still followed.

    Args:
        k: How many standard deviations above the mean make a spike.
        window: How many norms to remember. It is at least 16, and there is no threshold before.
        floor: The least threshold. As `skip_above`, it defaults to the clipper's `max_norm` if that
            is one finite number or tensor, and else to 0. So a run whose norms are mostly tiny, as
            in reinforcement learning, does not skip the few steps that carry a signal.
    """

    k: float = 6.0
    window: int = 128
    _: KW_ONLY
    floor: float | None = None

    def __post_init__(self) -> None:
        if not 0 < operand(self.k, "k") < math.inf:
            raise ValueError(f"k must be finite and above 0, not {self.k}.")
        whole_number(self.window, "window", _FIRST)
        if self.floor is not None and not 0 <= operand(self.floor, "floor") < math.inf:
            raise ValueError(f"floor must be finite and 0 or more, not {self.floor}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"floor": 0.0, **state})  # the second release had none

    def _with_floor(self, floor: float | Tensor) -> Sigmas:
        """A copy for one step. The constructor's check of a tensor would cost a host sync."""
        rule = copy.copy(self)
        object.__setattr__(rule, "floor", floor)
        return rule

    def init(self, count: int) -> RuleState:
        return window.empty(count, self.window)

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        values, recorded = state["values"], state["recorded"]
        floor = 0.0 if self.floor is None else self.floor
        size = recorded.clamp(1, self.window)
        mean = values.sum(1) / size
        deviations = (values - mean[:, None]) * window.filled(state)
        sigma = (deviations.square().sum(1) / size).sqrt().maximum(_LEAST_SIGMA * mean)
        thresholds = (mean + self.k * sigma).clamp(min=floor)
        thresholds = thresholds.masked_fill(recorded < _FIRST, math.inf)

        new = window.with_value(state, norms.minimum(thresholds))
        # No threshold has held back the first values, so they are capped once, in hindsight.
        median = new["values"][:, :_FIRST].sort(1).values[:, (_FIRST - 1) // 2]
        cap = torch.where(new["recorded"] == _FIRST, (10 * median).clamp(min=floor), math.inf)
        new["values"] = new["values"].minimum(cap[:, None])
        return thresholds, unless_zero(norms, new, state)
