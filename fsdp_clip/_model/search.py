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

from .._base.warn import warn_once
from .._torch import fsdp1
from .._torch.classes import FullyShardedDataParallel

_FROZEN_BY_PYTHON = 1000  # some releases of it freeze a few hundred objects of their own

_known: weakref.WeakSet[Any] = weakref.WeakSet()


def units_holding(wanted: set[int], source: nn.Module | None) -> list[nn.Module]:
    """The outermost units that hold the parameters with these ids."""
    if source is not None:
        _learn(source.modules())
    if wanted - _held_by(_known):
        _learn(gc.get_objects())
    if wanted - _held_by(_known) and gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        gc.unfreeze()  # the collector does not list frozen objects
        _learn(gc.get_objects())
        warn_once(
            "To find the FSDP1 unit of a bare list of parameters, fsdp_clip had to undo "
            "gc.freeze(). Pass the FullyShardedDataParallel module itself, or call gc.freeze() "
            "again after the first clip.",
            never_raise=True,
        )
    inner = {module for unit in _known for module in unit.modules() if module is not unit}
    outermost = [unit for unit in _known if unit not in inner]
    return [unit for unit in outermost if wanted & _held_by(unit.modules())]


def _learn(objects: Iterable[object]) -> None:
    # By type, as `isinstance` would ask each object for its `__class__`, and wake up proxies.
    units = (each for each in objects if issubclass(type(each), FullyShardedDataParallel))
    _known.update(filter(fsdp1.is_built, units))


def _held_by(modules: Iterable[nn.Module]) -> set[int]:
    units = [module for module in modules if isinstance(module, FullyShardedDataParallel)]
    return {id(param) for flat in fsdp1.flats_of(units) for param in fsdp1.stand_ins(flat)}
