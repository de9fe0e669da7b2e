"""How marks are stored on modules and parameters, and what they add to a layout.

A mark is a string such as "sharded:0,1". It pickles, and unlike a tuple of ranks it caches its
hash. The group itself would break `torch.save`, so it is kept here, weakly.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch.distributed as dist

from . import _memo, _private
from ._layout import Axis, Layout, axis_of, layout

Marks = tuple[str, ...]

ATTRIBUTE = "_fsdp_clip_marks"
SHARDED, TIED = "sharded", "tied"
# On a parameter inside FSDP1: its marks tell the whole layout, so it needs no unit beside it.
COMPLETE = "complete"

_axes: dict[str, Axis] = {}


def register(kind: str, axis: Axis) -> str:
    mark = sys.intern(f"{kind}:{','.join(map(str, sorted(axis.ranks)))}")
    _axes[mark] = axis
    _memo.invalidate()
    return mark


def marks_of(owner: object) -> Marks:
    return vars(owner).get(ATTRIBUTE, ())


def union(*many: Iterable[str]) -> Marks:
    return tuple(dict.fromkeys(mark for marks in many for mark in marks))


def resolve(mark: str) -> Axis:
    """The axis of a mark, without a group if none is left."""
    axis = _axes.get(mark)
    if axis and axis.ref and axis.ref() in _private.live_groups():
        return axis
    ranks = frozenset(map(int, mark.partition(":")[2].split(",")))
    if dist.is_initialized() and dist.group.WORLD and ranks == axis_of(dist.group.WORLD).ranks:
        return axis_of(dist.group.WORLD)
    return Axis(ranks, None)


@_memo.by_value
def apply(base: Layout, marks: Marks, fsdp1: bool = False) -> Layout:
    """`base` with `marks` added. Under `fsdp1` a mark may repeat an axis of the unit."""
    result = base
    for mark in marks:
        if mark == COMPLETE:
            continue
        axis = resolve(mark)
        if not (dist.is_initialized() and is_here(axis)):
            raise ValueError(
                f"Parameters are marked for {axis}, which is not a group of this rank: the model "
                "comes from another rank or job. Repeat the mark_sharded or mark_tied call."
            )
        if axis.size == 1 or (fsdp1 and any(axis.ranks == own.ranks for own in base.split)):
            continue
        check_independent(axis, result)
        if fsdp1 and any(len(axis.ranks & own.ranks) > 1 for own in base.copied):
            raise ValueError(
                f"Parameters are marked for {axis}, but FSDP1 keeps copies of them there, as "
                "under NO_SHARD. Mark only the group that a unit is sharded over."
            )
        if mark.startswith(TIED):
            result = layout(result, tied=(*result.tied, axis))
        else:
            result = layout(result, split=(*result.split, axis), marked=(*result.marked, axis))
    return result


def check_independent(axis: Axis, existing: Layout) -> None:
    for other in (*existing.split, *existing.tied, *(axis for axis, _ in existing.partial)):
        if len(axis.ranks & other.ranks) > 1:
            raise ValueError(
                f"The marked group ({axis}) overlaps {other}, over which the parameter is "
                "already sharded or tied. Mark only what DTensor and FSDP do not know of."
            )


def is_here(axis: Axis) -> bool:
    return dist.get_rank() in axis.ranks and max(axis.ranks) < dist.get_world_size()
