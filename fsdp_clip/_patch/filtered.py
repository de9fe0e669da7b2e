"""Make sure that all ranks call with a filtered list of FSDP1's parameters.

torch's clip does not communicate, so a script may leave it out on a rank whose list is empty. With
ours in its place, the other ranks would wait for that one.
"""

from __future__ import annotations

import weakref

from torch import nn

from .._engine.gradients import gradients_of
from .._model.model import Model
from .._model.selection import Selection
from .._ranks.layout import UNSCOPED
from .._torch.fsdp1 import FLATTENED
from . import roll_call

_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def check_once(selection: Selection) -> None:
    """Once for each model."""
    params = selection.tensors
    if not (selection.may_be_filtered and roll_call.has_peers()):
        return
    if params and not any(FLATTENED in vars(param) for param in params):
        return
    model = Model(selection)
    if all(owner in _checked for owner in model.owners.flattened):
        return
    held = {id(param) for owner in model.owners.flattened for param in owner.parameters()}
    looks_filtered = held > set(map(id, params)) and all(p.grad is not None for p in params)
    for axis in gradients_of(model, UNSCOPED).plan.route.common:
        if axis.foreign:
            continue
        topic = f"filtered/{min(axis.ranks)}/{axis.size}"
        if roll_call.Meeting(topic, _count_absent, axis.size).hold(None) and looks_filtered:
            raise ValueError(
                "These parameters are FSDP1 shards, and not all ranks have passed theirs. Call the "
                "clip on every rank, also with an empty list."
            )
    _checked.update(model.owners.flattened)


def _count_absent(records: list[None], absent: int) -> int:
    return absent
