"""GradScaler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState


def scale_and_tracker(scaler: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tensors in which it keeps its scale, and its steps since the last overflow."""
    if scaler._scale is None:  # a pipeline stage that has no loss to scale
        type(scaler).scale(scaler, torch.ones((), device=device))
    return scaler._scale, scaler._growth_tracker


def unscaled_optimizers(scaler: Any) -> frozenset[int]:
    """The ids of the optimizers that it has unscaled since its last update."""
    states = scaler._per_optimizer_states.items()
    return frozenset(key for key, state in states if state["stage"] is not OptState.READY)


def record_unscaled(scaler: Any, optimizer: object, found_inf: Tensor) -> None:
    """Leave `scaler` as if its own `unscale_` had come to the verdict `found_inf`."""
    scaler._per_optimizer_states[id(optimizer)] = {
        "stage": OptState.UNSCALED,
        "found_inf_per_device": {found_inf.device: found_inf},
    }


@contextlib.contextmanager
def switched_off(scaler: Any) -> Iterator[None]:
    """Inside, `scaler.step` only steps, and `unscale_` and `update` do nothing."""
    scaler._enabled = False
    try:
        yield
    finally:
        scaler._enabled = True
