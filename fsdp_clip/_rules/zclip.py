"""ZClip (Kumar et al., 2025): pull a spike back to the run's moving mean."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.arguments import non_negative, operand, whole_number
from .rule import Rule, RuleState, unless_zero, zeros

STATISTICS = ("norm_count", "norm_mean", "norm_variance")


@dataclass(frozen=True)
class ZClip(Rule):
    """Clips a norm that lies far above the moving mean, and the harder the farther it lies.

    Args:
        max_norm: The threshold during warm-up, and a cap after it. `None` lifts both.
        alpha: How much of the moving mean and variance each step keeps.
        z_threshold: How many standard deviations above the mean make a spike.
        warmup_steps: How many norms to collect before adapting.
        restart_after: Warm up again after this many spikes in a row. Without it, a lasting rise
            far beyond the deviation is clipped for good.
    """

    max_norm: float | None = 1.0
    alpha: float = 0.97
    z_threshold: float = 2.5
    warmup_steps: int = 25
    restart_after: int | None = None

    _epsilon = 1e-6
    _only_clips = True

    def __post_init__(self) -> None:
        if self.max_norm is not None:
            non_negative(self.max_norm, "max_norm")
        if not 0 <= operand(self.alpha, "alpha") <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}.")
        if not 0 < operand(self.z_threshold, "z_threshold") < math.inf:
            raise ValueError(f"z_threshold must be finite and above 0, not {self.z_threshold}.")
        whole_number(self.warmup_steps, "warmup_steps", 1)
        if self.restart_after is not None:
            whole_number(self.restart_after, "restart_after", 1)

    def init(self, count: int) -> RuleState:
        keys = (*STATISTICS, "spikes_in_a_row") if self.restart_after else STATISTICS
        return {key: zeros(count) for key in keys}

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        count, mean, variance = (state[key] for key in STATISTICS)
        count = count * (mean > 0)  # a stored state may come from a warm-up of zeros
        cap = math.inf if self.max_norm is None else float(self.max_norm)
        warm = count >= self.warmup_steps
        sigma = variance.sqrt()
        z = (norms - mean) / (sigma + self._epsilon)
        spike = warm & (z > self.z_threshold)
        target = torch.where(spike, mean + self.z_threshold**2 * sigma / z, norms)
        thresholds = torch.where(warm & (norms < math.inf), target.clamp(max=cap), cap)

        # At a rate of 1/n this is Welford's update, so the warm-up's norms need not be stored.
        rate = torch.where(warm, 1 - self.alpha, (count + 1).reciprocal())
        new_mean = mean + rate * (target - mean)
        spread = (target - new_mean) * (target - torch.where(warm, new_mean, mean))
        statistics = count + 1, new_mean, (1 - rate) * variance + rate * spread
        new = dict(zip(STATISTICS, statistics, strict=True))
        if self.restart_after:
            new["spikes_in_a_row"] = streak = (state["spikes_in_a_row"] + 1) * spike
            goes_on = streak < self.restart_after
            new = {key: value * goes_on for key, value in new.items()}
        return thresholds, unless_zero(norms, new, state)
