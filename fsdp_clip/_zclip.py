"""ZClip (Kumar et al., 2025): a threshold that follows the run's own norms."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._entry import non_negative, number
from ._scale import EPSILON


@dataclass(frozen=True)
class ZClip:
    """Settings for an adaptive threshold. Give it to `GradClipper`, which keeps the statistics.

    Args:
        max_norm: The threshold during warm-up, and a cap after it. `None` lifts both.
        alpha: How much of the moving mean and variance each step keeps.
        z_threshold: How many standard deviations above the mean make a spike.
        warmup_steps: How many norms to collect before adapting.
    """

    max_norm: float | None = 1.0
    alpha: float = 0.97
    z_threshold: float = 2.5
    warmup_steps: int = 25

    def __post_init__(self) -> None:
        if self.max_norm is not None:
            non_negative(self.max_norm, "max_norm")
        if not 0 <= number(self.alpha, "alpha") <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}.")
        if not 0 < number(self.z_threshold, "z_threshold") < math.inf:
            raise ValueError(f"z_threshold must be finite and above 0, not {self.z_threshold}.")
        if not isinstance(self.warmup_steps, int) or self.warmup_steps < 1:
            raise ValueError(f"warmup_steps must be an int of 1 or more, not {self.warmup_steps}.")


def advance(zclip: ZClip, statistics: Tensor, norm: Tensor, accepted: Tensor) -> Tensor:
    """The threshold for `norm`. If `accepted`, it enters `statistics`: count, mean, variance."""
    count, mean, variance = statistics.unbind()
    cap = math.inf if zclip.max_norm is None else float(zclip.max_norm)
    warm = count >= zclip.warmup_steps
    sigma = variance.sqrt()
    z = (norm - mean) / (sigma + EPSILON)
    spike = warm & (z > zclip.z_threshold)
    target = torch.where(spike, mean + zclip.z_threshold**2 * sigma / z, norm)
    threshold = torch.where(warm & (norm < math.inf), target.clamp(max=cap), cap)

    # At a rate of 1/n this is Welford's update, so the warm-up's norms need not be stored.
    rate = torch.where(warm, 1 - zclip.alpha, (count + 1).reciprocal())
    new_mean = mean + rate * (target - mean)
    spread = (target - new_mean) * (target - torch.where(warm, new_mean, mean))
    updated = torch.stack([count + 1, new_mean, (1 - rate) * variance + rate * spread])
    statistics.copy_(torch.where(accepted, updated, statistics))
    return threshold
