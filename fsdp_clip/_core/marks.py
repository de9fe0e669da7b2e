"""How marks are stored on modules and parameters, and what they add to a layout.

A stored mark is a string such as "sharded:0,1", because a group would break `torch.save`. In the
process that made it, it also knows its group, since two groups may have the same ranks.

torch drops a parameter's attributes in `.to()`, `to_empty` and assigning loads. So a mark lasts on
the module: as its own, which reaches all inside it, or under a parameter's name. The parameter has
a copy, in case it leaves its module.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

from .layout import Axis, Layout, is_live, this_rank, world_axis

Marks = tuple[str, ...]

ATTRIBUTE = "_fsdp_clip_marks"
BY_NAME = "_fsdp_clip_marks_by_name"
SHARDED, TIED = "sharded", "tied"
EXCLUDED = "excluded"  # it cancels a "sharded" for the same ranks that comes from further out
# In stored parameters of FSDP1: their other marks tell all that their unit knew.
COMPLETE = "complete"

made_here: dict[str, Axis] = {}  # by mark, for those that are unpickled in the same process


class _Version:
    """One state of the marks. It is an object and not a number, so that torch.compile guards it."""


version = _Version()  # it is replaced whenever a mark is written


def write(updates: Iterable[tuple[object, str | None, Marks]]) -> None:
    """Give marks to modules and parameters, or to a name in a module, and outdate every plan."""
    global version
    for owner, name, marks in updates:
        if name is None:
            vars(owner)[ATTRIBUTE] = marks
        else:
            vars(owner)[BY_NAME] = {**marks_by_name(owner), name: marks}
    version = _Version()


class _LiveMark(str):
    """A mark that knows its axis. It is pickled as a plain string."""

    axis: Axis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LiveMark) and str.__eq__(self, other) and self.axis == other.axis

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, copies: object) -> _LiveMark:
        return self


def make(kind: str, axis: Axis) -> str:
    mark = _LiveMark(f"{kind}:{','.join(map(str, sorted(axis.ranks)))}")
    mark.axis = made_here[str(mark)] = axis
    return mark


def marks_of(owner: object) -> Marks:
    return vars(owner).get(ATTRIBUTE, ())


def marks_by_name(module: object) -> dict[str, Marks]:
    return vars(module).get(BY_NAME, {})


def has_marks(module: object) -> bool:
    return bool(marks_of(module) or marks_by_name(module))


def has_shards(module: object) -> bool:
    """Whether it is marked as sharded, or one of its own parameters is."""
    own = chain(marks_of(module), *marks_by_name(module).values())
    return any(mark.startswith(SHARDED) for mark in own)


def union(*many: Iterable[str]) -> Marks:
    """Merge sets of marks. For the same ranks the last one wins, which may be an exclusion."""
    by_subject = {str(mark).replace(EXCLUDED, SHARDED): mark for marks in many for mark in marks}
    return tuple(by_subject.values())


def in_force(marks: Marks) -> Marks:
    """The marks that change a layout."""
    return tuple(mark for mark in marks if not mark.startswith((EXCLUDED, COMPLETE)))


def resolve(mark: str) -> Axis:
    """The axis of a mark, without a group if none is left."""
    for axis in filter(None, (getattr(mark, "axis", None), made_here.get(str(mark)))):
        if (group := axis.ref() if axis.ref else None) is not None and is_live(group):
            return axis
    ranks = frozenset(map(int, mark.partition(":")[2].split(",")))
    everyone = world_axis()
    return everyone if everyone and ranks == everyone.ranks else Axis(ranks, None)


def apply(base: Layout, marks: Marks, fsdp1: bool = False) -> Layout:
    """`base` with `marks` added. Under `fsdp1` a mark may repeat what the unit knows."""
    result = base
    for mark in in_force(marks):
        axis = resolve(mark)
        if not is_here(axis):
            raise ValueError(
                f"Parameters are marked for {axis}, which is not a group of this rank: the model "
                "comes from another rank or job. Repeat the mark_sharded or mark_tied call."
            )
        if axis.size == 1 or (fsdp1 and repeats(axis, base)):
            continue
        check_independent(axis, result)
        if fsdp1 and any(len(axis.ranks & own.ranks) > 1 for own in base.copied):
            raise ValueError(
                f"Parameters are marked for {axis}, but FSDP1 keeps copies of them there, as "
                "under NO_SHARD. Mark only the group that a unit is sharded over."
            )
        if mark.startswith(TIED):
            result = result._replace(tied=(*result.tied, axis))
        else:
            result = result._replace(split=(*result.split, axis), marked=(*result.marked, axis))
    return result


def repeats(axis: Axis, existing: Layout) -> bool:
    """Whether `axis` is one that `existing` is split over, or all of those together."""
    inside = [own for own in existing.split if own.ranks <= axis.ranks]
    return bool(inside) and Layout(split=tuple(inside)).shards == axis.size


def check_independent(axis: Axis, existing: Layout) -> None:
    for other in (*existing.split, *existing.tied, *(axis for axis, _ in existing.partial)):
        if len(axis.ranks & other.ranks) > 1:
            raise ValueError(
                f"The marked group ({axis}) overlaps {other}, over which the parameter is "
                "already sharded or tied. Mark only what DTensor and FSDP do not know of."
            )


def is_here(axis: Axis) -> bool:
    """Whether `axis` includes this rank, and lies within this job."""
    everyone = world_axis()
    return axis.foreign or bool(everyone and this_rank() in axis.ranks <= everyone.ranks)
