"""Find the FSDP1 units of parameters that were given without them.

A parameter has no pointer to its unit. So unless the caller's own module tells, this has to look
through the objects of the process. It does that once for each model.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from .._base.heap import instances_of, user_has_frozen
from .._base.warn import warn_once
from .._torch import fsdp1
from .._torch.classes import FullyShardedDataParallel

_known: weakref.WeakSet[Any] = weakref.WeakSet()


def units_holding(wanted: set[int], source: nn.Module | None) -> list[nn.Module]:
    """The outermost units that hold the parameters with these ids."""
    units = [] if source is None else _units_among(source.modules())
    _known.update(units)
    if not wanted <= _held_by(units):
        _search_heap(wanted)
        units = list(_known)
    inner = {module for unit in units for module in unit.modules() if module is not unit}
    return [unit for unit in units if unit not in inner and wanted & _held_by(unit.modules())]


def _search_heap(wanted: set[int]) -> None:
    def are_found() -> bool:
        roots = filter(fsdp1.may_be_root, _known)
        return wanted <= _held_by(module for root in roots for module in root.modules())

    if not are_found():
        _known.update(_units_among(instances_of(FullyShardedDataParallel)))
    if not are_found() and user_has_frozen():
        gc.unfreeze()  # the collector does not list frozen objects
        _known.update(_units_among(instances_of(FullyShardedDataParallel)))
        warn_once(
            "To find the FSDP1 unit of some parameters, fsdp_clip had to undo gc.freeze(). Pass "
            "the FullyShardedDataParallel module itself, or call gc.freeze() again after the "
            "first clip.",
            never_raise=True,
        )


def _units_among(objects: Iterable[Any]) -> list[nn.Module]:
    units = (each for each in objects if isinstance(each, FullyShardedDataParallel))
    return list(filter(fsdp1.is_built, units))


def _held_by(modules: Iterable[nn.Module]) -> set[int]:
    flats = fsdp1.flats_of(_units_among(modules))
    return {id(param) for flat in flats for param in fsdp1.stand_ins(flat)}
