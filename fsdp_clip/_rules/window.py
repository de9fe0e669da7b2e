"""The last few values of each group, in a ring."""

from __future__ import annotations

import torch
from torch import Tensor

from .rule import RuleState, zeros


def empty(count: int, window: int) -> RuleState:
    return {"values": zeros(count, window), "recorded": zeros(count, dtype=torch.int64)}


def places(state: RuleState) -> Tensor:
    return torch.arange(state["values"].size(1), device=state["values"].device)


def filled(state: RuleState) -> Tensor:
    """Which of the values have been recorded."""
    return places(state) < state["recorded"][:, None]


def with_value(state: RuleState, values: Tensor) -> RuleState:
    """The state after each group has recorded its value, in place of its oldest if need be."""
    ring, recorded = state["values"], state["recorded"]
    is_next = places(state) == recorded[:, None] % ring.size(1)
    return {"values": torch.where(is_next, values[:, None], ring), "recorded": recorded + 1}
