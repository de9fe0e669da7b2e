"""One file for each kind of wrapper. Nothing after the pieces knows which kind it was.

To support a new kind, subclass `Wrapper`, and list it in `_KINDS`.
"""

from __future__ import annotations

from torch import nn

from .ddp import DDP
from .fsdp1 import FSDP1
from .fully_shard import FullyShard, InsideFullyShard, units_around
from .wrapper import Wrapper

__all__ = ["FSDP1", "FullyShard", "Wrapper", "wrappers_among"]

_KINDS: tuple[type[Wrapper], ...] = (FullyShard, FSDP1, DDP)


def wrappers_among(modules: list[nn.Module]) -> list[Wrapper]:
    """One for each kind that has units among `modules`, and one for the units around them."""
    wrappers = []
    for kind in _KINDS:
        if units := [module for module in modules if isinstance(module, kind.UNIT)]:
            wrappers.append(kind(units))
    inside = set(map(id, modules))
    if units := units_around(inside):
        wrappers.append(InsideFullyShard(units, inside))
    return wrappers
