"""One file for each kind of wrapper. Nothing after the pieces knows which kind it was.

To support a new kind, subclass `Wrapper`, and list it in `_KINDS`.
"""

from __future__ import annotations

from torch import nn

from ..._torch.fully_shard import is_in_use
from .ddp import DDP
from .fsdp1 import FSDP1
from .fully_shard import FullyShard, InsideFullyShard, units_around
from .unreadable import Unreadable
from .wrapper import Wrapper

__all__ = ["DDP", "FSDP1", "FullyShard", "Wrapper", "kind_of", "wrappers_among", "wrappers_of"]

_KINDS: tuple[type[Wrapper], ...] = (FullyShard, FSDP1, DDP)


def kind_of(module: nn.Module) -> type[Wrapper] | None:
    """The kind of wrapper of which `module` is a unit."""
    return next((kind for kind in _KINDS if kind.is_unit(module)), None)


def wrappers_of(modules: list[nn.Module], for_a_list: bool = False) -> list[Wrapper]:
    """One for each kind that has units among `modules`."""
    wrappers: list[Wrapper] = []
    for kind in _KINDS:
        if units := [module for module in modules if isinstance(module, kind.UNIT)]:
            wrappers.append(kind.of(units, for_a_list))
    return wrappers


def wrappers_among(modules: list[nn.Module]) -> list[Wrapper]:
    """Those of a tree's own units, and one for the units of `fully_shard` around it."""
    wrappers, inside = wrappers_of(modules), set(map(id, modules))
    try:
        if units := units_around(inside):
            wrappers.append(InsideFullyShard(units, inside))
    except AttributeError as error:
        if is_in_use() and (loose := _in_no_unit(modules)):
            wrappers.append(Unreadable(loose, error.name))
    return wrappers


def _in_no_unit(modules: list[nn.Module]) -> list[nn.Module]:
    """Those that have parameters, and lie in none of the units among `modules`."""
    units = [module for module in modules for kind in _KINDS if isinstance(module, kind.UNIT)]
    wrapped = {inner for unit in units for inner in unit.modules()}
    return [
        each for each in modules if each not in wrapped and list(each.parameters(recurse=False))
    ]
