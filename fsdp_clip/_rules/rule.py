"""The base class of all rules."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

RuleState = dict[str, Tensor]


class Rule:
    """Sets a threshold for each group from the norms that the run has had so far.

    Subclass it, and give an instance to `GradClipper` as `max_norm` or `skip_above`. Use tensor
    operations only: looking at a value costs a host sync. Keep nothing on `self` that changes,
    because the clipper owns the state, saves it, and discards that of a skipped step.
    """

    _epsilon: ClassVar[float] = 0.0  # added to a norm before a threshold is divided by it
    _clip_by: ClassVar[str | None] = None  # the groups that it needs unless it is given others
    _only_clips: ClassVar[bool] = False  # its thresholds are too low to skip by

    def init(self, count: int) -> dict[str, Tensor]:
        """The first state for `count` groups. It keeps these keys, shapes and dtypes for good."""
        return {}

    def update(self, norms: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """From `[count]` norms, which may be non-finite: `[count]` thresholds, and the new state.

        A norm n above its threshold t is scaled by t / n. A NaN or negative threshold skips.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no update(norms, state). Define it to return the "
            "thresholds and the new state."
        )


def zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


def unless_zero(norms: Tensor, new: RuleState, old: RuleState) -> RuleState:
    """The new state, but the old one for groups whose norm is 0, which tells nothing of its scale.

    Tied rewards, an idle expert and the first step of LoRA all give such a norm.
    """
    seen = norms > 0
    return {
        key: torch.where(seen.view(-1, *[1] * (value.ndim - 1)), value, old[key])
        for key, value in new.items()
    }
