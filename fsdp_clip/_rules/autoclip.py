"""AutoClip (Seetharaman et al., 2020): clip to a percentile of the norms so far."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from .._base.arguments import operand, whole_number
from . import window
from .rule import Rule, RuleState, unless_zero


@dataclass(frozen=True)
class AutoClip(Rule):
    """Clips to a percentile of the recent norms, this step's included.

    Args:
        percentile: From 0 to 100, interpolated linearly. At 10, about nine steps in ten clip.
        window: How many norms to remember. The paper keeps all of them.
    """

    percentile: float = 10.0
    window: int = 1000

    _only_clips = True

    def __post_init__(self) -> None:
        if not 0 <= operand(self.percentile, "percentile") <= 100:
            raise ValueError(f"percentile must be between 0 and 100, not {self.percentile}.")
        whole_number(self.window, "window", 1)

    def init(self, count: int) -> RuleState:
        return window.empty(count, self.window)

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        new = unless_zero(norms, window.with_value(state, norms), state)
        ordered = new["values"].masked_fill(~window.filled(new), math.inf).sort(1).values
        last = (new["recorded"].clamp(1, self.window) - 1).to(norms.dtype)
        place = (last * self.percentile / 100)[:, None]
        low, high = (ordered.gather(1, index.long()) for index in (place.floor(), place.ceil()))
        return low.where(low == high, low.lerp(high, place.frac()))[:, 0], new
