"""Parameters of FSDP1 that were given without their unit."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .._base import memo
from .._torch import fsdp1
from .._torch.classes import FullyShardedDataParallel
from . import marks
from .description import Description
from .selection import Selection, walk
from .survey import Survey


def describe_strays(description: Description, describe: Callable[..., Description]) -> None:
    """Read parameters of FSDP1 that came without their unit, by finding that unit.

    All ranks must pass the same ones, or some would wait for the others. That is certain for
    the whole list of a root, and for an optimizer's. For a subset, a mark is the caller's word.
    """
    survey = description.survey
    strays = {id(p): p for p in description.unclaimed.values() if hasattr(p, fsdp1.FLATTENED)}
    given = set(map(id, survey.selection.tensors))
    vouched = {
        key
        for key, param in strays.items()
        if marks.COMPLETE in marks.marks_of(param) or description.positions[key] >= survey.own_count
    }
    for root in _roots_holding(set(strays)) if strays else ():
        whole = describe(Survey(Selection(root), checked=False), description.by_parameter, True)
        params = whole.survey.parameters
        if given >= set(map(id, root.parameters())):
            vouched |= given
        for piece in whole.pieces:
            if id(param := params[piece.position]) in strays:
                name = description.places.get(id(param), (piece.name,))[0]
                name = piece.name if name.endswith("_flat_param") or piece.span else name
                description.pieces.append(
                    piece._replace(position=description.claim(param), name=name)
                )
        units = (m for m in whole.prefixes if isinstance(m, FullyShardedDataParallel))
        description.outer_units += [weakref.ref(unit) for unit in units if _holds(unit, strays)]
    if not (description.any_subset or vouched >= strays.keys()):
        raise ValueError(
            "These parameters are FSDP1 shards, but not all of their model's, so the ranks may "
            "not be passing the same ones. Pass the FullyShardedDataParallel module itself. To "
            "clip a subset, first mark it with the group that it is sharded over, as in "
            "mark_sharded(subset, model.process_group)."
        )


def _holds(unit: Any, wanted: Any) -> bool:
    flat = fsdp1.flat_of(unit)
    return flat is not None and any(id(param) in wanted for param in fsdp1.stand_ins(flat))


def _roots_holding(wanted: set[int]) -> list[nn.Module]:
    """The outermost FSDP1 modules that hold parameters with these ids."""

    def search(refs: list[weakref.ref[Any]]) -> tuple[list[nn.Module], bool]:
        roots = [root for ref in refs if (root := ref()) is not None]
        held = [set(map(id, Survey(Selection(root), checked=False).parameters)) for root in roots]
        found = [root for root, ids in zip(roots, held, strict=True) if ids & wanted]
        return found, wanted <= set().union(*held)

    roots, complete = search(memo.recall(_all_roots) or [])
    return roots if complete else search(memo.store(_all_roots, _all_roots()))[0]


def _all_roots() -> list[weakref.ref[Any]]:
    """A parameter has no pointer to its unit, so this looks through the collector's objects."""
    if frozen := gc.get_freeze_count() > 1000:  # they are hidden; Python itself freezes a few
        gc.collect()
        gc.unfreeze()
    objects = gc.get_objects()
    if frozen:
        gc.freeze()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, FullyShardedDataParallel)}
    units = [each for each in objects if type(each) in kinds and fsdp1.is_built(each)]
    inner = {id(module) for unit in units for module in walk([unit]).modules[1:]}
    return [weakref.ref(unit) for unit in units if id(unit) not in inner]
