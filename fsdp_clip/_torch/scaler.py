"""GradScaler."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import grad_scaler

from .absent import require


class Snapshot(NamedTuple):
    """All that an update changes."""

    scale: Tensor
    tracker: Tensor  # the steps since the last overflow
    states: dict[int, dict[str, Any]]  # by the id of an optimizer


def require_names(scaler: Any) -> None:
    require(scaler, "_scale", "_growth_tracker", "_per_optimizer_states", "_enabled")
    require(scaler, "_check_scale_growth_tracker")
    require(grad_scaler, "OptState.READY", "OptState.UNSCALED", "OptState.STEPPED")
    require(torch, "_amp_foreach_non_finite_check_and_unscale_", "Tensor._version")


def has_scaled(scaler: Any) -> bool:
    return scaler._scale is not None


def scale_of(scaler: Any, device: torch.device) -> Tensor:
    """The tensor in which it keeps its scale."""
    if not has_scaled(scaler):  # a pipeline stage that has no loss to scale
        type(scaler).scale(scaler, torch.ones((), device=device))
    return scaler._scale


def snapshot(scaler: Any) -> Snapshot:
    scale, tracker = scaler._check_scale_growth_tracker("update")
    states = {}
    for key, state in scaler._per_optimizer_states.items():
        verdicts = {device: flag.clone() for device, flag in state["found_inf_per_device"].items()}
        states[key] = {**state, "found_inf_per_device": verdicts}
    return Snapshot(scale.clone(), tracker.clone(), states)


def restore(scaler: Any, before: Snapshot) -> None:
    scaler._scale.copy_(before.scale)
    scaler._growth_tracker.copy_(before.tracker)
    scaler._per_optimizer_states.update(before.states)


def stepped_optimizers(before: Snapshot) -> set[int]:
    stepped = grad_scaler.OptState.STEPPED
    return {key for key, state in before.states.items() if state["stage"] is stepped}


def unscaled_optimizers(scaler: Any) -> frozenset[int]:
    """The ids of the optimizers that it has unscaled since its last update."""
    states, ready = scaler._per_optimizer_states.items(), grad_scaler.OptState.READY
    return frozenset(key for key, state in states if state["stage"] is not ready)


def has_stepped(scaler: Any, optimizer: object) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is grad_scaler.OptState.STEPPED


def verdicts_on(scaler: Any, optimizer: object) -> list[Tensor]:
    return list(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())


def record(scaler: Any, optimizer: object, found_inf: Tensor, stepped: bool) -> None:
    """Leave `scaler` as if its own `unscale_`, or `step`, had come to the verdict `found_inf`."""
    scaler._per_optimizer_states[id(optimizer)] = {
        "stage": grad_scaler.OptState["STEPPED" if stepped else "UNSCALED"],
        "found_inf_per_device": {found_inf.device: found_inf},
    }


def move_to_unused_id(scaler: Any, before: Snapshot | None, key: int) -> int:
    """What it knows under the id `key` must still count in its update. No id is below 0."""
    tables = [scaler._per_optimizer_states, before.states if before else {}]
    unused = min([0, *itertools.chain(*tables)]) - 1
    for table in tables:
        if key in table:
            table[unused] = table.pop(key)
    return unused


def forget(scaler: Any, optimizer: object) -> None:
    scaler._per_optimizer_states.pop(id(optimizer), None)


@contextlib.contextmanager
def switched_off(scaler: Any) -> Iterator[None]:
    """Inside, `scaler.step` only steps, and `unscale_` and `update` do nothing."""
    scaler._enabled = False
    try:
        yield
    finally:
        scaler._enabled = True
