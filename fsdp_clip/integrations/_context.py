"""What a trainer knows of a step, as the context of its incidents. It is read only for those."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from fsdp_clip._diagnose.context import FromTrainer

_MOST_PARTS = 1024  # a loop may run backward without ever stepping


class StepLoss:
    """The losses of one step's micro-batches, which add up to this rank's loss."""

    def __init__(self) -> None:
        self._parts: deque[Tensor] = deque(maxlen=_MOST_PARTS)
        self._is_closed = False

    def add(self, loss: Tensor) -> None:
        if self._is_closed:
            self._parts.clear()
        self._parts.append(loss.detach())
        self._is_closed = False

    def close(self) -> list[Tensor]:
        """Those so far. The next one that is added belongs to a new step."""
        self._is_closed = True
        return list(self._parts)


def context_of(
    step: int | None,
    optimizers: Iterable[Any],
    losses: list[Tensor],
    loss_factor: Callable[[], float] | None = None,
) -> FromTrainer:
    """`loss_factor` tells by what the sum of `losses` is too large."""

    def read() -> dict[str, Any]:
        facts = {}
        if losses:
            parts = (loss.to_local() if hasattr(loss, "to_local") else loss for loss in losses)
            total = sum(part.sum().item() for part in parts)
            facts["loss"] = total / loss_factor() if loss_factor else total
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if groups and "lr" in groups[0]:
            facts["lr"] = groups[0]["lr"]
        return facts

    return FromTrainer(step, read)
