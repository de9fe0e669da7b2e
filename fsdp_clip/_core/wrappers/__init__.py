"""All that we know about `fully_shard`, FSDP1 and DDP, with one file for each.

To support another wrapper, subclass `Wrapper` and add it to `_KINDS`.
"""

from __future__ import annotations

from torch import nn

from .base import Wrapper
from .ddp import DDP
from .fsdp1 import FSDP1
from .fully_shard import FullyShard

__all__ = ["DDP", "FSDP1", "FullyShard", "Wrapper", "kind_of", "wrappers_of"]

_KINDS: tuple[type[Wrapper], ...] = (FullyShard, FSDP1, DDP)


def kind_of(module: nn.Module) -> type[Wrapper] | None:
    """The kind of wrapper that `module` is a unit of, or None for an ordinary module."""
    return next((kind for kind in _KINDS if kind.is_unit(module)), None)


def wrappers_of(modules: list[nn.Module], for_a_list: bool = False) -> list[Wrapper]:
    """One `Wrapper` for each kind that has units among `modules`."""
    wrappers: list[Wrapper] = []
    for kind in _KINDS:
        if units := [module for module in modules if isinstance(module, kind.UNIT)]:
            wrappers.append(kind.of(units, for_a_list))
    return wrappers
