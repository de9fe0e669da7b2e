"""The step's loss: how it reaches all ranks, and whether it is too high to take the step.

Some of a step's all-reduces take maxima, so they cannot add up a mean. Each rank therefore has an
entry of its own, in which all others leave zeros.
"""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import devices
from .._core.arguments import as_scalar, is_flag
from .._core.slots import LOSS_ENTRY
from .rules import Rule, RuleState, run_skipping_rule

Loss = float | Tensor | None


def loss_entry(loss: Any, device: torch.device) -> list[float | Tensor]:
    """What this rank all-reduces: its loss's size, whether it is negative, and that it has one."""
    if loss is None:
        return [0.0] * LOSS_ENTRY
    if isinstance(loss, Tensor) and loss.is_floating_point():
        loss = as_scalar(loss, "loss")
        loss = loss.item() if devices.is_host(loss.device) else devices.move(loss, device)
    elif isinstance(loss, numbers.Real) and not is_flag(loss):
        loss = float(loss)
    else:
        found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            "The loss must be a number, a 0-dim floating-point tensor, or None on a stage that has "
            f"none, but is a {found}. Pass that as loss=, or return it from the closure."
        )
    return [abs(loss), loss < 0, 1.0]


class Losses(NamedTuple):
    """The losses of one step, which are the same on every rank."""

    by_rank: Tensor  # by global rank, and 0 for one that has none
    has_one: Tensor  # by global rank, 1 or 0
    ranks: Tensor  # how many have one
    mean: Tensor  # over those, and NaN if there are none
    limit: float | Tensor = math.inf
    is_too_high: Tensor | None = None  # None without `skip_loss_above`
    rule_state: RuleState | None = None  # to be kept if the mean is finite

    @classmethod
    def of(cls, entries: Tensor) -> Losses:
        sizes, are_negative, has_one = entries[:, -LOSS_ENTRY:].unbind(1)
        by_rank, ranks = sizes * (1 - 2 * are_negative), has_one.sum()
        return cls(by_rank, has_one, ranks, by_rank.sum() / ranks)

    def judged(self, skip_above: float | Rule, state: RuleState) -> Losses:
        """With the verdict of `skip_loss_above`. A loss that is not finite is too high."""
        limit: Any = skip_above
        new_state = None
        if isinstance(skip_above, Rule):
            # A loss may be negative, so there is no floor.
            limit, new_state = run_skipping_rule(
                skip_above, self.mean[None], state, lambda: -math.inf
            )
        is_too_high = ~((self.mean <= limit) & self.mean.isfinite()) & (self.ranks > 0)
        return self._replace(limit=limit, is_too_high=is_too_high, rule_state=new_state)

    def as_numbers(self) -> dict[int, float]:
        """By rank, for those that have one. This syncs with the host."""
        rows = torch.stack([self.by_rank, self.has_one], 1).tolist()
        return {rank: loss for rank, (loss, has_one) in enumerate(rows) if has_one}
