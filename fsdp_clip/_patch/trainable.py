"""Make sure that a list of an FSDP1 root's trainable parameters is one on every rank.

A list that is filtered by `.grad` looks the same on a rank that holds a part of each. On the others
it may be empty, and they would never join the all-reduce.
"""

from __future__ import annotations

from collections import deque

from .._engine.gradients import gradients_of
from .._model.model import Model
from .._model.selection import Selection
from .._ranks.layout import UNSCOPED
from .._torch.fsdp1 import FLATTENED
from . import roll_call

_checked: deque[tuple[int, int]] = deque(maxlen=64)  # each list's first id, and its length


def check_once(selection: Selection) -> None:
    params = selection.tensors
    if not any(FLATTENED in vars(param) for param in params):
        return
    key = id(params[0]), len(params)
    if key in _checked or not roll_call.has_peers():
        return
    plan, given = gradients_of(Model(selection), UNSCOPED).plan, set(map(id, params))
    units = filter(None, (ref() for ref in plan.absent_units))
    if any(id(param) not in given for unit in units for param in unit.parameters()):
        for axis in (axis for axis in plan.route.common if not axis.foreign):
            topic = f"trainable/{min(axis.ranks)}/{axis.size}"
            absent = roll_call.Meeting(topic, _count_absent, axis.size).hold(None)
            if absent and all(param.grad is not None for param in params):
                raise ValueError(
                    "These parameters are FSDP1 shards, and not all ranks have passed them. Filter "
                    "the list by `requires_grad` and not by `.grad`, or pass all of it."
                )
    _checked.append(key)


def _count_absent(records: list[None], absent: int) -> int:
    return absent
