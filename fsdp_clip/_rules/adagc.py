"""AdaGC (Wang et al., 2025): hold each tensor to a moving average of its own norms."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._base.arguments import operand, whole_number
from .rule import Rule, RuleState, unless_zero, zeros


@dataclass(frozen=True)
class AdaGC(Rule):
    """Clips each group to `ratio` times its own average. `clip_by` defaults to "parameters".

    Args:
        ratio: How far above its average a norm may lie.
        beta: How much of the average each step keeps.
        warmup_steps: For this many steps, all groups are clipped together to `warmup_max_norm`.
            A group's average then starts at the smallest clipped norm that it had.
        restart_after: After this many steps in a row at over twice its threshold, a group's
            average jumps to its norm. The paper lacks this, which `None` follows. Its averages
            grow by 0.04% a step at most, so that the A matrices of LoRA never train.
    """

    ratio: float = 1.04
    beta: float = 0.99
    warmup_steps: int = 100
    warmup_max_norm: float = 1.0
    restart_after: int | None = 25

    _clip_by = "parameters"
    _only_clips = True

    def __post_init__(self) -> None:
        if not 0 < operand(self.ratio, "ratio") < math.inf:
            raise ValueError(f"ratio must be finite and above 0, not {self.ratio}.")
        if not 0 <= operand(self.beta, "beta") <= 1:
            raise ValueError(f"beta must be between 0 and 1, not {self.beta}.")
        whole_number(self.warmup_steps, "warmup_steps", 0)
        if not operand(self.warmup_max_norm, "warmup_max_norm") > 0:
            raise ValueError(f"warmup_max_norm must be above 0, not {self.warmup_max_norm}.")
        if self.restart_after is not None:
            whole_number(self.restart_after, "restart_after", 1)

    def init(self, count: int) -> RuleState:
        return {
            "average": zeros(count),  # 0 until the group has had a norm
            "far_above": zeros(count, dtype=torch.int64),
            "steps": zeros(dtype=torch.int64),
        }

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        average, warming = state["average"], state["steps"] < self.warmup_steps
        unknown = average == 0
        together = norms * (self.warmup_max_norm / vector_norm(norms)).clamp(max=1)
        apart = (self.ratio * average).masked_fill(unknown, math.inf)
        thresholds = torch.where(warming, together, apart)

        clipped = norms.minimum(thresholds)
        moved = self.beta * average + (1 - self.beta) * clipped
        average = torch.where(
            unknown, clipped, torch.where(warming, average.minimum(clipped), moved)
        )
        streak = (state["far_above"] + 1) * ((norms > 2 * thresholds) & ~warming)
        if self.restart_after:
            restarts = streak >= self.restart_after
            average, streak = torch.where(restarts, norms, average), streak.masked_fill(restarts, 0)
        new = unless_zero(norms, {"average": average, "far_above": streak}, state)
        return thresholds, {**new, "steps": state["steps"] + 1}
